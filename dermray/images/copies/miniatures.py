"""Small grey squares that stand for photos. A point in one is the complex number x + iy."""

import io
from functools import cache

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter1d, map_coordinates

SIDE = 64


def miniature(thumbnail: bytes) -> np.ndarray:
    """(SIDE, SIDE) uint8. It is square, so that a squashed copy has the same miniature."""
    picture = Image.open(io.BytesIO(thumbnail), formats=["JPEG"])
    picture.draft("L", picture.size)
    return np.asarray(picture.convert("L").resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def blurred(pictures: np.ndarray, sigma: float) -> np.ndarray:
    kernel = _gaussian(sigma)
    return kernel @ pictures @ kernel.T.copy()


def without_borders(miniatures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Grey levels with black and white borders painted over, and where those were.

    Different photos through one dermoscope share a border, and a tilted copy has one of its own.
    """
    gray, hidden = miniatures.astype(np.float32), (miniatures < 16) | (miniatures > 250)
    some = hidden.any((1, 2))
    hidden[some] = blurred(hidden[some].astype(np.float32), 1) > 0.03
    shown = (~hidden[some]).astype(np.float32)
    nearby = blurred(gray[some] * shown, 3) / (blurred(shown, 3) + 1e-9)
    gray[some] = np.where(shown, gray[some], nearby)
    return gray, hidden


def is_inside(points: np.ndarray, margin: float) -> np.ndarray:
    middle = (SIDE - 1) / 2
    return np.maximum(abs(points.real - middle), abs(points.imag - middle)) <= middle - margin


def sample(pictures: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Each picture's values at its own points, of shape (pictures, ...)."""
    tops = SIDE * np.arange(len(pictures)).reshape(-1, *[1] * (points.ndim - 1))
    rows, columns = tops + points.imag.clip(0, SIDE - 1), points.real.clip(0, SIDE - 1)
    return map_coordinates(pictures.reshape(-1, SIDE), [rows, columns], order=1)


@cache
def _gaussian(sigma: float) -> np.ndarray:
    return gaussian_filter1d(np.eye(SIDE, dtype=np.float32), sigma, axis=0, mode="nearest")
