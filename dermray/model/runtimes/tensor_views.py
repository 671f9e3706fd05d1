"""Views made by torch, so that a GPU takes a photo once and crops it itself.

The arithmetic is Pillow's: antialiased bicubic weights in fixed point, across and then down. Whole
numbers add up alike in any order, so every device gets the same pixels. They are those of
`views.render`, but for a grey level in tall photos, which Pillow may resample down first.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dermray.model.views import View

_BITS = 22  # of a weight's fraction; int32 then holds a sum of weighted grey levels


class _Taps(NamedTuple):
    """How one axis of a photo is resampled."""

    span: slice  # the pixels that are read
    places: Tensor  # (side, taps), within the span
    weights: Tensor  # (side, taps, 1, 1)


def to_device(array: np.ndarray | Tensor, device: str) -> Tensor:
    """Only a copy from pinned memory overlaps with a GPU's work."""
    tensor = array if isinstance(array, Tensor) else torch.tensor(array)
    if device == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def render_tensor(photo: Tensor, view: View, side: int) -> Tensor:
    """From uint8 (height, width, 3) to (side, side, 3). The view turns by whole quarters."""
    height, width, _ = photo.shape
    left, top, right, bottom = view.box((width, height))
    across = _taps(left, right, width, side, photo.device.type)
    down = _taps(top, bottom, height, side, photo.device.type)
    square = photo[down.span, across.span]
    for taps in (across, down):
        sums = (square.transpose(0, 1)[taps.places] * taps.weights).sum(1, dtype=torch.int32)
        square = ((sums + (1 << (_BITS - 1))) >> _BITS).clamp(0, 255).to(torch.uint8)
    if view.angle % 360:
        square = square.rot90(int(view.angle // 90))
    return square.flip(1) if view.flip else square


@lru_cache(maxsize=1024)
def _taps(start: float, stop: float, length: int, side: int, device: str) -> _Taps:
    step = float(np.float32(stop) - np.float32(start)) / side  # Pillow holds a box in float32
    centres = float(np.float32(start)) + (np.arange(side)[:, None] + 0.5) * step
    stretch = max(step, 1)  # a wider filter is what prevents aliasing
    places = np.floor(centres - 2 * stretch + 0.5).astype(int) + np.arange(math.ceil(4 * stretch))
    weights = _cubic(np.abs(places + 0.5 - centres) / stretch) * (places >= 0) * (places < length)
    weights = np.round(weights / weights.sum(axis=1, keepdims=True) * 2**_BITS).astype(np.int32)
    places = places.clip(0, length - 1)
    span = slice(int(places.min()), int(places.max()) + 1)
    return _Taps(
        span, to_device(places - span.start, device), to_device(weights[..., None, None], device)
    )


def _cubic(x: np.ndarray) -> np.ndarray:
    """Keys's kernel with a = -0.5, at these distances."""
    return np.select([x < 1, x < 2], [(1.5 * x - 2.5) * x * x + 1, (2 - x) ** 2 * (1 - x) / 2])
