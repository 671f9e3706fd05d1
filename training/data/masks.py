"""A lesion's mask, however its tool marked the lesion: with 255, 1, a colour or opacity."""

import io
import math

import numpy as np
from PIL import Image, ImageOps

from dermray.errors import ImageError, UserError
from dermray.images.files import ImageFile
from dermray.images.limits import check_pixels

_FORMATS = ("PNG", "BMP", "GIF", "TIFF", "JPEG", "WEBP")


def read_mask(file: ImageFile, photo_size: tuple[int, int]) -> Image.Image:
    """White on the lesion. The photos' decoder would show a transparent background as white."""
    try:
        opened = Image.open(io.BytesIO(file.read()), formats=_FORMATS)
        check_pixels(*opened.size)
        levels = _levels(mask := ImageOps.exif_transpose(opened))
    except (ImageError, OSError, SyntaxError, ValueError) as error:
        raise UserError(f"The mask {file.path} cannot be read: {error}.") from None
    width, height = photo_size
    if not math.isclose(mask.width / mask.height, width / height, rel_tol=0.02):
        raise UserError(
            f"The mask {file.path} is {mask.width} x {mask.height} pixels, but its photo is "
            f"{width} x {height}. They must have the same shape."
        )
    return Image.fromarray(levels > levels.max() / 2).convert("L")


def _levels(mask: Image.Image) -> np.ndarray:
    if mask.has_transparency_data and np.ptp(opacity := np.asarray(mask.convert("RGBA"))[..., 3]):
        return opacity
    if mask.mode != "P" and len(mask.getbands()) == 1:
        return np.asarray(mask)
    return np.asarray(mask.convert("RGB")).max(axis=2)
