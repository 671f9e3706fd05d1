import pytest

from dermray.images.sources import mask_files, open_sources
from tests.images.test_sources import fill, tarred, zipped


def files(*names):
    return {name: name.encode() for name in names}


def masks_of(*sources):
    """Each photo's path, with its mask's content, asked for a row at a time."""
    with open_sources(sources) as listing:
        masks = [mask_files(listing.take([row]))[0] for row in range(len(listing))]
        contents = [mask and mask.read().decode() for mask in masks]
        return dict(zip(listing["path"].to_pylist(), contents, strict=True))


@pytest.mark.parametrize(
    "pairs",
    [
        {"mel/ISIC_1.jpg": "mel/ISIC_1_Segmentation.png", "mel/ISIC_2.jpg": None},
        {"images/a.jpg": "masks/a_segmentation.png"},
        {"images/a.jpg": "masks/a.jpg", "images/b.jpg": None},
        {"train/img/1.png": "train/gt/1.png", "test/img/1.png": "test/gt/1.png"},
        {"images/mel/1.jpg": "labels/mel/1.png", "images/nv/1.jpg": "labels/nv/1.png"},
        {"segmentation/images/1.png": "segmentation/masks/1.png"},
        {"IMD002/IMD002_Dermoscopic_Image/IMD002.bmp": "IMD002/IMD002_lesion/IMD002_lesion.bmp"},
        {"A2a/A2a.png": "A2a/A2amask.png", "b.jpg": "mask_b.png", "c.jpg": "c.seg.png"},
        {"LMM2_orig.jpg": "LMM2_contour.png"},
        {"p1/image.jpg": "p1/mask.png", "p2/image.jpg": "p2/mask.png"},
    ],
)
def test_a_mask_is_kept_with_its_photo(tmp_path, pairs):
    assert masks_of(fill(tmp_path, files(*pairs, *filter(None, pairs.values())))) == pairs


def test_masks_may_be_in_another_source_or_an_archive(place):
    fill(place, {"a.zip": zipped(files("1.jpg", "2.jpg")), "masks.tar": tarred(files("2.png"))})
    assert masks_of(place / "a.zip", place / "masks.tar") == {"1.jpg": None, "2.jpg": "2.png"}
    assert masks_of(place) == {"a.zip/1.jpg": None, "a.zip/2.jpg": "2.png"}


def test_maps_are_counted_and_are_neither_photos_nor_masks(tmp_path, capsys):
    maps = files("a_superpixels.png", "a_attribute_streaks.png", "gone_segmentation.png")
    assert masks_of(fill(tmp_path, files("a.jpg") | maps)) == {"a.jpg": None}
    assert "Set aside 3 masks and maps" in capsys.readouterr().err


@pytest.mark.parametrize(
    "names",
    [
        ["face.jpg", "face_mask.jpg"],
        ["back.png", "back_lesion.png"],
        ["under_mask.png", "other.png"],
        ["ground_truth/1.jpg", "images/2.jpg"],
        ["labels/mel/1.jpg", "labels/nv/1.jpg"],
        ["north_labels/mel/1.jpg", "south/nv/1.jpg"],
    ],
)
def test_a_photo_is_not_taken_for_a_mask(tmp_path, names):
    assert masks_of(fill(tmp_path, files(*names))) == dict.fromkeys(names)


def test_a_mask_that_fits_two_photos_is_given_to_neither(tmp_path):
    fill(tmp_path, files("north/1.jpg", "south/1.jpg", "masks/1.png"))
    assert masks_of(tmp_path) == {"north/1.jpg": None, "south/1.jpg": None}


def test_a_file_that_the_user_names_is_a_photo(tmp_path):
    fill(tmp_path, files("a_segmentation.png") | {"list.txt": b"a_segmentation.png"})
    for source in ("a_segmentation.png", "list.txt"):
        assert masks_of(tmp_path / source) == {"a_segmentation.png": None}
