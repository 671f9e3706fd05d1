import numpy as np
import pytest
from PIL import Image, ImageDraw

from dermray.model.outline import may_go_on, trace
from dermray.model.views import View, render, standard_views

SIZE = 800, 400


def logits_of(box, view):
    mask = Image.new("L", SIZE)
    ImageDraw.Draw(mask).ellipse(box, fill=255)
    return np.asarray(render(mask, view, 76)) - 127.5


@pytest.mark.parametrize("view", [View(), standard_views(whole=True)[1], View(0.9, 0, 0, 90, True)])
def test_an_outline_is_in_shares_of_the_photo_whatever_the_view(view):
    outline = trace(logits_of((320, 40, 560, 240), view), view, SIZE)
    corners = np.array(outline.corners)
    assert [*corners.min(0), *corners.max(0)] == pytest.approx([0.4, 0.1, 0.7, 0.6], abs=0.005)
    assert outline.area == pytest.approx(np.pi * 0.15 * 0.25, rel=0.02)


def test_a_lesion_that_fills_the_view_is_outlined_along_its_edge():
    assert trace(np.ones((76, 76)), View(), SIZE).area == pytest.approx(0.5, abs=0.005)


def test_no_lesion_has_no_corners():
    assert trace(-np.ones((76, 76)), View(), SIZE) == ([], 0)


@pytest.mark.parametrize(
    ("box", "expected"),
    [
        ((300, -50, 500, 450), False),  # leaves only the photo itself
        ((450, 100, 750, 300), True),
        ((10, 100, 150, 300), True),  # wholly beside the centre view
    ],
)
def test_a_lesion_that_reaches_past_the_centre_view_needs_the_whole_photo(box, expected):
    assert may_go_on(logits_of(box, View()), SIZE) == expected
