"""Shades-of-gray colour constancy (Finlayson and Trezzi, 2004), by histogram and lookup table."""

import numpy as np
from PIL import Image

POWER = 6
_MAX_GAIN = 4.0  # a channel that is all but empty holds only noise to amplify
_LEVELS = np.arange(256.0)

Gains = tuple[float, float, float]
NO_GAINS: Gains = (1.0, 1.0, 1.0)


def shades_of_gray(photo: Image.Image) -> tuple[Image.Image, Gains]:
    """The photo under a white light, and the red, green and blue gains that put it there."""
    counts = np.reshape(photo.histogram(), (3, 256))
    light = (counts @ _LEVELS**POWER) ** (1 / POWER)
    if not light.any():
        return photo, NO_GAINS
    white = np.linalg.norm(light) / np.sqrt(3)
    gains = white / np.maximum(light, white / _MAX_GAIN)
    table = np.outer(gains, _LEVELS).round().clip(0, 255).astype(np.uint8)
    red, green, blue = gains.tolist()
    return photo.point(table.ravel().tolist()), (red, green, blue)
