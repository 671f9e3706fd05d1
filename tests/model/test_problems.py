import numpy as np
import pytest
from PIL import Image, ImageFilter

from dermray.datasets.synthetic import KINDS, draw_lesion
from dermray.images.decoding import from_image
from dermray.model.problems import find_problems


def problems(picture):
    return find_problems(from_image(picture, None))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (lambda photo: photo, []),
        (lambda photo: photo.point(lambda level: level * 0.55), []),  # as dark skin is
        (lambda photo: photo.filter(ImageFilter.GaussianBlur(4)), ["blurred"]),
        (lambda photo: photo.resize((85, 64)), ["too small"]),
        (lambda photo: photo.resize((85, 64)).resize(photo.size), ["blurred"]),
        (lambda photo: photo.point(lambda level: level * 0.25), ["too dark"]),
        (lambda photo: photo.point(lambda level: level * 2), ["too bright"]),
    ],
)
def test_each_way_to_spoil_a_photo_has_its_name(kind, spoil, expected):
    assert problems(spoil(draw_lesion(kind, 1, size=(600, 450)))) == expected


@pytest.mark.parametrize("size", [(1, 1), (3, 900), (4000, 128)])
def test_any_shape_can_be_judged(size):
    pixels = np.random.default_rng(0).integers(100, 200, (*size[::-1], 3), np.uint8)
    assert problems(Image.fromarray(pixels)) == (["too small"] if min(size) < 128 else [])
