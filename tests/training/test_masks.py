import io
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from dermray import UserError
from dermray.training.data.masks import read_mask

LESION = np.pad(np.ones((2, 3), bool), [(1, 3), (2, 3)])


def saved(array):
    Image.fromarray(array).save(buffer := io.BytesIO(), "PNG")
    return SimpleNamespace(path="a_mask.png", read=buffer.getvalue)


@pytest.mark.parametrize(
    "array",
    [
        LESION,
        LESION * np.uint8(255),
        LESION * np.uint8(1),
        LESION * np.uint16(1),
        LESION[..., None] * np.uint8([128, 0, 0]),
        LESION[..., None] * np.uint8([255, 0, 0, 120]),
        np.where(LESION[..., None], np.uint8([0, 0, 0, 255]), np.uint8([255, 255, 255, 0])),
    ],
)
def test_each_way_to_mark_a_lesion_gives_one_mask(array):
    assert np.array_equal(read_mask(saved(array), (80, 60)), 255 * LESION)


def test_a_mask_that_cannot_be_used_is_named():
    with pytest.raises(UserError, match=r"a_mask\.png is 8 x 6 pixels, but its photo is 60 x 80"):
        read_mask(saved(LESION), (60, 80))
    with pytest.raises(UserError, match=r"a_mask\.png cannot be read"):
        read_mask(SimpleNamespace(path="a_mask.png", read=lambda: b"text"), (80, 60))
