"""How unlike the training images an embedding is: a Mahalanobis distance between unit vectors.

Each kind of image, such as clinical photos of melanoma, has a centre of its own, and the distance
is to the nearest. With one centre, the rarer kinds would look unfamiliar for being rare.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

UNFAMILIAR = 1.0  # distances are scaled so that this is the limit
_FAMILIAR_SHARE = 0.98  # of each group of validation images, which is then under the limit
_SMALLEST_GROUP = 30  # the largest distance of fewer says little about the rest
_MAX_AXES = 256


def unit_length(embeddings: np.ndarray) -> np.ndarray:
    return embeddings / np.maximum(np.linalg.norm(embeddings, axis=-1, keepdims=True), 1e-12)


@dataclass(frozen=True)
class Novelty:
    centre: np.ndarray  # (kinds, width), or (width,) for one kind
    axes: np.ndarray  # (axes, width): the principal directions of the spread about the centres
    variances: np.ndarray  # (axes + 1,): along each axis, then along any other direction

    def __call__(self, embeddings: np.ndarray) -> np.ndarray:
        offsets = self._whiten(unit_length(embeddings))[..., None, :] - self._centres
        return np.linalg.norm(offsets, axis=-1).min(axis=-1)

    @cached_property
    def _centres(self) -> np.ndarray:
        return self._whiten(np.atleast_2d(self.centre))

    def _whiten(self, points: np.ndarray) -> np.ndarray:
        along, spreads = points @ self.axes.T, np.sqrt(self.variances)
        beyond = points - along @ self.axes
        return np.concatenate([along / spreads[:-1], beyond / spreads[-1]], axis=-1)


def fit_novelty(embeddings: np.ndarray, kinds: np.ndarray) -> Novelty:
    """The shape of the training embeddings. `kinds` has a number for each."""
    points = unit_length(embeddings.astype(np.float64))
    names, codes = np.unique(kinds, return_inverse=True)
    centres = np.array([points[kinds == name].mean(axis=0) for name in names])
    _, singular, directions = np.linalg.svd(points - centres[codes], full_matrices=False)
    variances = singular**2 / len(points)
    # An axis that few images define would make its own noise look novel.
    kept = min(_MAX_AXES, len(points) // 4, points.shape[1] - 1)
    rest = variances[kept:].sum() / (points.shape[1] - kept)
    floor = 1e-3 * variances.sum() / points.shape[1] + 1e-12
    return Novelty(centres, directions[:kept], np.append(variances[:kept], rest) + floor)


def with_fair_limit(novelty: Novelty, embeddings: np.ndarray, *groupings: np.ndarray) -> Novelty:
    """Scaled so that few of these unseen images are unfamiliar, in all and in any one group."""
    distances = novelty(embeddings)
    groups = [distances[names == name] for names in groupings for name in np.unique(names)]
    judged = [distances, *(group for group in groups if len(group) >= _SMALLEST_GROUP)]
    limit = max(np.quantile(group, _FAMILIAR_SHARE) for group in judged)
    return replace(novelty, variances=novelty.variances * max(limit, 1e-6) ** 2)
