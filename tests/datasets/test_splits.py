import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dermray.datasets.groups import group_ids
from dermray.datasets.splits import drop_copies, drop_rare, fold_splits, link_copies, split_cases
from dermray.errors import UserError
from dermray.images.thumbnails import as_jpeg, shrink
from tests.images.textured import photo


def frame(**columns):
    """Columns as strings with a letter for each row, and `.` for missing."""
    cells = {
        name: pd.Series([None if c == "." else c for c in text], dtype="str")
        if isinstance(text, str)
        else text
        for name, text in columns.items()
    }
    cases = pd.DataFrame(cells)
    return cases.set_axis(cases.index * 10)


def test_groups_follow_chains_of_patients_lesions_and_files():
    cases = frame(patient_id="PP.....", lesion_id="1233.4.", sha256="abbcdef")
    assert group_ids(cases).tolist() == [0, 0, 0, 0, 1, 2, 3]


def test_a_hold_out_says_that_it_frees_the_users_test_split(capsys):
    cases = frame(label="xxx", atlas="AAB", split=["train", "test", "test"])
    assert split_cases(cases, validation=0, hold_out=("atlas", "B")).tolist()[1] == "train"
    assert "so 1 image of it may train" in capsys.readouterr().err


def test_the_case_of_an_id_does_not_part_a_patient_or_a_lesion():
    assert group_ids(frame(patient_id="Pp...", lesion_id="12Aab")).tolist() == [0, 0, 1, 1, 2]


def test_a_lesion_id_is_scoped_by_its_patient_where_that_is_known():
    assert group_ids(frame(patient_id="PQ", lesion_id="11")).tolist() == [0, 1]
    assert group_ids(frame(patient_id="P.", lesion_id="11")).tolist() == [0, 0]


def test_an_isic_photo_is_one_group_at_any_size():
    cases = frame(image_id=["ISIC_0000017", "ISIC_0000017_downsampled"], source="ab", sha256="xy")
    assert group_ids(cases).tolist() == [0, 0]


def test_a_copy_counts_once_and_hands_on_its_links_and_labels():
    cases = frame(sha256="abac", lesion_id="1123", label=".xyz", tags=[None, [], ["red"], None])
    cases.loc[30, "lesion_id"] = "2"
    kept = drop_copies(cases)
    assert kept.index.tolist() == [0, 10, 30]
    assert kept["label"].tolist() == ["y", "x", "z"]
    assert kept["tags"].tolist() == [["red"], [], None]
    assert group_ids(kept).tolist() == [0, 0, 0]


def test_two_files_of_one_isic_photo_count_once_and_both_hashes_are_kept():
    ids = ["ISIC_0000017", "1", "ISIC_0000017_downsampled", "1"]
    kept = drop_copies(frame(image_id=ids, sha256="abcd", label=["akiec", "nv", "SCC", "nv"]))
    assert kept.index.tolist() == [0, 10, 30]
    assert kept["label"].tolist() == ["SCC", "nv", "nv"]
    assert kept["copies"].tolist() == [("c",), (), ()]


def test_a_copy_marked_test_keeps_the_image_out_of_training():
    assert drop_copies(frame(sha256="aa", split=["train", "test"]))["split"].tolist() == ["test"]


def test_an_image_in_both_sources_is_not_both_trained_on_and_held_out():
    cases = frame(sha256="abac", source="NNSS", label="xyxy")
    split = split_cases(drop_copies(cases), hold_out=("source", "S"))
    assert split.tolist() == ["train", "train", "test"]


def test_identical_files_with_different_diagnoses_are_an_error():
    with pytest.raises(UserError, match=r"a \(mel\) and b \(nv\)"):
        drop_copies(frame(sha256="xx", path="ab", label=["mel", "nv"]))


def test_rare_classes_and_tags_are_dropped_and_named(capsys):
    cases = frame(label="xxyz", tags=[["red", "flat"], None, ["red"], None])
    kept = drop_rare(cases, 2, 2)
    assert kept["label"].fillna(".").tolist() == ["x", "x", "."]
    assert kept["tags"].tolist() == [["red"], None, ["red"]]
    said = capsys.readouterr().err
    assert "2 classes with under 2 images: y (1), z (1)" in said
    assert "flat (1)" in said


def test_each_class_is_split_in_the_shares_asked():
    cases = frame(label="x" * 900 + "y" * 100, lesion_id=np.arange(1000) // 2)
    counts = pd.crosstab(cases["label"], split_cases(cases, validation=0.1, test=0.2))
    assert counts[["train", "validation", "test"]].to_numpy().tolist() == [
        [630, 90, 180],
        [70, 10, 20],
    ]


def test_a_rare_tag_reaches_every_part():
    cases = frame(label="." * 200, tags=[["red", "ulcer"]] * 10 + [["red"]] * 190)
    for seed in range(5):
        counts = split_cases(cases, seed=seed).head(10).value_counts().to_dict()
        assert counts == {"train": 8, "validation": 1, "test": 1}


def test_the_seed_decides_the_split():
    cases = frame(label="xy" * 50)
    assert split_cases(cases, seed=1).equals(split_cases(cases, seed=1))
    assert not split_cases(cases, seed=1).equals(split_cases(cases, seed=2))


def test_twelve_images_give_each_class_every_part():
    cases = frame(label="xyz" * 4)
    assert (pd.crosstab(cases["label"], split_cases(cases)) > 0).to_numpy().sum() == 9
    assert set(split_cases(cases, test=0)) == {"train", "validation"}


def test_a_patient_with_most_of_the_photos_is_trained_on():
    cases = frame(label="x" * 60, patient_id=[0] * 50 + list(range(1, 11)))
    assert {split_cases(cases, seed=seed).iloc[0] for seed in range(20)} == {"train"}


def test_the_users_split_is_honoured_and_validation_comes_from_its_train():
    cases = frame(label="x" * 25, split=["train"] * 20 + ["test"] * 5)
    split = split_cases(cases)
    assert split.tail(5).tolist() == ["test"] * 5
    assert split.head(20).value_counts().to_dict() == {"train": 18, "validation": 2}


def test_a_lesion_that_the_users_split_parts_goes_whole_to_test(capsys):
    cases = frame(label="xxx", lesion_id="112", split=["train", "test", "train"])
    assert split_cases(cases).tolist() == ["test", "test", "train"]
    assert "Moved 1 image" in capsys.readouterr().err


def test_a_held_out_value_is_the_test_set():
    cases = frame(label="xy" * 10, atlas="A" * 14 + "B" * 6)
    assert (split_cases(cases, hold_out=("atlas", "b")) == "test").equals(cases["atlas"] == "B")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hold_out": ("atlas", "C")}, "No image has atlas=C"),
        ({"hold_out": ("atlass", "A")}, "Did you mean 'atlas'"),
        ({"hold_out": ("atlas", "A")}, "no image to train on"),
        ({"validation": 0.5, "test": 0.5}, "leave some to train on"),
    ],
)
def test_an_impossible_split_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        split_cases(frame(label="xy", atlas="AA"), **options)


def test_folds_share_each_class_evenly():
    cases = frame(label="x" * 40 + "y" * 10)
    for split in fold_splits(cases, 5, validation=0.1, seed=0):
        assert cases["label"][split == "test"].value_counts().to_dict() == {"x": 8, "y": 2}
    with pytest.raises(UserError, match="folds=51 must be from 2 to 50"):
        fold_splits(cases, 51, validation=0.1, seed=0)


def test_folds_leave_out_the_users_test_split_with_its_lesions():
    cases = frame(label="xxyyxy", lesion_id="abcdde", split=["train"] * 4 + ["test", None])
    assert [list(split.index) for split in fold_splits(cases, 2)] == [[0, 10, 20, 50]] * 2


def maybe(most):
    return st.none() | st.integers(0, most).map(str)


@pytest.mark.slow
@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.tuples(maybe(3), maybe(30), maybe(30), maybe(99)), min_size=1), st.integers(0))
def test_no_split_parts_a_patient_a_lesion_or_a_file(rows, seed):
    cases = pd.DataFrame(rows, columns=["label", "patient_id", "lesion_id", "sha256"], dtype="str")
    split = split_cases(cases, seed=seed, validation=0.2, test=0.3)
    assert set(cases["label"][split == "train"].dropna()) == set(cases["label"].dropna())
    folds = fold_splits(cases, 2, validation=0.2, seed=seed) if group_ids(cases).max() else []
    if folds:
        assert sum(fold == "test" for fold in folds).eq(1).all()
    lesions = cases["patient_id"].fillna("") + "/" + cases["lesion_id"]
    for parts in (split, *folds):
        for key in (cases["patient_id"], lesions, cases["sha256"]):
            assert parts.groupby(key).nunique().le(1).all()


@pytest.mark.parametrize("asked", [["test", "train"], ["train", "test"], ["test", None]])
def test_a_patient_with_a_held_out_photo_is_never_trained_on_whatever_the_order(asked):
    cases = pd.DataFrame({"patient_id": list("aab"), "split": [*asked, "train"], "label": "nv"})
    assert split_cases(cases, validation=0).tolist() == ["test", "test", "train"]


def test_copies_stay_together_and_a_given_split_stands_where_nothing_links_its_sides():
    photos = [photo(0), photo(0).crop((12, 9, 240, 180)), *map(photo, range(1, 5))]
    names = ["a", "b", f"c_jpg.rf.{'1' * 32}", f"c_jpg.rf.{'2' * 32}", "d", "e"]
    given = ["train", "test", "train", "validation", "train", "test"]
    cases = pd.DataFrame({"image_id": names, "label": "nv", "split": given})
    split = split_cases(link_copies(cases, [as_jpeg(shrink(image)) for image in photos]))
    assert split.tolist() == ["test", "test", "validation", "validation", "train", "test"]


def test_what_a_parent_trained_on_leaves_the_users_validation_split():
    cases = pd.DataFrame(
        {
            "label": ["a"] * 4,
            "split": ["train", "validation", "validation", "test"],
            "parent_split": ["unseen", "train", "unseen", "unseen"],
        }
    )
    assert split_cases(cases).tolist() == ["train", "train", "validation", "test"]
