"""The loss of each image, over whichever of its diagnosis and tags are known."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dermray.model.runtimes.tensor_views import to_device
from dermray.training.data.examples import UNLABELLED, Examples
from dermray.training.recipe import Recipe

_FOCAL_GAMMA = 1.5
_SMOOTHING = 0.1


def diagnosis_loss(logits: Tensor, labels: Tensor, shares: Tensor, recipe: Recipe) -> Tensor:
    """`shares` is how often the sampler draws each class, so that classes are weighed only once."""
    if recipe.balance == "logits":
        logits = logits + shares.log()
    smoothing = _SMOOTHING if recipe.loss == "label-smoothing" else 0
    losses = functional.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
    if recipe.loss == "focal":
        losses = losses * (1 - torch.exp(-losses)).clamp(min=1e-12) ** _FOCAL_GAMMA
    return losses / (len(shares) * shares[labels]) if recipe.balance == "loss" else losses


def tag_loss(logits: Tensor, truth: Tensor) -> Tensor:
    """Sigmoid cross-entropy, summed over tags as in the paper."""
    losses = functional.binary_cross_entropy_with_logits(logits, truth.float(), reduction="none")
    return losses.sum(dim=1)


def total_loss(
    logits: Tensor, rows: np.ndarray, examples: Examples, shares: Tensor, recipe: Recipe
) -> Tensor:
    """The sum over a batch. Its rows are picked on the host, or a GPU would have to wait."""

    def placed(array: np.ndarray) -> Tensor:
        return to_device(array, logits.device.type)

    classes, labels = len(examples.classes), examples.labels[rows]
    tagged, labelled = np.flatnonzero(examples.tagged[rows]), np.flatnonzero(labels != UNLABELLED)
    truth = placed(examples.tag_truth[rows[tagged]])
    total = tag_loss(logits[placed(tagged), classes:], truth).sum()
    if classes:
        chosen = logits[placed(labelled), :classes]
        total += diagnosis_loss(chosen, placed(labels[labelled]), shares, recipe).sum()
    return total
