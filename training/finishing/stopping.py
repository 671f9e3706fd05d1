"""Fits the rule of `--views auto`: the smallest margins that keep the answers of all views."""

from collections.abc import Callable
from itertools import takewhile

import numpy as np

from dermray.metrics import mean_auc
from dermray.model.spec import ModelSpec, StoppingRule
from dermray.model.stopping import stop_early
from dermray.model.thresholds import tag_thresholds
from dermray.model.views import FULL_VIEWS
from dermray.training.data.examples import UNLABELLED

MIN_STOPPING_IMAGES = 200  # fewer cannot show that 99 answers in 100 stay the same
_MARGINS = np.geomspace(8, 0.5, 49).round(2).tolist()
# Stricter than the agreement gate, since the rule must hold on other images than these.
_SAME_ANSWERS = 0.994
_MALIGNANT_CALLS_KEPT = 0.99
_AUC_LOST = 0.002


def fit_stopping(outputs: np.ndarray, labels: np.ndarray, spec: ModelSpec) -> StoppingRule | None:
    """From outputs (images, all views, classes + tags). None if no rule can be trusted."""
    if len(outputs) < MIN_STOPPING_IMAGES:
        return None
    # Changed answers are rare, so count them over every rotation of the later views' order.
    fixed = [0, 1] if spec.sees_whole_photo else [0]  # the whole photo is unlike the other views
    later = np.arange(len(fixed), FULL_VIEWS)
    outputs = np.concatenate([outputs[:, [*fixed, *np.roll(later, shift)]] for shift in later])
    labels = np.tile(labels, len(later))
    classes, full = len(spec.classes), outputs.mean(axis=1)

    def early(label_margin: float = 0, tag_margin: float = 0) -> np.ndarray:
        rule = StoppingRule(label_margin=label_margin, tag_margin=tag_margin)
        return stop_early(outputs, spec.model_copy(update={"stopping": rule}))[0]

    def keeps_labels(margin: float) -> bool:
        return not classes or _labels_agree(
            early(label_margin=margin)[:, :classes], full[:, :classes], labels, spec
        )

    def keeps_tags(margin: float) -> bool:
        return not spec.tags or _tags_agree(
            early(tag_margin=margin)[:, classes:], full[:, classes:], spec
        )

    label_margin, tag_margin = _smallest(keeps_labels), _smallest(keeps_tags)
    if label_margin is None or tag_margin is None:
        return None
    return StoppingRule(label_margin=label_margin, tag_margin=tag_margin)


def _smallest(is_safe: Callable[[float], bool]) -> float | None:
    return min(takewhile(is_safe, _MARGINS), default=None)


def _labels_agree(early: np.ndarray, full: np.ndarray, labels: np.ndarray, spec: ModelSpec) -> bool:
    same = early.argmax(axis=1) == full.argmax(axis=1)
    malignant = np.array([spec.is_malignant(name) is not False for name in spec.classes])[
        full.argmax(axis=1)
    ]
    kept = same[malignant].sum() >= _MALIGNANT_CALLS_KEPT * malignant.sum()
    known = labels != UNLABELLED
    lost = mean_auc(labels[known], full[known]) - mean_auc(labels[known], early[known])
    return bool(same.mean() >= _SAME_ANSWERS and kept and lost <= _AUC_LOST)


def _tags_agree(early: np.ndarray, full: np.ndarray, spec: ModelSpec) -> bool:
    assert spec.tag_threshold
    early, full = (values > tag_thresholds(values, spec.tag_threshold) for values in (early, full))
    return bool((early == full).all(axis=1).mean() >= _SAME_ANSWERS)
