"""Fits the linear layer that tells dermoscopy from clinical photos by their embeddings."""

import numpy as np

_FEWEST_IMAGES = 10  # of a type
_PENALTY = 0.01  # of the embeddings' mean variance


def fit_photo_types(
    embeddings: np.ndarray, types: np.ndarray
) -> tuple[tuple[str, ...], np.ndarray | None]:
    """The types, and their layer by linear discriminant analysis. It takes two types or more."""
    names, counts = np.unique(types[types != ""], return_counts=True)
    if len(names := names[counts >= _FEWEST_IMAGES]) < 2:
        return (), None
    groups = [embeddings[types == name].astype(np.float64) for name in names]
    centres = np.array([group.mean(axis=0) for group in groups])
    spread = np.cov(np.concatenate([group - group.mean(axis=0) for group in groups]).T)
    spread += np.eye(len(spread)) * (_PENALTY * spread.diagonal().mean() + 1e-12)
    weight = np.linalg.solve(spread, centres.T).T
    return tuple(names.tolist()), np.column_stack([weight, -(weight * centres).sum(axis=1) / 2])
