"""Grad-CAM (Selvaraju and others, 2017) of each test view, mapped back to the photo and averaged.

The head is linear on the embedding, so where that is the mean of the spatial features, Grad-CAM's
channel weights are a row of the head and no backward pass is needed.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from dermray.errors import UserError, suggestion
from dermray.images.decoding import Photo
from dermray.model.folder import Model
from dermray.model.overlays import heat_layer, overlay
from dermray.model.prediction import Prediction
from dermray.model.predictor import Predictor, Views
from dermray.model.spec import BackboneSpec, ModelSpec
from dermray.model.views import View
from dermray.vocabulary.diagnoses import display_name, lineage, plain_name
from dermray.vocabulary.patient import Patient

_SHORT_SIDE, _LONG_SIDE = 144, 576  # of a map; a network's own grid has 7 to 37 cells a side
_UNSEEN = -1.0

# From a view's features (positions, channels) and a row of the head to a weight for each channel.
ChannelWeights = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Explanation:
    """Where in a photo the evidence for one diagnosis or tag lies."""

    prediction: Prediction
    target: str
    heat: np.ndarray = field(repr=False)  # (height, width), 0 to 1, over the whole upright photo
    seen: np.ndarray = field(repr=False)  # the same shape: whether any view covered the pixel
    photo: Image.Image = field(repr=False)

    def layer(self) -> Image.Image:
        """The map in colour and transparent where it is cold, to be stretched over the photo."""
        return heat_layer(self.heat, self.seen)

    def overlay(self) -> Image.Image:
        return overlay(self.photo, self.layer())


class Explainer:
    """Classifies and explains in one pass. Any number of threads may call it."""

    def __init__(self, predictor: Predictor) -> None:
        require_head(predictor.spec)
        self._predictor = predictor
        self._channel_weights = [
            _channel_weights(predictor.model, member.backbone) for member in predictor.spec.members
        ]

    def explain_photo(
        self, photo: Photo, patient: Patient, views: Views = "auto", target: str | None = None
    ) -> Explanation:
        """`target` is a diagnosis or tag. By default it is the label, or else the leading tag."""
        spec, heads = self._predictor.spec, self._predictor.heads
        output = find_target(spec, target) if target else None
        prediction = self._predictor.predict_photo(photo, patient, views, keep_features=True)
        if output is None:
            output = int(
                np.argmax([*(prediction.probabilities or prediction.tag_confidences).values()])
            )
        maps = (
            (viewed.view, grad_cam(spatial, weigh(spatial, head.image_weight[output])))
            for viewed in prediction.view_features
            for (spatial, _), head, weigh in zip(
                viewed.features, heads, self._channel_weights, strict=True
            )
        )
        heat, seen = accumulate(maps, photo.image.size)
        prediction.view_features.clear()  # megabytes a view
        return Explanation(prediction, (spec.classes + spec.tags)[output], heat, seen, photo.image)


def require_head(spec: ModelSpec) -> None:
    if not spec.predicts:
        raise UserError(
            "This model gives only embeddings, so it has no diagnosis or tag to give or explain. "
            "Use a trained model, such as `starter`."
        )


def find_target(spec: ModelSpec, name: str) -> int:
    """The output that a name stands for. `tag_NAME` tells a tag from a diagnosis of that name."""
    names = spec.classes + spec.tags
    columns = [f"prob_{one}" for one in spec.classes] + [f"tag_{one}" for one in spec.tags]
    for spell in (str, plain_name, lambda text: lineage(text)[0]):
        for known in (names, columns):
            if spell(name) in (spelled := [spell(one) for one in known]):
                return spelled.index(spell(name))
    offered = [*map(display_name, spec.classes), *spec.tags]
    raise UserError(f"The model has no diagnosis or tag {name!r}. {suggestion(name, offered)}")


def grad_cam(spatial: np.ndarray, channel_weights: np.ndarray) -> np.ndarray:
    """One view's map on the network's own grid, stretched to span 0 to 1."""
    evidence = np.maximum(np.einsum("pc,c->p", spatial, channel_weights), 0)  # wakes no BLAS thread
    return _scaled(evidence - evidence.min()).reshape(math.isqrt(len(evidence)), -1)


def accumulate(
    maps: Iterable[tuple[View, np.ndarray]], size: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's mean over the views that cover it, with a peak of 1, and whether any does."""
    zoom = min(_SHORT_SIDE / min(size), _LONG_SIDE / max(size))
    width, height = (max(1, round(side * zoom)) for side in size)
    to_photo = np.diag([size[0] / width, size[1] / height, 1])
    total, covered = np.zeros((2, height, width), np.float32)
    for view, grid in maps:
        to_grid = len(grid) * np.linalg.solve(view.matrix(size), to_photo)[:2]
        placed = Image.fromarray(grid).transform(
            (width, height),
            Image.Transform.AFFINE,
            to_grid.ravel().tolist(),
            Image.Resampling.BILINEAR,
            fillcolor=_UNSEEN,
        )
        values = np.asarray(placed)
        total += np.maximum(values, 0)
        covered += values != _UNSEEN
    return _scaled(total / np.maximum(covered, 1)), covered > 0


def _scaled(values: np.ndarray) -> np.ndarray:
    return (values / (values.max() or 1)).astype(np.float32)


def _channel_weights(model: Model, backbone: BackboneSpec) -> ChannelWeights:
    if backbone.pooled:
        return lambda _spatial, row: row
    import torch

    network = model.network(backbone).requires_grad_(False)

    def mean_gradient(spatial: np.ndarray, row: np.ndarray) -> np.ndarray:
        with torch.enable_grad():
            features = torch.tensor(spatial[None], requires_grad=True)
            [gradient] = torch.autograd.grad(network.embed(features) @ torch.tensor(row), features)
        return gradient[0].mean(dim=0).numpy()

    return mean_gradient
