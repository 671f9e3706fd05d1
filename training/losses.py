"""The terms of the loss, over whatever is known of each image."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dermray.model.runtimes.tensor_views import to_device
from dermray.training.data.examples import UNLABELLED, Examples
from dermray.training.recipe import Recipe

_FOCAL_GAMMA = 1.5
_SMOOTHING = 0.1
_SOFTENING = 2  # the temperature at which answers are compared, so that unlikely classes count


def diagnosis_loss(logits: Tensor, labels: Tensor, shares: Tensor, recipe: Recipe) -> Tensor:
    """`shares` is how often the sampler draws each class, so that classes are weighed only once."""
    shares = shares.expand_as(logits)
    smoothing = _SMOOTHING if recipe.loss == "label-smoothing" else 0
    losses = functional.cross_entropy(
        _adjusted(logits, shares, recipe), labels, reduction="none", label_smoothing=smoothing
    )
    if recipe.loss == "focal":
        losses = losses * (1 - torch.exp(-losses)).clamp(min=1e-12) ** _FOCAL_GAMMA
    if recipe.balance == "loss":
        losses = losses / (shares.shape[1] * shares.gather(1, labels[:, None])[:, 0])
    return losses


def partial_loss(logits: Tensor, candidates: Tensor, shares: Tensor, recipe: Recipe) -> Tensor:
    """Cross-entropy where the truth is known only to be among some classes."""
    log_probabilities = _adjusted(logits, shares, recipe).log_softmax(dim=1)
    return -log_probabilities.masked_fill(~candidates, -torch.inf).logsumexp(dim=1)


def _adjusted(logits: Tensor, shares: Tensor, recipe: Recipe) -> Tensor:
    """With the shares added here, the network need not learn them, nor which clinic has which."""
    return logits + shares.log() if recipe.balance == "logits" else logits


def tag_loss(logits: Tensor, truth: Tensor) -> Tensor:
    """Sigmoid cross-entropy, summed over tags as in the paper."""
    losses = functional.binary_cross_entropy_with_logits(logits, truth.float(), reduction="none")
    return losses.sum(dim=1)


def label_loss(
    logits: Tensor, rows: np.ndarray, examples: Examples, shares: Tensor, recipe: Recipe
) -> Tensor:
    """The sum over a batch. Its rows are picked on the host, or a GPU would have to wait."""

    def placed(array: np.ndarray) -> Tensor:
        return to_device(array, logits.device.type)

    classes, labels = len(examples.classes), examples.labels[rows]
    shares = shares.expand(len(rows), classes)
    tagged = np.flatnonzero(examples.tagged[rows])
    total = tag_loss(
        logits[placed(tagged), classes:], placed(examples.tag_truth[rows[tagged]])
    ).sum()
    if len(labelled := np.flatnonzero(labels != UNLABELLED)):
        chosen, truth = placed(labelled), placed(labels[labelled])
        total += diagnosis_loss(logits[chosen, :classes], truth, shares[chosen], recipe).sum()
    candidates = examples.candidates[rows]
    if len(partial := np.flatnonzero((labels == UNLABELLED) & candidates.any(axis=1))):
        chosen, truth = placed(partial), placed(candidates[partial])
        total += partial_loss(logits[chosen, :classes], truth, shares[chosen], recipe).sum()
    return total


def imitation_loss(logits: Tensor, targets: Tensor, views: int) -> Tensor:
    """How far each view's answer is from the mean of the target logits over its photo's views."""
    wanted = (targets.detach() / _SOFTENING).softmax(dim=1).unflatten(0, (-1, views)).mean(dim=1)
    given = (logits / _SOFTENING).log_softmax(dim=1)
    gaps = functional.kl_div(given, wanted.repeat_interleave(views, dim=0), reduction="none")
    return _SOFTENING**2 * gaps.sum(dim=1)


def outline_loss(logits: Tensor, truth: Tensor) -> Tensor:
    """Cross-entropy plus one less the Dice score. Both arrays are (views, patches, cells)."""
    logits, truth = logits.flatten(1), truth.flatten(1)
    entropy = functional.binary_cross_entropy_with_logits(logits, truth, reduction="none")
    found = logits.sigmoid()
    dice = (2 * (found * truth).sum(dim=1) + 1) / ((found + truth).sum(dim=1) + 1)
    return entropy.mean(dim=1) + 1 - dice


def focus_loss(evidence: Tensor, on_lesion: Tensor) -> Tensor:
    """The share of the evidence (views, patches, classes) that lies off the lesion.

    Attention spreads a diagnosis to every patch, plain skin included, and heat maps then show it
    there. What all classes share is taken out first, so the mask itself is no way to lower this.
    """
    centred = evidence - evidence.mean(dim=2, keepdim=True)
    strength = (centred.square().sum(dim=2) + 1e-2).sqrt()
    return (strength * (1 - on_lesion)).sum(dim=1) / strength.sum(dim=1)
