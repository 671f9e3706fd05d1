"""What a training step minimises: the terms of `losses.py` that the recipe and data call for."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dermray.model.metadata import MetadataEncoding
from dermray.model.outline import CELLS
from dermray.model.runtimes.tensor_views import to_device
from dermray.training.job import Job
from dermray.training.losses import focus_loss, imitation_loss, label_loss, outline_loss
from dermray.training.network import Network, Outputs


class Objective:
    def __init__(
        self, job: Job, encoding: MetadataEncoding, shares: np.ndarray, device: torch.device
    ) -> None:
        self._recipe, self._examples, self._device = job.recipe, job.examples, device.type
        self._shares = shares.astype(np.float32)
        self._masked = np.array([mask is not None for mask in job.examples.masks], np.float32)
        self._teacher = None
        if job.teacher:
            backbone = job.teacher.spec.members[0].backbone.name
            settings = job.recipe.model_copy(update={"backbone": backbone, "drop_path": 0})
            self._teacher = Network(settings, job.examples, encoding, job.teacher).eval().to(device)

    def teach(self, views: Tensor, metadata: Tensor) -> Tensor | None:
        """The teacher's logits for the very views that the student sees."""
        with torch.no_grad():
            return self._teacher(views, metadata).logits if self._teacher else None

    def __call__(
        self, outputs: Outputs, rows: np.ndarray, masks: Tensor, taught: Tensor | None
    ) -> Tensor:
        """The sum over some views. `masks` is (views, 1, side, side), from 0 to 1."""
        recipe, classes = self._recipe, len(self._examples.classes)
        shares = to_device(self._shares[rows], self._device)
        total = label_loss(outputs.logits, rows, self._examples, shares, recipe)
        logits, views = outputs.logits[:, :classes], recipe.views_of_a_photo
        if taught is not None:
            total = total + imitation_loss(logits, taught[:, :classes], views).sum()
        if recipe.consistency:
            total = total + recipe.consistency * imitation_loss(logits, logits, views).sum()
        if outputs.patches is not None:
            cells, evidence, places, count = outputs.patches
            truth = _by_patch(masks, count)
            if places is not None:
                truth = truth.take_along_dim(places[..., None], dim=1)
            losses = outline_loss(cells, truth)
            if recipe.focus and classes:
                losses = losses + recipe.focus * focus_loss(evidence[..., :classes], truth.amax(2))
            total = total + losses @ to_device(self._masked[rows], self._device)
        return total


def _by_patch(masks: Tensor, patches: int) -> Tensor:
    """As (views, patches, cells), in the order that `outline.lesion_logits` reads."""
    side = math.isqrt(patches) * CELLS
    fine = functional.interpolate(masks, side, mode="bilinear", antialias=True)
    return functional.pixel_unshuffle(fine, CELLS).flatten(2).transpose(1, 2)
