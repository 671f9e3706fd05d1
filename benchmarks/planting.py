"""Copies of a photo, made as editors and augmentation tools make them."""

import numpy as np
from PIL import Image

from dermray.images.thumbnails import as_jpeg

WAYS = ("exact", "recompressed", "resized", "flipped", "turned", "tilted", "cropped", "combined")
_FLIPS = (Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.FLIP_TOP_BOTTOM)
_TURNS = (Image.Transpose.ROTATE_90, Image.Transpose.ROTATE_180, Image.Transpose.ROTATE_270)


def copy_of(data: bytes, photo: Image.Image, way: str, random: np.random.Generator) -> bytes:
    """A copy of the file `data`, whose picture is `photo`. "combined" is every way but a tilt."""
    if way == "exact":
        return data
    if way in ("cropped", "combined"):  # up to a tenth off each edge
        left, top, right, bottom = random.uniform(0, 0.1, 4) * np.tile(photo.size, 2)
        photo = photo.crop((left, top, photo.width - right, photo.height - bottom))
    if way in ("resized", "combined"):  # half of them squashed to a square
        zoom = (side := int(random.integers(128, 1025))) / max(photo.size)
        size = round(photo.width * zoom), round(photo.height * zoom)
        photo = photo.resize((side, side) if random.random() < 0.5 else size)
    if way in ("flipped", "combined"):
        photo = photo.transpose(_FLIPS[random.integers(2)])
    if way in ("turned", "combined"):
        photo = photo.transpose(_TURNS[random.integers(3)])
    if way == "tilted":  # with black corners
        photo = photo.rotate(random.uniform(-15, 15), Image.Resampling.BILINEAR)
    return as_jpeg(
        photo, int(random.integers(20, 96)) if way in ("recompressed", "combined") else 90
    )
