"""One answer for a lesion: a weighted mean of its photos' answers.

Python, HTTP, `evaluate`, `export` and `triage` all use this rule. A mean keeps the lesion's
malignancy between those of its photos, which a product of probabilities would not.
`benchmarks/decisions.py` compares it with other rules.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dermray.metrics import ratio
from dermray.model.prediction import Prediction
from dermray.model.spec import ModelSpec
from dermray.model.thresholds import tag_thresholds

CLINICAL_WEIGHT = 2 / 3  # beside a dermoscopic photo's 1
SPOILED_WEIGHT = 0.2  # of a photo that has a problem or is unfamiliar, beside a usable one's 1


@dataclass(frozen=True, kw_only=True)
class LesionPrediction(Prediction):
    """The diagnosis and tags are the lesion's. The other fields are those of its leading photo."""

    photos: list[Prediction]
    weights: list[float]  # each photo's share of the answer

    @property
    def leading(self) -> int:
        """The place of the photo that counts most."""
        return int(np.argmax(self.weights))


def photo_weights(
    lesions: np.ndarray,
    clinical: np.ndarray,
    spoiled: np.ndarray,
    clinical_weight: float = CLINICAL_WEIGHT,
    spoiled_weight: float = SPOILED_WEIGHT,
) -> np.ndarray:
    """Each photo's share of its lesion's answer. `lesions` are numbers from 0.

    Photos of one kind divide that kind's weight, so five clinical photos count no more than one.
    """
    kinds = 4 * lesions + 2 * clinical + spoiled
    weights = np.where(clinical, clinical_weight, 1) * np.where(spoiled, spoiled_weight, 1)
    weights = weights / np.bincount(kinds)[kinds]
    return ratio(weights, np.bincount(lesions, weights)[lesions])


def weighted_means(
    values: np.ndarray, lesions: np.ndarray, weights: np.ndarray, count: int
) -> np.ndarray:
    """From (photos, columns) to (`count` lesions, columns). A lesion with no photo is NaN."""
    means = np.empty((count, values.shape[1]), values.dtype)
    for place, column in enumerate(values.T):
        means[:, place] = np.bincount(lesions, weights * column, count)
    means[np.bincount(lesions, minlength=count) == 0] = np.nan
    return means


def tags_on(confidences: np.ndarray, spec: ModelSpec) -> np.ndarray:
    """Which tags are over their threshold, for mean confidences of shape (..., tags)."""
    rule = spec.tag_threshold
    return confidences > (tag_thresholds(confidences, rule) if rule else 0.5)


def combine(photos: Sequence[Prediction], spec: ModelSpec) -> LesionPrediction:
    weights = photo_weights(
        np.zeros(len(photos), int),
        np.array([photo.photo_type == "clinical" for photo in photos]),
        np.array([bool(photo.problems or photo.unfamiliar) for photo in photos]),
    )
    means = weights @ [list(photo.probabilities.values()) for photo in photos]
    confidences = weights @ [list(photo.tag_confidences.values()) for photo in photos]
    probabilities = dict(zip(spec.classes, means.tolist(), strict=True))
    label = max(probabilities, key=probabilities.__getitem__, default=None)
    malignancies = np.array([photo.malignancy for photo in photos])
    on = tags_on(confidences, spec)
    combined = {
        "label": label,
        "confidence": None if label is None else probabilities[label],
        "probabilities": probabilities,
        "malignancy": None if None in malignancies else min(1.0, float(weights @ malignancies)),
        "tags": [spec.tags[i] for i in np.argsort(-confidences) if on[i]],
        "tag_confidences": dict(zip(spec.tags, confidences.tolist(), strict=True)),
        "views": sum(photo.views for photo in photos),
    }
    fields: dict[str, Any] = vars(photos[int(weights.argmax())]) | combined
    return LesionPrediction(**fields, photos=list(photos), weights=weights.tolist())
