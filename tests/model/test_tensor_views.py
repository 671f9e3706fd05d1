import numpy as np
import pytest
import torch
from PIL import Image

from dermray.datasets.synthetic import draw_lesion
from dermray.model.runtimes.requests import placement
from dermray.model.runtimes.tensor_views import render_batch, to_device
from dermray.model.views import View, render, standard_views

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
VIEWS = [*standard_views()[:10], View(0.5, 1, -1, -90), View(1e5), View(0.3, -1, 1, 450, True)]


def errors(pictures, side, device="cpu", dtype=torch.float32):
    """Grey levels from Pillow's, for each view of each picture, all made in one padded batch."""
    width, height = np.max([picture.size for picture in pictures], axis=0) + 3
    pairs = [(picture, view) for picture in pictures for view in VIEWS]
    padded = np.random.default_rng(1).integers(
        256, size=(len(pictures), height, width, 3), dtype="u1"
    )
    for place, picture in zip(padded, pictures, strict=True):
        place[: picture.height, : picture.width] = picture
    placements = np.array([placement(view, picture.size) for picture, view in pairs])
    owners = np.repeat(range(len(pictures)), len(VIEWS))
    made = render_batch(to_device(padded, device), owners, placements, side, dtype).cpu().numpy()
    return np.abs(made.astype(int) - [np.asarray(render(*pair, side)) for pair in pairs])


def noise(width, height):
    """Black and white noise shows any shift, and makes the filter overshoot."""
    levels = np.random.default_rng(0).integers(2, size=(height, width, 3), dtype=np.uint8)
    return Image.fromarray(255 * levels)


@pytest.mark.parametrize("device", DEVICES)
def test_photos_of_many_sizes_in_one_batch_get_pillows_pixels_but_for_rounding(device):
    sizes = [(300, 225), (97, 101), (48, 48), (30, 20), (1, 1), (201, 3)]
    wrong = errors([noise(*size) for size in sizes], 48, device)
    assert wrong.max() <= 2
    assert wrong.mean(axis=(1, 2, 3)).max() < 0.02


@pytest.mark.parametrize("device", DEVICES)
def test_a_tall_photo_is_within_a_grey_level_though_pillow_resamples_it_down_first(device):
    assert errors([draw_lesion("melanoma", 0, size=(90, 240))], 64, device).max() <= 1


@pytest.mark.parametrize("device", DEVICES)
def test_half_precision_moves_few_pixels_and_by_a_grey_level_for_each_pass(device):
    wrong = errors([draw_lesion("melanoma", 0, size=(150, 112))], 64, device, torch.float16)
    assert wrong.max() <= 2
    assert wrong.mean() < 0.15
