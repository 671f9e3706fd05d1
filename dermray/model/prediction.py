"""The answer for one image. Python, RESULTS and HTTP all take their fields from here."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dermray.model.color_constancy import Gains
from dermray.model.runtimes.features import Features
from dermray.model.views import View


class ViewFeatures(NamedTuple):
    """What each member of a model made of one view."""

    view: View
    features: list[Features]
    gains: list[Gains]


@dataclass(frozen=True)
class Prediction:
    """The answer for one image. What the model has no head for is None or empty."""

    label: str | None
    confidence: float | None
    probabilities: dict[str, float]
    malignancy: float | None  # the summed probability of the malignant classes
    tags: list[str]  # those over their threshold, the most confident first
    tag_confidences: dict[str, float]
    embedding: np.ndarray = field(repr=False)
    novelty: float | None
    unfamiliar: bool | None
    photo_type: str | None  # "dermoscopic", "clinical" or "other"
    problems: list[str]  # empty for a usable photo
    outline: list[tuple[float, float]] | None = field(repr=False)  # in shares of width and height
    lesion_area: float | None  # the share of the photo inside the outline
    width: int  # of the upright photo, in pixels
    height: int
    unused: tuple[str, ...]  # the metadata fields that were given, and that the model cannot use
    views: int
    model: str
    view_features: list[ViewFeatures] = field(default_factory=list, repr=False)  # if asked for
