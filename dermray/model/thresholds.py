"""When a tag is on: the threshold function, and the two ways of fitting it."""

import numpy as np

from dermray.model.spec import TagThreshold

_RIDGE = 1.0  # a validation split may have hardly more images than there are tags


def tag_thresholds(confidences: np.ndarray, function: TagThreshold) -> np.ndarray:
    """The threshold of each tag, for confidences of shape (..., tags)."""
    return (confidences @ function.weights)[..., None] + function.offsets


def fit_linear_threshold(confidences: np.ndarray, truth: np.ndarray) -> TagThreshold:
    """The paper's t(x): least squares from each image's confidences to its own best threshold."""
    order = np.argsort(-confidences, axis=1)
    ranked = np.take_along_axis(confidences, order, axis=1)
    gain = np.where(np.take_along_axis(truth, order, axis=1), 1, -1)
    tags_on = np.pad(gain.cumsum(axis=1), ((0, 0), (1, 0))).argmax(axis=1)
    edges = np.pad(ranked, ((0, 0), (1, 1)), constant_values=(1, 0))
    best = ((edges[:, :-1] + edges[:, 1:]) / 2)[np.arange(len(edges)), tags_on]

    mean = confidences.mean(axis=0)
    centred = confidences - mean
    weights = np.linalg.solve(centred.T @ centred + _RIDGE * np.eye(len(mean)), centred.T @ best)
    offset = float(best.mean() - mean @ weights)
    return TagThreshold(weights=weights.tolist(), offsets=(offset,) * len(mean))


def fit_frequency_threshold(confidences: np.ndarray, frequencies: np.ndarray) -> TagThreshold:
    """Switch each tag on as often as it truly occurs.

    Unlike a search for the best F, this needs no positive example of a rare tag in the split.
    """
    offsets = [
        float(np.quantile(column, 1 - frequency))
        for column, frequency in zip(confidences.T, frequencies, strict=True)
    ]
    return TagThreshold(weights=(0.0,) * len(offsets), offsets=tuple(offsets))
