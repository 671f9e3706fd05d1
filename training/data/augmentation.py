"""Random views, and random changes of colour and sharpness."""

import math

import numpy as np
from PIL import Image, ImageFilter

from dermray.model.views import View
from dermray.training.recipe import Recipe

_LUMA = np.array([0.299, 0.587, 0.114])
_DEGRADED_SHARE = 0.3  # of views get noise, and as many get blur
# The cross product with the grey axis, about which a change of hue turns colours.
_AROUND_GREY = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)


def random_view(recipe: Recipe, random: np.random.Generator) -> View:
    angles = {"any": random.uniform(0, 360), "quarter": 90.0 * random.integers(4), "none": 0.0}
    return View(
        scale=random.uniform(recipe.min_scale, 1),
        shift_x=random.uniform(-1, 1),
        shift_y=random.uniform(-1, 1),
        angle=float(angles[recipe.rotation]),
        flip=recipe.flips and random.random() < 0.5,
    )


def distort(picture: Image.Image, recipe: Recipe, random: np.random.Generator) -> np.ndarray:
    """Brightness, contrast, saturation and hue as one colour matrix, then blur and noise."""
    brightness, contrast, saturation, hue = (
        random.uniform(-limit, limit)
        for limit in (recipe.brightness, recipe.contrast, recipe.saturation, recipe.hue)
    )
    angle = 2 * math.pi * hue
    turn = np.eye(3) + math.sin(angle) * _AROUND_GREY
    turn += (1 - math.cos(angle)) * _AROUND_GREY @ _AROUND_GREY
    linear = (1 + contrast) * turn @ ((1 + saturation) * np.eye(3) - saturation * _LUMA)
    grey = np.asarray(picture.reduce(8)).mean(axis=(0, 1)) @ _LUMA
    matrix = (1 + brightness) * np.column_stack([linear, np.full(3, -contrast * grey)])
    picture = picture.convert("RGB", tuple(matrix.ravel()))

    if recipe.blur and random.random() < _DEGRADED_SHARE:
        picture = picture.filter(ImageFilter.GaussianBlur(random.uniform(0, recipe.blur)))
    pixels = np.asarray(picture)
    if recipe.noise and random.random() < _DEGRADED_SHARE:
        noise = random.standard_normal(pixels.shape, np.float32) * random.uniform(0, recipe.noise)
        pixels = (pixels + noise).round().clip(0, 255).astype(np.uint8)
    return pixels
