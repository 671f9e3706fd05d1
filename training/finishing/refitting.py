"""Fitting the output layer again on the finished backbone's embeddings.

A short run ends long before that layer has settled, and this costs no further pass over an image.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from dermray.model.head import Head
from dermray.training.data.examples import Examples
from dermray.training.data.sampling import class_shares
from dermray.training.finishing.calibration import validate
from dermray.training.losses import label_loss
from dermray.training.recipe import Recipe

_PENALTIES = (300, 100, 30)  # on the squared change of the weights, for embeddings of unit spread
_LEAST_GAIN = 0.02  # of the validation loss; less may be chance
_STEPS = 50


class Embedded(NamedTuple):
    """Some of the examples as the head takes them, with arrays (rows, views, width)."""

    rows: np.ndarray
    embeddings: np.ndarray
    metadata: np.ndarray

    def logits(self, head: Head) -> np.ndarray:
        images = zip(self.embeddings, self.metadata, strict=True)
        return np.array([list(map(head.logits, *image)) for image in images], np.float32)


def refit_head(
    head: Head, train: Embedded, validation: Embedded, examples: Examples, recipe: Recipe
) -> Head:
    """The refitted head that validates best, or `head` if none is clearly better."""

    def loss(candidate: Head) -> float:
        return validate(validation.logits(candidate), validation.rows, examples, recipe)[0]

    best = min((_fit(head, train, examples, recipe, penalty) for penalty in _PENALTIES), key=loss)
    return best if loss(best) < (1 - _LEAST_GAIN) * loss(head) else head


def _fit(head: Head, train: Embedded, examples: Examples, recipe: Recipe, penalty: float) -> Head:
    embeddings = train.embeddings[:, 0]
    centre, spread = embeddings.mean(axis=0), embeddings.std(axis=0).mean() + 1e-6
    inputs = torch.from_numpy((embeddings - centre) / spread)
    logits = torch.from_numpy(train.logits(head)[:, 0])
    drawn = np.bincount(train.rows, minlength=len(examples.labels))
    shares = torch.from_numpy(class_shares(examples, drawn)[train.rows]).float()
    weight = torch.zeros(head.image_weight.shape, requires_grad=True)
    bias = torch.zeros(head.bias.shape, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=_STEPS, line_search_fn="strong_wolfe")

    def objective() -> torch.Tensor:
        optimizer.zero_grad()
        changed = logits + inputs @ weight.T + bias
        loss = label_loss(changed, train.rows, examples, shares, recipe)
        loss = (loss + penalty / 2 * weight.square().sum()) / len(inputs)
        loss.backward()
        return loss

    optimizer.step(objective)
    change = weight.detach().numpy() / spread
    return replace(
        head,
        image_weight=head.image_weight + change,
        bias=head.bias + bias.detach().numpy() - change @ centre,
    )
