"""Which images an epoch shows. Every worker draws the same list, and takes its share."""

import numpy as np

from dermray.training.data.examples import UNLABELLED, Examples
from dermray.training.recipe import Recipe


def sampling_weights(examples: Examples, recipe: Recipe) -> np.ndarray:
    """Each image's chance of being drawn: zero outside the training split."""
    weights = (examples.splits == "train").astype(float)
    if recipe.sample_by_lesion:
        known = (examples.lesions >= 0) & (weights > 0)
        weights[known] /= np.bincount(examples.lesions[known])[examples.lesions[known]]
    labelled = examples.labels != UNLABELLED
    if recipe.balance == "logits" and examples.classes:
        # Halfway to equal classes. The loss reads the resulting shares, and makes up only the rest.
        total = weights[labelled].sum()
        weights[labelled] /= np.sqrt(class_shares(examples, weights))[examples.labels[labelled]]
        weights[labelled] *= total / weights[labelled].sum()
    return weights / weights.sum()


def class_shares(examples: Examples, weights: np.ndarray) -> np.ndarray:
    """How often each class is drawn under these weights.

    A class with only held-out images gets 1, so that logit adjustment never favours it.
    """
    labelled = examples.labels != UNLABELLED
    totals = np.bincount(examples.labels[labelled], weights[labelled], len(examples.classes))
    return np.divide(totals, totals.sum(), out=np.ones(len(totals)), where=totals > 0)


def draw_epoch(weights: np.ndarray, count: int, seed: int, epoch: int) -> np.ndarray:
    """Systematic sampling: each image comes up as often as its weight says, give or take one."""
    random = np.random.default_rng([seed, epoch])
    order = random.permutation(np.flatnonzero(weights))
    marks = (np.arange(count) + random.random()) / count
    drawn = np.searchsorted(np.cumsum(weights[order]), marks).clip(max=len(order) - 1)
    return random.permutation(order[drawn])
