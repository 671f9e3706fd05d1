import numpy as np
import pytest
from matplotlib.path import Path as Polygon
from PIL import Image

import dermray
from dermray import UserError
from dermray.pipelines.masks_export import filled
from tests.pipelines.answers import write_answers

BOX = [[0.25, 0.2], [0.75, 0.2], [0.75, 1.0], [0.25, 1.0]]


@pytest.fixture
def export(tmp_path):
    def run(ids, outlines, out="masks", **columns):
        sizes = {"width": [40] * len(ids), "height": [10] * len(ids)}
        columns |= {"image_id": ids, "outline": outlines, **sizes}
        results = write_answers(tmp_path / "results", ["mel"], [[1.0]] * len(ids), **columns)
        return dermray.export(results, tmp_path / out, format="masks").path

    return run


def test_masks_are_isics_and_rows_without_one_are_named(export, capsys):
    folder = export(["a", "bare", "broken"], [BOX, [], None], error=[None, None, "it is empty"])
    expected = np.zeros((10, 40))
    expected[2:, 10:30] = 255
    with Image.open(folder / "a_segmentation.png") as mask:
        assert (mask.format, mask.mode) == ("PNG", "L")
        assert np.array_equal(mask, expected)
    with Image.open(folder / "bare_segmentation.png") as mask:
        assert np.array_equal(mask, 0 * expected)
    assert (folder / "without_masks.txt").read_text() == "broken.jpg: it is empty\n"
    assert len(list(folder.iterdir())) == 3
    said = capsys.readouterr().err
    assert "no mask for 1 image without an outline: broken.jpg" in said
    assert "whose masks are black: bare.jpg" in said


@pytest.mark.parametrize("seed", range(5))
def test_a_pixel_is_on_when_its_centre_is_inside(seed):
    random = np.random.default_rng(seed)
    angles, radii = np.sort(random.uniform(0, 2 * np.pi, 30)), random.uniform(0.1, 0.6, 30)
    corners = (0.5 + radii * [np.cos(angles), np.sin(angles)]).T.clip(0, 1)
    centres = (np.mgrid[:53, :31].T.reshape(-1, 2) + 0.5) / (53, 31)
    inside = Polygon(corners).contains_points(centres).reshape(31, 53)
    assert np.array_equal(filled(corners, 53, 31), 255 * inside)


@pytest.mark.parametrize(
    ("ids", "outlines", "out", "message"),
    [
        (["a", "../b"], [BOX, BOX], "masks", "'../b', which cannot name a mask"),
        (["a", "é" * 101], [BOX, BOX], "masks", "cannot name a mask"),
        (["a", "A"], [BOX, BOX], "masks", "have one name"),
        (["a"], [None], "masks", "trained with masks"),
        (["a"], [BOX], "results/masks", "is inside"),
    ],
)
def test_a_refusal_writes_nothing(export, tmp_path, ids, outlines, out, message):
    with pytest.raises(UserError, match=message):
        export(ids, outlines, out)
    assert not list(tmp_path.rglob("*.png"))


def test_only_its_own_masks_are_overwritten(export, tmp_path):
    folder = export(["a", "b"], [BOX, BOX])
    dermray.export(tmp_path / "results", folder, format="masks")
    (folder / "a_segmentation.png").unlink()
    (folder / "b_segmentation.png").write_bytes(b"drawn by hand")
    with pytest.raises(UserError, match="dermray did not write it"):
        dermray.export(tmp_path / "results", folder, format="masks")
    assert [file.read_bytes() for file in folder.iterdir()] == [b"drawn by hand"]
