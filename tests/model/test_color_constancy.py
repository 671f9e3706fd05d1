import numpy as np
import pytest
from PIL import Image

from dermray.model.color_constancy import shades_of_gray


def test_a_tinted_grey_card_comes_out_grey():
    corrected, gains = shades_of_gray(Image.new("RGB", (8, 8), (200, 100, 100)))
    grey = np.sqrt((200**2 + 2 * 100**2) / 3)
    assert corrected.getpixel((0, 0)) == (141, 141, 141)
    assert gains == pytest.approx((grey / 200, grey / 100, grey / 100))


def test_the_light_is_the_sixth_power_mean():
    pixels = np.array([[[200, 100, 100], [0, 100, 100]]], np.uint8)
    _, (red, green, _) = shades_of_gray(Image.fromarray(pixels))
    assert green / red == pytest.approx(200 / 2 ** (1 / 6) / 100)


@pytest.mark.parametrize("colour", [(0, 0, 0), (255, 0, 0)])
def test_an_empty_channel_divides_nothing_by_zero(colour):
    corrected, gains = shades_of_gray(Image.new("RGB", (4, 4), colour))
    assert np.isfinite(gains).all()
    assert corrected.getpixel((0, 0))[1:] == (0, 0)
