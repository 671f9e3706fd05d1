"""What a model replica does with an upload. It knows neither HTTP nor Ray."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Literal

from PIL import Image

from dermray.errors import UserError
from dermray.images.thumbnails import as_jpeg
from dermray.model.heatmaps import Explainer
from dermray.model.overlays import as_png, preview
from dermray.model.predictor import Prediction, Predictor, Views
from dermray.vocabulary.patient import Patient

Drawing = Literal["nothing", "overlay", "layers"]


@dataclass(frozen=True, repr=False)  # it must not reach a log
class Question:
    image: bytes
    patient: Patient = field(default_factory=Patient)
    views: Views = "auto"
    target: str | None = None
    drawing: Drawing = "nothing"


@dataclass(frozen=True)
class Answer:
    prediction: Prediction
    target: str | None  # what the heat map explains
    heatmap: bytes  # PNG: over the photo, or as a layer of its own
    photo: bytes  # JPEG, to go under a layer
    seconds: dict[str, float]  # by stage
    batch_size: int  # photos in progress when this one began, itself included
    backend: str


def blank_question(views: Views) -> Question:
    """Takes a path through all that is slow the first time."""
    return Question(as_jpeg(Image.new("RGB", (600, 450), "tan")), views=views, drawing="layers")


class Answerer:
    """Works on several photos at once. The predictor joins their views into batches where that
    helps, and spreads a lone photo's views over the cores, so nobody waits for a batch to fill."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self._explainer = Explainer(predictor) if predictor.spec.predicts else None
        self._threads = ThreadPoolExecutor(predictor.concurrency, "answer")
        self._in_progress: set[object] = set()
        self._answer(blank_question(min(predictor.concurrency, len(predictor.spec.views))))

    async def __call__(self, question: Question) -> Answer | UserError:
        """A caller's mistake is returned, not raised: it is no failure of the replica's."""
        try:
            return await asyncio.wrap_future(self._threads.submit(self._counted, question))
        except UserError as error:
            return type(error)(*error.args)  # without the traceback, which holds the upload

    async def ping(self) -> None:
        """Returns at once, however many photos are waiting."""

    def _counted(self, question: Question) -> Answer:
        self._in_progress.add(token := object())
        try:
            return self._answer(question)
        finally:
            self._in_progress.discard(token)

    def _answer(self, question: Question) -> Answer:
        batch_size, started = len(self._in_progress), time.perf_counter()
        photo = self._predictor.open(question.image)
        decoded = time.perf_counter()
        target, heatmap, under = None, b"", b""
        if question.drawing == "nothing" or self._explainer is None:
            prediction = self._predictor.predict_photo(photo, question.patient, question.views)
            seconds = {"network": time.perf_counter() - decoded}
        else:
            explanation = self._explainer.explain_photo(
                photo, question.patient, question.views, question.target
            )
            prediction, target = explanation.prediction, explanation.target
            explained = time.perf_counter()
            is_layer = question.drawing == "layers"
            heatmap = as_png(explanation.layer() if is_layer else explanation.overlay())
            seconds = {"network": explained - decoded, "draw": time.perf_counter() - explained}
        if question.drawing == "layers":
            under = as_jpeg(preview(photo.image), quality=90)
        seconds["decode"] = decoded - started
        backend = str(self._predictor.backend)
        return Answer(prediction, target, heatmap, under, seconds, batch_size, backend)
