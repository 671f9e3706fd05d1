from hashlib import sha256

import pytest

from dermray.model.membership import Membership, SplitImage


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


def test_the_stored_hashes_are_those_of_format_1():
    stored = Membership.of([SplitImage("test", "a", "L1", "P1", "isic_0000017")]).hashes["test"]
    keys = [b"image:a", b"patients_lesion:L1", b"patient:P1", b"isic:ISIC_0000017"]
    assert stored.tolist() == sorted(int.from_bytes(sha256(k).digest()[:8], "little") for k in keys)
