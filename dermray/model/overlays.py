"""Heat maps as pictures."""

import io

import numpy as np
from PIL import Image

from dermray.model.views import LONG_SIDE

# Heat, then red, green, blue and opacity. Cold is clear, so that the skin there stays as it is.
_RAMP = np.array(
    [
        [0.00, 40, 70, 220, 0],
        [0.05, 40, 70, 220, 0],
        [0.28, 20, 170, 235, 100],
        [0.50, 70, 225, 110, 135],
        [0.70, 255, 225, 30, 150],
        [0.85, 255, 125, 10, 160],
        [1.00, 225, 10, 10, 170],
    ]
)
_LEVELS = np.linspace(0, 1, 255)
_UNSEEN_SHADE = [20, 20, 24, 80]
_PALETTE = np.vstack(
    [np.transpose([np.interp(_LEVELS, _RAMP[:, 0], band) for band in _RAMP.T[1:]]), _UNSEEN_SHADE]
).astype(np.uint8)


def hotter_half(heat: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """The heat above the median, from 0 to 1.

    A transformer's attention spreads some evidence to every patch, which would hide the photo.
    """
    floor = np.median(heat[seen]) if seen.any() else 0
    return (heat - floor).clip(0) / max(1 - floor, 1e-6)


def heat_layer(heat: np.ndarray, seen: np.ndarray) -> Image.Image:
    """A picture with a transparent palette. What no view covered is shaded, not left as if cold."""
    levels = np.where(seen, np.rint(hotter_half(heat, seen) * (len(_LEVELS) - 1)), len(_LEVELS))
    layer = Image.fromarray(levels.astype(np.uint8))
    layer.putpalette(_PALETTE.tobytes(), "RGBA")
    return layer


def preview(photo: Image.Image) -> Image.Image:
    """A copy that is no larger than a screen needs."""
    zoom = min(1, LONG_SIDE / max(photo.size))
    size = max(1, round(photo.width * zoom)), max(1, round(photo.height * zoom))
    return photo.resize(size, Image.Resampling.BILINEAR)


def overlay(photo: Image.Image, layer: Image.Image) -> Image.Image:
    picture = preview(photo)
    stretched = layer.convert("RGBA").resize(picture.size, Image.Resampling.BILINEAR)
    picture.paste(stretched, mask=stretched)
    return picture


def as_png(picture: Image.Image) -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, "PNG", compress_level=1)  # the default takes five times as long
    return buffer.getvalue()


def as_npy(heat: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, heat)
    return buffer.getvalue()
