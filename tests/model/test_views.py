import numpy as np
import pytest
from PIL import Image

from dermray.model.views import MAX_VIEWS, View, render, standard_views

SQUEEZED = standard_views(whole=True)[1], View(1.2, 0.5, 0.5, 90.0, True), View(1.2, angle=20.0)


def test_the_first_view_is_the_central_square():
    pixels = np.random.default_rng(0).integers(256, size=(30, 50, 3), dtype=np.uint8)
    seen = render(Image.fromarray(pixels), standard_views()[0], 30)
    assert np.array_equal(seen, pixels[:, 10:40])


def test_the_sequence_is_fixed_and_starts_with_all_eight_orientations():
    views = standard_views()
    assert len(set(views)) == MAX_VIEWS
    assert len({(view.angle, view.flip) for view in views[:8]}) == 8
    assert views[1] == View(0.917, 0.707, 0.309, 180.0, False)


@pytest.mark.parametrize("size", [(400, 300), (300, 420)])
@pytest.mark.parametrize(
    "view", [*standard_views()[:10], View(0.8, 0.3, -0.5, 33.0, True), *SQUEEZED]
)
def test_the_matrix_maps_a_rendered_spot_back_to_where_it_was(view, size):
    x, y = size[0] // 2 + 40, size[1] // 2 - 25
    photo = Image.new("RGB", size)
    photo.paste((255, 255, 255), (x - 6, y - 6, x + 6, y + 6))
    brightness = np.asarray(render(photo, view, 100))[..., 0].astype(float)
    rows, columns = (np.average(axis, weights=brightness) for axis in np.mgrid[:100, :100] + 0.5)
    assert view.matrix(size) @ [columns / 100, rows / 100, 1] == pytest.approx([x, y, 1], abs=0.6)


@pytest.mark.parametrize("size", [(1, 1), (3, 900), (901, 7)])
def test_every_view_fits_an_awkward_photo(size):
    photo = Image.new("RGB", size, (9, 80, 200))
    for view in standard_views():
        assert render(photo, view, 16).getcolors() == [(256, (9, 80, 200))]
