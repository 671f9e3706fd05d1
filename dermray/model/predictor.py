"""The one predictor behind Python, batch jobs and HTTP. It imports no Ray."""

import os
from collections import deque
from collections.abc import Container, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
from PIL import Image

from dermray.console import say
from dermray.errors import ImageError, UserError
from dermray.images.decoders import Decoders
from dermray.images.decoding import Photo, from_image
from dermray.images.tensors import is_tensor, tensor_pixels
from dermray.model.color_constancy import NO_GAINS, shades_of_gray
from dermray.model.folder import Model, ModelSource, open_model
from dermray.model.head import activate, linear, unpack_head
from dermray.model.lesions import LesionPrediction, combine, tags_on
from dermray.model.novelty import UNFAMILIAR, unit_length
from dermray.model.outline import Outline, lesion_logits, may_go_on, trace
from dermray.model.prediction import Prediction, ViewFeatures
from dermray.model.problems import find_problems
from dermray.model.runtimes import (
    Backend,
    Precision,
    Runtime,
    RuntimeName,
    choose_backend,
    usable_cores,
)
from dermray.model.runtimes.features import Features
from dermray.model.stopping import is_settled
from dermray.model.views import FULL_VIEWS, MAX_VIEWS, View, decoding_side
from dermray.storage.locations import Location
from dermray.vocabulary.patient import Patient

if TYPE_CHECKING:
    from torch import Tensor

Views = int | Literal["auto"]
type ImageInput = str | os.PathLike[str] | bytes | Image.Image | np.ndarray | Tensor
PatientInput = Patient | Mapping[str, Any] | None

_OUTLINE_VIEWS = 2  # the centre view, and then the whole photo
_NO_SKIN = 1.1  # the novelty from which a photo is of none of the types that the model knows


def parse_views(views: int | str) -> Views:
    if views == "auto":
        return "auto"
    if not str(views).isdecimal() or not 1 <= int(views) <= MAX_VIEWS:
        raise UserError(f"views must be `auto` or a number from 1 to {MAX_VIEWS}, not {views!r}.")
    return int(views)


def load(
    model: ModelSource, *, runtime: RuntimeName = "auto", precision: Precision = "auto"
) -> "Predictor":
    """Open a model folder, `starter` or `timm:NAME` on the fastest runtime of this machine."""
    opened = open_model(model)
    backend = choose_backend(opened, runtime, precision)
    say(f"Running {backend}.")
    return Predictor(opened, backend)


class Predictor:
    """Answers for photos. Any number of threads may call it, and they share the runtime."""

    def __init__(
        self,
        model: Model,
        backend: Backend,
        threads: int | None = None,
        runtimes: Sequence[Runtime] = (),
    ) -> None:
        """`runtimes`, one for each member, are used in place of new ones."""
        self.model, self.spec, self.backend = model, model.spec, backend
        members = self.spec.members
        heads = [unpack_head(model.read(m.head_file)) for m in members if m.head_sha256]
        self.heads = [head for head, _ in heads]
        self._novelties = [novelty for _, novelty in heads]
        # The first member draws the outline, which takes a view that not every ensemble has.
        self._outliner = self.heads[0].outline if self.spec.sees_whole_photo else None
        self._malignant = self.spec.malignant_classes
        threads = threads or usable_cores()
        self.runtimes = runtimes or [backend.start(model, m.backbone, threads) for m in members]
        self._decoders = Decoders(threads)
        self._fingerprint = self.spec.fingerprint
        self._short_side = max(decoding_side(member.backbone.image_size) for member in members)
        self._in_progress: set[object] = set()

    @property
    def concurrency(self) -> int:
        """How many photos to work on at once, so that decoding never leaves the runtime idle."""
        runtime = self.runtimes[0]
        return runtime.capacity // 2 if runtime.renders_on_device else 2 * runtime.capacity

    @overload
    def predict(  # type: ignore[overload-overlap]
        self, images: ImageInput, metadata: PatientInput = None, *, views: Views = "auto"
    ) -> Prediction: ...

    @overload
    def predict(
        self,
        images: Iterable[ImageInput],
        metadata: Sequence[PatientInput] | PatientInput = None,
        *,
        views: Views = "auto",
    ) -> list[Prediction]: ...

    def predict(self, images: Any, metadata: Any = None, *, views: Views = "auto") -> Any:
        """The prediction for one image, or a list of them for several.

        An image is a path, a file's bytes, a Pillow image, a uint8 array (height, width, 3), or a
        tensor with its three colours first or last, of uint8 or of floats from 0 to 1.
        `metadata` is like `{"age": 60, "sex": "F", "site": "back"}`, or a list with one an image.
        """
        if _is_one_image(images):
            return self.predict_photo(self.open(images), as_patient(metadata), views)
        images = list(images)
        if metadata is None or isinstance(metadata, Patient | Mapping):
            metadata = [metadata] * len(images)
        if len(metadata) != len(images):
            raise UserError(f"There are {len(images)} images but {len(metadata)} metadata records.")
        with ThreadPoolExecutor(self.concurrency) as pool:
            return list(
                pool.map(lambda one, about: self.predict(one, about, views=views), images, metadata)
            )

    def predict_lesion(
        self, images: Iterable[ImageInput], metadata: PatientInput = None, *, views: Views = "auto"
    ) -> LesionPrediction:
        """One answer from several photos of a lesion. It holds each photo's own answer too."""
        given: Any = [images] if _is_one_image(images) else images
        if not (photos := self.predict(list(given), metadata, views=views)):
            raise UserError("A lesion needs at least one photo.")
        return combine(photos, self.spec)

    def open(self, image: ImageInput) -> Photo:
        """Decode an image at the size that this model needs."""
        if is_tensor(image):
            image = tensor_pixels(image)
        if isinstance(image, np.ndarray):
            if image.dtype != np.uint8:
                raise ImageError(f"An image array must hold uint8, not {image.dtype}.")
            image = Image.fromarray(image)
        if isinstance(image, Image.Image):
            return from_image(image, self._short_side)
        if isinstance(image, bytes):
            return self._decoders.decode(image, self._short_side)
        try:
            return self._decoders.decode(Location.of(image).read_bytes(), self._short_side)
        except FileNotFoundError:
            raise UserError(f"{image} does not exist.") from None
        except ImageError as error:
            raise ImageError(f"{image}: {error}") from None

    def predict_photo(
        self, photo: Photo, patient: Patient, views: Views = "auto", keep_features: bool = False
    ) -> Prediction:
        """Average over views. `keep_features` keeps their features, to make heat maps from."""
        views = parse_views(views) if self.spec.predicts else 1
        adaptive = views == "auto" and self.spec.stopping is not None
        planned = self.spec.views[: FULL_VIEWS if views == "auto" else views]
        outliner, outline = self._outliner, None
        outlining = () if outliner is None else planned[:_OUTLINE_VIEWS]
        spatial = planned if keep_features else outlining
        seen: list[ViewFeatures] = []
        total = np.zeros(len(self.spec.classes) + len(self.spec.tags))
        with closing(self._features(photo, planned, adaptive, spatial)) as upcoming:
            for viewed in upcoming:
                seen.append(viewed)
                total += self._outputs(viewed, patient, photo)
                if outliner is not None and outline is None:
                    logits = lesion_logits(outliner, viewed.features[0].spatial)
                    if viewed.view != outlining[-1] and may_go_on(logits, photo.size):
                        continue
                    outline = trace(logits, viewed.view, photo.size)
                if adaptive and is_settled(total / len(seen), len(seen), self.spec):
                    break
        prediction = self._prediction(total / len(seen), seen, outline, photo, patient)
        return replace(prediction, view_features=seen) if keep_features else prediction

    def _features(
        self, photo: Photo, views: Sequence[View], adaptive: bool, spatial: Container[View]
    ) -> Generator[ViewFeatures, None, None]:
        """Each view's features in order, working ahead as far as cores would otherwise be idle."""
        backbones = [member.backbone for member in self.spec.members]
        pictures = {False: (photo.image, NO_GAINS)}
        if any(backbone.color_constancy for backbone in backbones):
            pictures[True] = shades_of_gray(photo.image)
        gains = [pictures[backbone.color_constancy][1] for backbone in backbones]
        viewers = [
            runtime.viewer(pictures[backbone.color_constancy][0], spatial)
            for backbone, runtime in zip(backbones, self.runtimes, strict=True)
        ]
        pending: deque[tuple[Future[Features], ...]] = deque()
        self._in_progress.add(token := object())
        try:
            for index, view in enumerate(views):
                # Views that may prove needless go in whole rounds. One that started as another
                # ended would outlast the answer, and hold up the next photo.
                if not (adaptive and pending):
                    share = max(1, self.runtimes[0].capacity // len(self._in_progress))
                    if self.runtimes[0].renders_on_device:  # each round sends the photo again
                        share = max(share, index) if adaptive else len(views)
                    ahead = views[index + len(pending) : index + share + (not adaptive)]
                    pending.extend(zip(*(viewer(ahead) for viewer in viewers), strict=True))
                yield ViewFeatures(view, [future.result() for future in pending.popleft()], gains)
        finally:
            self._in_progress.discard(token)
            for unneeded in pending:
                for future in unneeded:
                    future.cancel()

    def _outputs(self, viewed: ViewFeatures, patient: Patient, photo: Photo) -> np.ndarray:
        """Class probabilities and tag confidences of one view, as the mean over members."""
        outputs = []
        for index, head in enumerate(self.heads):
            member = self.spec.members[index]
            metadata = member.metadata.encode(patient, photo.size, viewed.gains[index], viewed.view)
            logits = head.logits(viewed.features[index].embedding, metadata)
            outputs.append(activate(logits, len(self.spec.classes), member.calibration))
        return np.mean(outputs, axis=0) if outputs else np.zeros(0)

    def _photo_type(self, embedding: np.ndarray, novelty: float | None) -> str | None:
        if novelty is None or (layer := self.heads[0].photo_type) is None:
            return None
        if novelty > _NO_SKIN:
            return "other"
        return self.spec.photo_types[linear(layer, embedding).argmax()]

    def _prediction(
        self,
        mean: np.ndarray,
        seen: list[ViewFeatures],
        outline: Outline | None,
        photo: Photo,
        patient: Patient,
    ) -> Prediction:
        spec = self.spec
        embeddings = [features.embedding for features in seen[0].features]
        if not all(np.isfinite(values).all() for values in [mean, *embeddings]):
            advice = "" if self.backend.precision == "fp32" else "; try fp32"
            raise ImageError(f"the network gave no number at {self.backend.precision}{advice}")
        probabilities = dict(zip(spec.classes, mean.tolist(), strict=False))
        label = max(probabilities, key=probabilities.__getitem__, default=None)
        confidences = mean[len(spec.classes) :]
        on = tags_on(confidences, spec)
        distances = [float(f(e)) for f, e in zip(self._novelties, embeddings, strict=False)]
        novelty = sum(distances) / len(distances) if distances else None
        photo_type = self._photo_type(embeddings[0], novelty)
        malignancy = None
        if self._malignant is not None:
            malignancy = min(1.0, sum(probabilities[name] for name in self._malignant))
        if len(embeddings) > 1:
            embeddings = [unit_length(embedding) for embedding in embeddings]
        return Prediction(
            label=label,
            confidence=None if label is None else probabilities[label],
            probabilities=probabilities,
            malignancy=malignancy,
            tags=[spec.tags[i] for i in np.argsort(-confidences) if on[i]],
            tag_confidences=dict(zip(spec.tags, confidences.tolist(), strict=True)),
            embedding=np.concatenate(embeddings),
            novelty=novelty,
            unfamiliar=None if novelty is None else novelty > UNFAMILIAR,
            photo_type=photo_type,
            problems=find_problems(photo),
            outline=None if outline is None else outline.corners,
            lesion_area=None if outline is None else outline.area,
            width=photo.size[0],
            height=photo.size[1],
            unused=spec.unused(patient),
            views=len(seen),
            model=self._fingerprint,
        )


def _is_one_image(images: object) -> bool:
    if is_tensor(images):
        return images.ndim != 4
    if isinstance(images, np.ndarray):
        return images.ndim in (2, 3)
    return isinstance(images, str | os.PathLike | bytes | Image.Image)


def as_patient(metadata: PatientInput) -> Patient:
    if isinstance(metadata, Patient):
        return Patient.parse(metadata.age, metadata.sex, metadata.site)
    if unknown := set(metadata or {}) - {"age", "sex", "site"}:
        raise UserError(f"Metadata may give age, sex and site, but not {sorted(unknown)}.")
    return Patient.parse(**(metadata or {}))
