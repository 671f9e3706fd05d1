"""Torch tensors as pictures. Only a caller who has imported torch can have one."""

import sys
from typing import TYPE_CHECKING

import numpy as np

from dermray.errors import ImageError
from dermray.images.limits import check_pixels

if TYPE_CHECKING:
    from typing import TypeIs

    from torch import Tensor

_ROUNDING = 0.5 / 255  # resampling in floats can leave white a hair above 1


def is_tensor(image: object) -> "TypeIs[Tensor]":
    return isinstance(image, getattr(sys.modules.get("torch"), "Tensor", ()))


def tensor_pixels(image: "Tensor") -> np.ndarray:
    """uint8 (height, width, 3), from either layout, and from uint8 or floats between 0 and 1."""
    import torch

    shape = tuple(image.shape)
    if len(shape) != 3 or 0 in shape or (shape[0] == 3) == (shape[2] == 3):
        raise ImageError(
            "An image tensor's shape must be either (3, height, width) or (height, width, 3), "
            f"not {shape}. A batch has one more axis in front."
        )
    image = image.detach().permute(1, 2, 0) if shape[0] == 3 else image.detach()
    check_pixels(image.shape[1], image.shape[0])
    if image.is_floating_point():
        low, high = float(image.min()), float(image.max())
        if not -_ROUNDING <= low <= high <= 1 + _ROUNDING:
            raise ImageError(
                f"An image tensor of floats must lie between 0 and 1, not {low:.3g} and "
                f"{high:.3g}. Leave out any normalisation, and give 0 to 255 as uint8."
            )
        image = (image.float() * 255).round_().clamp_(0, 255).to(torch.uint8)
    elif image.dtype != torch.uint8:
        raise ImageError(f"An image tensor must hold uint8 or floats, not {image.dtype}.")
    return image.contiguous().cpu().numpy()
