import numpy as np
import pytest
from PIL import Image, ImageEnhance

from dermray.datasets.synthetic import KINDS, draw_lesion
from dermray.images.copies import alignment, find_copies
from dermray.images.thumbnails import as_jpeg, shrink
from tests.images.textured import photo

EDITS = {
    "cropped at two edges": lambda image: image.crop((24, 18, 240, 180)),
    "cropped all round": lambda image: image.crop((20, 15, 220, 165)),
    "tilted": lambda image: image.rotate(12, Image.Resampling.BILINEAR),
    "darkened": lambda image: ImageEnhance.Brightness(image).enhance(0.7),
    "cropped, squashed and mirrored": lambda image: (
        image.crop((5, 12, 222, 176)).resize((150, 150)).transpose(Image.Transpose.TRANSPOSE)
    ),
}


def groups_of(photos):
    found = find_copies((as_jpeg(shrink(image)) for image in photos), len(photos))
    return sorted(np.flatnonzero(found.groups == group).tolist() for group in set(found.groups))


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_copy_joins_its_original_and_a_lookalike_does_not(edit):
    photos = [photo(seed, shape_seed=0) for seed in range(3)]
    assert groups_of([*photos, *map(EDITS[edit], photos)]) == [[0, 3], [1, 4], [2, 5]]


def test_lesions_of_like_outline_on_smooth_skin_stay_apart():
    photos = [draw_lesion(kind, lesion, size=(128, 96)) for kind in KINDS for lesion in range(15)]
    assert len(groups_of(photos)) == len(photos)


def test_bursts_join_each_other_without_comparing_every_pair(monkeypatch):
    compared, compare = [], alignment.similarities
    monkeypatch.setattr(
        alignment, "similarities", lambda *sides: compared.extend(sides[0]) or compare(*sides)
    )
    burst = [photo(0), photo(0).crop((20, 10, 240, 170)), photo(1)] * 40
    assert sorted(map(len, groups_of(burst))) == [40, 80]
    assert len(compared) < 3 * len(burst)


@pytest.mark.parametrize("colours", [[], ["red"], ["black", "black", "white", "grey", "grey"]])
def test_blank_frames_are_copies_of_nothing(colours):
    photos = [Image.new("RGB", (1 + 30 * n, 20), colour) for n, colour in enumerate(colours)]
    assert groups_of(photos) == [[n] for n in range(len(photos))]
