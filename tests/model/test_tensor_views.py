import numpy as np
import pytest
import torch
from PIL import Image

from dermray.datasets.synthetic import draw_lesion
from dermray.model.runtimes.tensor_views import render_tensor, to_device
from dermray.model.views import View, render, standard_views

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [(600, 450), (97, 101), (48, 48), (30, 20), (1, 1), (201, 3)])
def test_a_view_has_exactly_pillows_pixels(size, device):
    # Black and white noise shows any shift, and makes the filter overshoot.
    pixels = 255 * np.random.default_rng(0).integers(2, size=(*size[::-1], 3), dtype=np.uint8)
    photo, picture = to_device(pixels, device), Image.fromarray(pixels)
    for view in [
        *standard_views()[:10],
        View(0.5, 1, -1, -90),
        View(1e5),
        View(0.3, -1, 1, 450, True),
    ]:
        assert np.array_equal(render_tensor(photo, view, 48).cpu(), render(picture, view, 48)), view


def test_a_view_of_a_tall_photo_is_within_a_grey_level_of_pillows():
    picture = draw_lesion("melanoma", 0, size=(90, 240))
    for view in standard_views()[:10]:
        made = render_tensor(to_device(np.asarray(picture), "cpu"), view, 64).numpy()
        assert np.abs(made.astype(int) - render(picture, view, 64)).max() <= 1
