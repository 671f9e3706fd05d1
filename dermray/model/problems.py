"""What spoils a photo for diagnosis. It is read from the pixels, so every model reports it."""

import numpy as np
from PIL import Image

from dermray.images.decoding import Photo

PROBLEMS = ("blurred", "too small", "too dark", "too bright")

_FEWEST_PIXELS = 128  # on the short side
_JUDGED_SIDE = 256  # about what a network sees; finer blur does it no harm
_LEAST_SHARPNESS = 0.45
_ROUNDING_ENERGY = 20 / 12  # what rounding to whole grey levels alone gives a Laplacian
_DARKEST = 90  # of 255, for the brightest tenth. Well-lit dark skin has highlights above it.
_BRIGHTEST = 235  # for the median of green; red is often at its limit in good photos of skin


def find_problems(photo: Photo) -> list[str]:
    """Any of `blurred`, `too small`, `too dark` and `too bright`."""
    picture = photo.image
    coarse = np.asarray(picture.reduce(max(1, min(picture.size) // 32)))
    too_small = min(photo.size) < _FEWEST_PIXELS
    too_dark = np.quantile(coarse.max(axis=2), 0.9) < _DARKEST
    too_bright = np.median(coarse[..., 1]) > _BRIGHTEST
    if too_small or too_dark or too_bright:  # each loses detail too, but is the cause to mend
        found = {"too small": too_small, "too dark": too_dark, "too bright": too_bright}
        return [name for name, present in found.items() if present]
    return ["blurred"] if sharpness(picture) < _LEAST_SHARPNESS else []


def sharpness(picture: Image.Image) -> float:
    """The finest detail over that of twice the size. As a ratio, it is fair to smooth skin."""
    zoom = min(1, _JUDGED_SIDE / min(picture.size))
    size = round(picture.width * zoom), round(picture.height * zoom)
    grey = picture.convert("L").resize(size, Image.Resampling.BILINEAR)
    fine = max(_detail(grey) - _ROUNDING_ENERGY, 0)
    return float(np.sqrt(fine / max(_detail(grey.reduce(2)), 1e-6)))


def _detail(grey: Image.Image) -> float:
    """The mean square of the Laplacian."""
    levels = np.asarray(grey, np.float32)
    around = levels[:-2, 1:-1] + levels[2:, 1:-1] + levels[1:-1, :-2] + levels[1:-1, 2:]
    return float(np.square(4 * levels[1:-1, 1:-1] - around).mean())
