"""`--views auto`: stop looking once more views are unlikely to change the answer.

After k of N views, the mean so far differs from the mean of all N by a standard error that is
proportional to sqrt((N - k) / k). An answer is settled when its lead is a fitted multiple of that.
"""

import math

import numpy as np

from dermray.model.spec import ModelSpec
from dermray.model.thresholds import tag_thresholds
from dermray.model.views import FULL_VIEWS

_TINY = 1e-9
# One view names the label well enough, but ranks the other classes too noisily for a good AUC.
_LONE_VIEW_CAUTION = 2.5


def is_settled(mean: np.ndarray, views: int, spec: ModelSpec) -> np.ndarray:
    """Whether the mean outputs (..., classes + tags) of this many views are clear enough."""
    settled = np.full(mean.shape[:-1], spec.stopping is not None or views >= FULL_VIEWS)
    if spec.stopping is None or views >= FULL_VIEWS:
        return settled
    doubt = math.sqrt((FULL_VIEWS - views) / ((FULL_VIEWS - 1) * views))
    probabilities, confidences = np.split(mean, [len(spec.classes)], axis=-1)
    if spec.classes:
        ranked = np.log(np.sort(probabilities, axis=-1) + _TINY)
        lead = spec.stopping.label_margin * (_LONE_VIEW_CAUTION if views == 1 else doubt)
        settled &= ranked[..., -1] - ranked[..., -2] >= lead
    if spec.tag_threshold:
        limits = tag_thresholds(confidences, spec.tag_threshold)
        closest = np.abs(_logit(confidences) - _logit(limits)).min(axis=-1)
        settled &= closest >= spec.stopping.tag_margin * doubt
    return settled


def stop_early(outputs: np.ndarray, spec: ModelSpec) -> tuple[np.ndarray, np.ndarray]:
    """Replay the rule over outputs (images, all views, outputs): the answers, and views spent."""
    means = outputs.cumsum(axis=1) / np.arange(1, FULL_VIEWS + 1)[:, None]
    settled = [is_settled(means[:, index], index + 1, spec) for index in range(FULL_VIEWS)]
    last = np.argmax(settled, axis=0)
    return means[np.arange(len(means)), last], last + 1


def _logit(probability: np.ndarray) -> np.ndarray:
    probability = probability.clip(_TINY, 1 - _TINY)
    return np.log(probability / (1 - probability))
