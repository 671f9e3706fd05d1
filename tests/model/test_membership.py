from hashlib import sha256

import numpy as np
import pytest
from PIL import Image

from dermray.datasets import SPLITS
from dermray.images.thumbnails import as_jpeg, shrink
from dermray.model.membership import Membership, SplitImage
from tests.images.textured import photo


@pytest.mark.parametrize(
    ("ids", "split"),
    [
        (("a", None, None), "train"),
        (("new", "L", None), "validation"),
        (("new", None, "P"), "test"),
        (("new", "1", None), "test"),
        (("new", "1", "another patient"), "unseen"),
        (("a", None, "P"), "train"),
        (("new", "l", None), "validation"),
        (("new", None, "p"), "test"),
        ((None, None, None), "unseen"),
    ],
)
def test_an_image_is_known_by_its_file_lesion_or_patient(ids, split):
    rows = [("train", "a", None, None), ("validation", "b", "L", None), ("test", "c", "1", "P")]
    seen = Membership.of(SplitImage(*row) for row in rows)
    assert Membership.unpack(seen.pack()).split_of(*ids) == split


def test_an_isic_photo_is_known_in_another_file_but_other_names_prove_nothing():
    seen = Membership.of(
        [SplitImage("train", "a", image_id="ISIC_0000017"), SplitImage("train", "b", image_id="1")]
    )
    assert seen.split_of("c", None, None, "isic_0000017_downsampled") == "train"
    assert seen.split_of("c", None, None, "1") == "unseen"


@pytest.mark.parametrize("spell", [str, str.lower, str.upper, str.swapcase])
def test_ids_of_mixed_case_are_known_in_any_case(spell):
    seen = Membership.of(
        [SplitImage("train", "a", "LesB", "PatA1"), SplitImage("test", "b", "LesC")]
    )
    assert seen.split_of(None, None, spell("PatA1")) == "train"
    assert seen.split_of(None, spell("LesB"), None) == "train"
    assert seen.split_of(None, spell("LesC"), None) == "test"


def stored_hashes(*keys):
    return sorted(int.from_bytes(sha256(key).digest()[:8], "little") for key in keys)


def test_a_split_file_without_lower_cased_ids_still_knows_its_patients():
    hashes = np.array(stored_hashes(b"patient:PatA1", b"patient:P2"), np.uint64)
    seen = Membership(dict.fromkeys(SPLITS, hashes))
    assert [seen.split_of(None, None, name) for name in ("PatA1", "p2")] == ["train", "train"]


def test_the_stored_hashes_are_those_of_format_1():
    stored = Membership.of([SplitImage("test", "a", "L1", "P1", "isic_0000017")]).hashes["test"]
    keys = [b"image:a", b"patients_lesion:L1", b"patient:P1", b"isic:ISIC_0000017"]
    assert stored.tolist() == stored_hashes(*keys, b"patients_lesion:l1", b"patient:p1")


def test_an_id_is_known_with_or_without_its_zeros_in_an_older_split_file():
    seen = Membership(dict.fromkeys(SPLITS, np.array(stored_hashes(b"patient:00482"), np.uint64)))
    assert [seen.split_of(None, None, id_) for id_ in ("482", "4820")] == ["train", "unseen"]


def test_a_resized_or_turned_copy_is_known_by_its_picture():
    def split_of(image):
        return seen.split_of("new", None, None, thumbnail=as_jpeg(shrink(image), 50))

    old = Membership(dict.fromkeys(SPLITS, np.empty(0, np.uint64)))
    new = Membership.of(
        SplitImage(split, split, thumbnail=as_jpeg(shrink(photo(n))))
        for n, split in enumerate(SPLITS)
    )
    seen = Membership.unpack(Membership.union([old, new]).pack())
    assert {split_of(photo(0).transpose(way)) for way in Image.Transpose} == {"train"}
    assert split_of(photo(1).resize((100, 100))) == "validation"
    assert split_of(photo(7)) == "unseen"
    seen = Membership.unpack(old.pack())
    assert split_of(photo(0)) == "unseen"
