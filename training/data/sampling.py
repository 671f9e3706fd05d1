"""Which images an epoch shows. Every worker draws the same list, and takes its share."""

import numpy as np

from dermray.training.data.examples import UNLABELLED, Examples
from dermray.training.recipe import Recipe

_FROM_ALL_COLLECTIONS = 0.1  # so that a collection's photos also speak against classes it lacks


def sampling_weights(examples: Examples, recipe: Recipe) -> np.ndarray:
    """Each image's chance of being drawn: zero outside the training split."""
    weights = (examples.splits == "train").astype(float)
    if recipe.sample_by_lesion:
        known = (examples.lesions >= 0) & (weights > 0)
        # A lesion's dermoscopy and its clinical photo teach different things, so each counts.
        types, kind = np.unique(examples.photo_types[known], return_inverse=True)
        alike = examples.lesions[known] * len(types) + kind
        weights[known] /= np.bincount(alike)[alike]
    labelled = (examples.labels != UNLABELLED) & (weights > 0)
    if recipe.balance == "logits" and examples.classes:
        # Halfway to equal classes. The loss reads the resulting shares, and makes up only the rest.
        own_shares = class_shares(examples, weights)[np.arange(len(weights)), examples.labels]
        for name in np.unique(examples.collections[labelled]):
            rows = labelled & (examples.collections == name)
            balanced = weights[rows] / np.sqrt(own_shares[rows])
            weights[rows] = balanced * weights[rows].sum() / balanced.sum()
    return weights / weights.sum()


def class_shares(examples: Examples, weights: np.ndarray) -> np.ndarray:
    """(images, classes): how often each class is drawn from each image's collection.

    A class with only held-out images gets 1, so that logit adjustment never favours it.
    """
    labelled = examples.labels != UNLABELLED
    overall = np.bincount(examples.labels[labelled], weights[labelled], len(examples.classes))
    overall = overall / (overall.sum() or 1)
    # An image with a partial label counts towards its candidates, in their overall proportions.
    counts = _as_shares(examples.candidates * overall) * weights[:, None]
    names, collection = np.unique(examples.collections, return_inverse=True)
    within = _as_shares(np.array([counts[collection == n].sum(axis=0) for n in range(len(names))]))
    shares = _as_shares(within + _FROM_ALL_COLLECTIONS * _as_shares(counts.sum(axis=0)))
    return np.where(shares > 0, shares, 1)[collection]


def _as_shares(amounts: np.ndarray) -> np.ndarray:
    return amounts / np.maximum(amounts.sum(axis=-1, keepdims=True), 1e-300)


def draw_epoch(weights: np.ndarray, count: int, seed: int, epoch: int) -> np.ndarray:
    """Systematic sampling: each image comes up as often as its weight says, give or take one."""
    random = np.random.default_rng([seed, epoch])
    order = random.permutation(np.flatnonzero(weights))
    marks = (np.arange(count) + random.random()) / count
    drawn = np.searchsorted(np.cumsum(weights[order]), marks).clip(max=len(order) - 1)
    return random.permutation(order[drawn])
