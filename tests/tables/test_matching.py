import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dermray.datasets.cases import Tables, read_cases
from dermray.errors import UserError
from dermray.images.sources import open_sources
from tests.joining import listing, values


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        ("x/a.jpg y/b.PNG", "a b"),
        ("x/a.jpg y/b.PNG", "A.JPG b.jpg"),
        ("a_downsampled.jpg b.jpg", "a b_downsampled"),
        ("a.jpg a_downsampled.jpg", "a a_downsampled"),
        ("a.jpg A.jpg", "a A"),
        ("a.jpg a.png", "a.jpg a.png"),
        ("1.2.jpg 1.3.jpg", "1.2 1.3"),
        ("x/1.jpg y/1.jpg", "x/1.jpg .\\y\\1"),
        ("all/x/1.jpg all/y/1.jpg", "x/1.jpg y/1.jpg"),
        ("1.jpg y/1.jpg", "/old/1.jpg /old/y/1.jpg"),
        ("new/a.jpg new/b.jpg", "C:\\old\\a.jpg C:\\old\\b.jpg"),
        ("007.jpg 7.jpg", "007 7"),
        ("007.jpg 100.jpg", "7 100"),
        ("7.jpg 8.jpg", "7.0 8.0"),
        ("e\u0301.jpg 黑.jpg", "é 黑"),
    ],
)
def test_a_row_finds_its_image(join, paths, names):
    first, second = names.split()
    assert join(paths, labels=f"image,dx / {second},mel / {first},nv")["label"] == ["nv", "mel"]


@pytest.mark.parametrize(
    ("paths", "names"),
    [("x/1.jpg x/2.jpg", "x/1.jpg y/2.jpg"), ("01.jpg 02.jpg", "01 2"), ("a.jpg b.jpg", "a a.png")],
)
def test_a_row_does_not_take_another_image(join, paths, names):
    first, second = names.split()
    assert join(paths, labels=f"image,dx / {first},nv / {second},mel")["label"] == ["nv", None]


def test_truth_keyed_by_lesion_reaches_each_of_its_images(join):
    cases = join(
        "a.jpg b.jpg c.jpg",
        labels="lesion_id,dx / L2,mel / L1,nv",
        metadata=["patient_id,age / P,50", "image,lesion_id,patient_id / a,L1,P / b,L2, / c,L1,P"],
    )
    assert (cases["label"], cases["age"]) == (["nv", "mel", "nv"], [50, None, 50])


def test_two_patients_lesion_1_are_two_lesions(join):
    images = listing("a.jpg b.jpg", lesion_id=["1", "1"], patient_id=["P", "Q"])
    table = "patient_id,lesion_id,dx / Q,1,mel / P,1,nv"
    assert join(images, labels=table)["label"] == ["nv", "mel"]
    with pytest.raises(UserError, match="several patients have a lesion '1'"):
        join(images, labels="lesion_id,dx / 1,mel")


def test_one_photo_in_two_places_takes_one_row(join):
    isic = listing("ISIC_0000001.jpg ISIC_0000001.jpg", source=["2018", "2019"])
    assert join(isic, labels="image,dx / ISIC_0000001,nv")["label"] == ["nv", "nv"]
    copies = listing("x/1.jpg y/1.jpg", sha256=["f", "f"])
    assert join(copies, labels="image,dx / 1,nv")["label"] == ["nv", "nv"]


def test_namesakes_in_a_listing_share_a_row_only_if_their_bytes_are_equal(join, tmp_path):
    for source in ("north", "south"):
        (tmp_path / source).mkdir()
        (tmp_path / source / "copy.jpg").write_text("same")
        (tmp_path / source / "other.jpg").write_text(source)
    with open_sources([tmp_path / "north", tmp_path / "south"]) as images:
        assert join(images, labels="image,dx / copy,nv")["label"] == ["nv", None] * 2
        with pytest.raises(UserError, match="'other' fits 2 files"):
            join(images, labels="image,dx / other,nv")


def test_equal_names_in_two_sources_go_by_the_rows_source(join):
    images = listing("1.jpg 1.jpg", source=["labels1", "labels0"])
    tables = ["image,dx / 1,nv", "image,dx / 1,mel"]
    assert join(images, labels=tables)["label"] == ["mel", "nv"]
    images = listing("1.jpg 1.jpg 2.jpg", source=["labels0", "other", "other"])
    assert join(images, labels="image,dx / 1,nv / 2,mel")["label"] == ["nv", None, None]
    images = listing("1.jpg 1.jpg", source=["north", "south"])
    assert join(images, labels="image,dx,source / 1,nv,south")["label"] == [None, "nv"]
    assert join(images, labels="image,dx / north/1.jpg,nv")["label"] == ["nv", None]
    with pytest.raises(UserError, match=r"fits 2 files \(north/1.jpg, south/1.jpg\)"):
        join(images, labels="image,dx / 1,nv")


def test_a_table_beside_its_source_speaks_of_that_source(tmp_path):
    for clinic, label in (("north", "nv"), ("south", "mel")):
        (tmp_path / clinic).mkdir()
        (tmp_path / clinic / "t.csv").write_text(f"image,dx\n1,{label}\n")
    images = listing("1.jpg 1.jpg", source=["south/images", "north/images"])
    tables = Tables(labels=sorted(tmp_path.glob("*/t.csv")))
    assert read_cases(images, tables)["label"].tolist() == ["mel", "nv"]


@pytest.mark.slow
@settings(derandomize=True, max_examples=30, deadline=None)
@given(
    st.dictionaries(st.text("012ab", min_size=1), st.sampled_from(["x", "y", "z"]), min_size=1),
    st.sampled_from(["{}", "{}.jpg", "dir/{}.jpg", "/old/dir/{}.PNG"]),
    st.randoms(),
)
def test_each_image_gets_its_own_rows_label(tmp_path_factory, truth, naming, random):
    rows = [f"{naming.format(name)},{label}" for name, label in truth.items()] * 2
    random.shuffle(rows)
    path = tmp_path_factory.mktemp("table") / "t.csv"
    path.write_text("\n".join(["image,label", *rows]))
    images = listing([f"dir/{name}.jpg" for name in [*truth, "unlisted"]])
    assert values(read_cases(images, Tables(path))["label"]) == [*truth.values(), None]


@pytest.mark.parametrize(
    ("kind", "key", "may_be_the_key"),
    [("labels", "patient", False), ("metadata", "patient", True), ("labels", "lesion", True)],
)
def test_a_missing_image_column_is_not_blamed_on_an_id(join, kind, key, may_be_the_key):
    with pytest.raises(UserError, match="no column that clearly names the image") as raised:
        join(**{kind: f"Bild,{key}_id,dx / x,P1,nv"})
    assert "It has: Bild, " in str(raised.value)
    assert (f"--metadata with each image's {key} id" in str(raised.value)) == may_be_the_key


def test_files_may_be_named_after_their_patients_and_that_is_said(join, capsys):
    assert join("P1.jpg", labels="patient_id,dx / P1,nv")["label"] == ["nv"]
    assert "files are taken to be named by patient id" in capsys.readouterr().err
