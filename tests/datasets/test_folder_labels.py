import pytest

from dermray.datasets.cases import Tables, read_cases
from tests.joining import listing, values


@pytest.mark.parametrize(
    ("paths", "labels", "splits"),
    [
        ("mel/1.jpg nv/1.jpg 1.jpg", ["mel", "nv", None], [None] * 3),
        ("train_sep/pinta/1.jpg test2017/yaws/2.jpg", ["pinta", "yaws"], ["train", "test"]),
        ("set/mel/p1/1.jpg set/nv/p2/1.jpg", ["mel", "nv"], [None] * 2),
        ("set/train/mel/1.jpg set/val/nv/1.jpg", ["mel", "nv"], ["train", "validation"]),
        ("mel/train/1.jpg nv/test/1.jpg", ["mel", "nv"], ["train", "test"]),
        ("train/mel/1.jpg train/nv/1.jpg train/unknown/1.jpg", ["mel", "nv", None], [None] * 3),
        ("mel.zip/1.jpg nv.tar.gz/1.jpg", ["mel", "nv"], [None] * 2),
        ("batch1.zip/mel/1.jpg batch2.zip/nv/1.jpg", ["mel", "nv"], [None] * 2),
        ("train.zip/mel/1.jpg test.zip/nv/1.jpg", ["mel", "nv"], ["train", "test"]),
        ("train_images/mel/1.jpg Test_set/nv/1.jpg", ["mel", "nv"], ["train", "test"]),
        ("mel/1.jpg nv/1.jpg test/nv/2.jpg", ["mel", "nv", "nv"], [None, None, "test"]),
        ("test/mel/1.jpg test/nv/1.jpg", ["mel", "nv"], [None] * 2),
        ("north/mel/1.jpg south/nv/1.jpg", ["mel", "nv"], [None] * 2),
        ("north/mel/1.jpg south/nv/1.jpg south/1.jpg 1.jpg", ["mel", "nv", None, None], [None] * 4),
        (
            "lesion/mel/1.jpg lesion/nv/1.jpg healthy/1.jpg",
            ["lesion"] * 2 + ["healthy"],
            [None] * 3,
        ),
        ("mel/bcc/1.jpg nv/df/1.jpg", ["mel", "nv"], [None] * 2),
        ("acne/scar/1.jpg eczema/arm/1.jpg", ["acne", "eczema"], [None] * 2),
        ("skin_train/a/1.jpg skin_test/b/1.jpg", ["a", "b"], ["train", "test"]),
        ("x/y/Train-Skin/a/1.jpg x/y/Val-Skin/b/1.jpg", ["a", "b"], ["train", "validation"]),
        ("skin_train_part_1.zip/a/1.jpg skinTest.zip/b/1.jpg", ["a", "b"], ["train", "test"]),
        ("I-17_Training_Data/a/1 I-17_Test_v2_Data/b/1", ["a", "b"], ["train", "test"]),
        ("mel_train/1.jpg nv_test/1.jpg", ["mel", "nv"], ["train", "test"]),
        ("train/patch_test/1.jpg train/acne/1.jpg", ["patch_test", "acne"], [None] * 2),
        ("train-000000.tar/a/1 test-000000.tar/b/1", ["a", "b"], ["train", "test"]),
        ("skin-000000.tar/1.jpg skin-000001.tar/1.jpg", [None] * 2, [None] * 2),
        ("a-00000-of-00002.parquet/1 a-00001-of-00002.parquet/1", [None] * 2, [None] * 2),
        ("photos/1.jpg photos/2.jpg", [None] * 2, [None] * 2),
        ("images_part_1/1.jpg images_part_2/2.jpg", [None] * 2, [None] * 2),
    ],
)
def test_folders_give_classes_and_splits(paths, labels, splits):
    cases = read_cases(listing(paths), Tables(), folder_labels=True)
    assert (values(cases["label"]), values(cases["split"])) == (labels, splits)


def test_a_source_named_test_or_train_is_split_so():
    images = listing("mel/1.jpg nv/2.jpg mel/3.jpg", source=["train", "train", "test"])
    cases = read_cases(images, Tables(), folder_labels=True)
    assert values(cases["label"]) == ["mel", "nv", "mel"]
    assert values(cases["split"]) == ["train", "train", "test"]
