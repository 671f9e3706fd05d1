"""Views made by torch, a batch at a time, so that a GPU crops photos itself.

The method is Pillow's: antialiased bicubic weights, across and then down. Each pass is one matrix
product for the whole batch, whatever the photos' sizes. The pixels are those of `views.render`,
but for rounding.
"""

import math

import numpy as np
import torch
from torch import Tensor


def to_device(array: np.ndarray | Tensor, device: str) -> Tensor:
    """Only a copy from pinned memory overlaps with a GPU's work."""
    tensor = array if isinstance(array, Tensor) else torch.tensor(array)
    if device == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def render_batch(
    photos: Tensor, owners: np.ndarray, placements: np.ndarray, side: int, dtype: torch.dtype
) -> Tensor:
    """A uint8 view (side, side, 3) for each row of `placements`, of the photo that `owners` names.

    `photos` is uint8 (photos, height, width, 3). It may hold anything right of and below a photo.
    """
    count, (height, width) = len(owners), photos.shape[1:3]
    taps = math.ceil(4 * max(np.abs(placements[:, 2:4]).max() / side, 1))
    numbers = to_device(placements, photos.device.type)
    places, weights = _taps(numbers, side, taps)
    matrices = photos.new_zeros((count, 2, side, max(height, width)), dtype=dtype)
    matrices.scatter_add_(3, places, weights.to(dtype))
    across, down = matrices[:, 0, :, :width], matrices[:, 1, :, :height]
    planes = photos.permute(0, 3, 1, 2).to(dtype, memory_format=torch.contiguous_format)
    planes = planes.index_select(0, to_device(owners, photos.device.type))
    columns = _grey_levels(across @ planes.flatten(1, 2).mT)  # (views, x, 3 * height)
    squares = _grey_levels(down @ columns.view(count, 3 * side, height).mT)
    squares = squares.to(torch.uint8).view(count, side, side, 3)
    is_transposed = numbers[:, 6, None, None, None] > 0
    return torch.where(is_transposed, squares.transpose(1, 2), squares).contiguous()


def _taps(placements: Tensor, side: int, taps: int) -> tuple[Tensor, Tensor]:
    """For each pixel of a view, its sources and their weights: (views, 2, side, taps)."""
    start, extent, length = placements[:, :6].view(-1, 3, 2, 1, 1).unbind(1)
    step = extent / side
    centres = start + torch.arange(0.5, side, device=step.device)[:, None] * step
    stretch = step.abs().clamp(min=1)  # a wider filter is what prevents aliasing
    places = (centres - 2 * stretch + 0.5).floor() + torch.arange(taps, device=step.device)
    inside = places.clamp(min=0).minimum(length - 1)
    weights = _cubic((places + 0.5 - centres).abs() / stretch) * (places == inside)
    return inside.long(), weights / weights.sum(3, keepdim=True)


def _cubic(distances: Tensor) -> Tensor:
    """Keys's kernel with a = -0.5."""
    x = distances.clamp(max=2)
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (x - 2) ** 2 * (x - 1) * -0.5)


def _grey_levels(values: Tensor) -> Tensor:
    return values.round_().clamp_(0, 255)
