"""How unlike the training images an embedding is: a Mahalanobis distance between unit vectors."""

from dataclasses import dataclass, replace

import numpy as np

UNFAMILIAR = 1.0  # distances are scaled so that this is the limit
_FAMILIAR_SHARE = 0.96  # of validation images, which are then under the limit
_MAX_AXES = 256


def unit_length(embeddings: np.ndarray) -> np.ndarray:
    return embeddings / np.maximum(np.linalg.norm(embeddings, axis=-1, keepdims=True), 1e-12)


@dataclass(frozen=True)
class Novelty:
    centre: np.ndarray  # (width,)
    axes: np.ndarray  # (axes, width): the training data's principal directions
    variances: np.ndarray  # (axes + 1,): along each axis, then along any other direction

    def __call__(self, embeddings: np.ndarray) -> np.ndarray:
        offsets = unit_length(embeddings) - self.centre
        along = offsets @ self.axes.T
        beyond = np.square(offsets - along @ self.axes).sum(axis=-1)
        return np.sqrt(np.square(along) @ (1 / self.variances[:-1]) + beyond / self.variances[-1])


def fit_novelty(train: np.ndarray, validation: np.ndarray) -> Novelty:
    """Take the shape from training embeddings, and the limit from images not trained on."""
    points = unit_length(train.astype(np.float64))
    centre = points.mean(axis=0)
    _, singular, directions = np.linalg.svd(points - centre, full_matrices=False)
    variances = singular**2 / len(points)
    # An axis that few images define would make its own noise look novel.
    kept = min(_MAX_AXES, len(points) // 4, points.shape[1] - 1)
    rest = variances[kept:].sum() / (points.shape[1] - kept)
    floor = 1e-3 * variances.sum() / points.shape[1] + 1e-12
    novelty = Novelty(centre, directions[:kept], np.append(variances[:kept], rest) + floor)
    limit = np.quantile(novelty(validation), _FAMILIAR_SHARE, method="higher")
    return replace(novelty, variances=novelty.variances * max(limit, 1e-6) ** 2)
