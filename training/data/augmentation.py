"""Random views, and what cameras and clinics do to a photo.

A change is drawn for one view at a time, and applied to a whole batch on the training device.
"""

import io
import math
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from dermray.images.thumbnails import as_jpeg
from dermray.model.views import View
from dermray.training.recipe import Recipe

_LUMA = np.array([0.299, 0.587, 0.114])
_DEGRADED_SHARE = 0.3  # of views get noise, and as many get blur
# The cross product with the grey axis, about which a change of hue turns colours.
_AROUND_GREY = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)
_SQUEEZED_SHARE = 0.2
_SQUEEZED_SCALES = 1.1, 1.8  # up to the whole of a 16:9 photo
_JPEG_QUALITIES = 20, 90
_WINDOW_RADII = 0.35, 0.7  # over the photo's short side
_WINDOW_SHARPNESS = 10, 200  # the window's radius over the width of its edge


class Distortion(NamedTuple):
    """One view's changes as arrays, or a batch's, stacked."""

    colour: np.ndarray  # (3, 4): a matrix, and then an offset
    blur: np.ndarray  # standard deviation, in pixels
    noise: np.ndarray  # standard deviation, in levels of 255
    window: np.ndarray  # (2, 3): from the view's unit square to where the window is the unit disc
    window_sharpness: np.ndarray


def random_view(recipe: Recipe, random: np.random.Generator, whole: bool = False) -> View:
    """With `whole`, some views take in more than a square, as an outline's view does."""
    angles = {"any": random.uniform(0, 360), "quarter": 90.0 * random.integers(4), "none": 0.0}
    squeezed = whole and random.random() < _SQUEEZED_SHARE
    return View(
        scale=random.uniform(*(_SQUEEZED_SCALES if squeezed else (recipe.min_scale, 1))),
        shift_x=random.uniform(-1, 1),
        shift_y=random.uniform(-1, 1),
        angle=float(angles[recipe.rotation]),
        flip=recipe.flips and random.random() < 0.5,
    )


def recompress(picture: Image.Image, recipe: Recipe, random: np.random.Generator) -> Image.Image:
    if not recipe.recompression or random.random() >= recipe.recompression:
        return picture
    return Image.open(io.BytesIO(as_jpeg(picture, int(random.integers(*_JPEG_QUALITIES)))))


def draw_distortion(
    picture: Image.Image,
    view: View,
    size: tuple[int, int],
    recipe: Recipe,
    random: np.random.Generator,
) -> Distortion:
    """For a picture that is this view of a photo of this size."""
    blur, noise = (
        random.uniform(0, limit) * (random.random() < _DEGRADED_SHARE)
        for limit in (recipe.blur, recipe.noise)
    )
    window = np.zeros((2, 3))  # which puts every pixel at its centre
    if random.random() < recipe.dark_border:
        centre = np.multiply(size, random.uniform(0.47, 0.53, 2))
        window = np.column_stack([np.eye(2), -centre]) @ view.matrix(size)
        window /= min(size) * random.uniform(*_WINDOW_RADII)
    sharpness = math.exp(random.uniform(*np.log(_WINDOW_SHARPNESS)))
    parts = _colour_matrix(picture, recipe, random), blur, noise, window, sharpness
    return Distortion(*(np.array(part, np.float32) for part in parts))


def _colour_matrix(picture: Image.Image, recipe: Recipe, random: np.random.Generator) -> np.ndarray:
    """Brightness, contrast, saturation, hue and the light's colour in one."""
    brightness, contrast, saturation, hue = (
        random.uniform(-limit, limit)
        for limit in (recipe.brightness, recipe.contrast, recipe.saturation, recipe.hue)
    )
    angle = 2 * math.pi * hue
    turn = np.eye(3) + math.sin(angle) * _AROUND_GREY
    turn += (1 - math.cos(angle)) * _AROUND_GREY @ _AROUND_GREY
    linear = (1 + contrast) * turn @ ((1 + saturation) * np.eye(3) - saturation * _LUMA)
    grey = np.asarray(picture.reduce(8)).mean(axis=(0, 1)) @ _LUMA
    gains = (1 + brightness) * (1 + recipe.color_cast * random.uniform(-1, 1, (3, 1)))
    return gains * np.column_stack([linear, np.full(3, -contrast * grey)])


def distort(
    views: Tensor, changes: tuple[Tensor, ...], recipe: Recipe, noise_seed: int
) -> tuple[Tensor, Tensor]:
    """Views (batch, side, side, 3) under a stacked `Distortion`, and where the photo shows."""
    colour, blur, noise, window, sharpness = changes
    pixels = views.permute(0, 3, 1, 2).float()
    if recipe.blur:
        pixels = _blurred(pixels.contiguous(), blur, reach=math.ceil(2.5 * recipe.blur))
    pixels = torch.baddbmm(colour[..., 3:], colour[..., :3], pixels.flatten(2)).view(pixels.shape)
    visible = _through_window(window, sharpness, views.shape[1]) if recipe.dark_border else None
    if visible is not None:
        pixels = pixels.clamp_(0, 255).mul_(visible)
    if recipe.noise:
        random = torch.Generator(views.device).manual_seed(noise_seed)
        grain = torch.randn(pixels.shape, generator=random, device=views.device)
        pixels = pixels.addcmul_(grain, noise.view(-1, 1, 1, 1))
    distorted = pixels.round_().clamp_(0, 255).to(torch.uint8).permute(0, 2, 3, 1).contiguous()
    return distorted, pixels.new_ones(len(views), 1, 1, 1) if visible is None else visible


def _blurred(pixels: Tensor, deviations: Tensor, reach: int) -> Tensor:
    reach = min(reach, pixels.shape[-1] - 1)
    places = torch.arange(-reach, reach + 1, device=pixels.device)
    kernels = (-0.5 * (places / deviations[:, None].clamp(min=1e-3)) ** 2).softmax(dim=1)
    kernels = kernels.repeat_interleave(3, dim=0)[:, None, None]
    planes = functional.pad(pixels.flatten(0, 1)[None], [reach] * 4, "reflect")
    for kernel in (kernels, kernels.transpose(2, 3)):
        planes = functional.conv2d(planes, kernel, groups=len(kernel))
    return planes.view(pixels.shape)


def _through_window(window: Tensor, sharpness: Tensor, side: int) -> Tensor:
    centres = (torch.arange(side, device=window.device) + 0.5) / side
    across, down, offset = window[..., None, None].unbind(dim=2)
    radii = (across * centres + down * centres[:, None] + offset).square().sum(1, True).sqrt()
    return ((1 - radii) * sharpness.view(-1, 1, 1, 1)).sigmoid()
