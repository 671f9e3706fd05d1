from pathlib import PurePosixPath

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dermray.data.cases import Tables, read_cases
from dermray.data.sources import open_sources
from dermray.errors import UserError


def listing(paths, **columns):
    paths = paths.split() if isinstance(paths, str) else paths
    return pa.table({"path": paths, "image_id": [PurePosixPath(p).stem for p in paths], **columns})


def values(column):
    return column.astype(object).where(column.notna(), None).tolist()


@pytest.fixture
def join(tmp_path):
    """Reads cases from tables given as text, with ` / ` between rows."""

    def join(images="a.jpg b.jpg", *, columns=None, extra=(), **kinds):
        paths = {}
        for kind, texts in kinds.items():
            for n, text in enumerate([texts] if isinstance(texts, str) else texts):
                path = tmp_path / f"{kind}{n}.csv"
                path.write_text(text.replace(" / ", "\n"), "utf-8")
                paths.setdefault(kind, []).append(path)
        images = images if isinstance(images, pa.Table) else listing(images)
        cases = read_cases(images, Tables(**paths, columns=columns or {}), extra=extra)
        return {name: values(cases[name]) for name in cases}

    return join


def test_one_table_gives_labels_and_metadata_in_the_images_order(join, capsys):
    cases = join(
        "b.jpg c.jpg a.jpg",
        labels="Lesion ID,Image_ID,DX,dx_type,age,sex,localization / "
        "007,a,mel,histo,80.0,M,back / 8,b,nv,,85+,woman,unknown / 9,z,nv,,,,",
    )
    assert cases == {
        "label": ["nv", None, "mel"],
        "malignant": [False, None, True],
        "confirmation": [None, None, "histopathology"],
        "tags": [None] * 3,
        "lesion_id": ["8", None, "007"],
        "patient_id": [None] * 3,
        "age": [85, None, 80],
        "sex": ["female", None, "male"],
        "site": [None, None, "posterior torso"],
        "split": [None] * 3,
        "source": [None] * 3,
        "listed": [True, False, True],
    }
    said = capsys.readouterr().err
    assert "2 of 3 rows match 2 of 3 images" in said
    assert "label=DX" in said


def test_without_tables_the_known_ids_pass_through(join):
    cases = join(listing("a.jpg", lesion_id=["L1"], source=["clinic"]))
    assert (cases["lesion_id"], cases["source"], cases["listed"]) == (["L1"], ["clinic"], [False])


def test_no_images_give_no_cases(join):
    none = listing("a.jpg").slice(0, 0)
    assert join(none, labels="image,dx / a,nv", tags="image,tags / a,x")["label"] == []


@pytest.mark.parametrize(
    ("table", "labels"),
    [
        ("image,MEL,NV,UNK / a,1.0,0.0,0.0 / b,0.0,1.0,0.0", ["MEL", "NV"]),
        ("image;MEL;NV / a;1,0;0,0 / b;0.00E+00;1.00E+00", ["MEL", "NV"]),
        ("image,acne,eczema,smoke / a,x,,1 / b,,x,1", ["acne", "eczema"]),
        ("image,MEL,NV,checked twice / a,1,0,1 / b,0,0,0", ["MEL", None]),
        ("image,MEL,NV,UNK,score_weight / a,1,0,0,1 / b,0,0,1,1", ["MEL", "UNK"]),
        ("image,MEL,NV,unknown / a,1,0,0 / b,0,0,1", ["MEL", None]),
        ("image,diagnosis / a,nevus / b,Unknown", ["nevus", None]),
        ("image,label / a,1.0 / b,1", ["1", "1"]),
        ("image,label / a,Acne / b,ACNE. / c,Acne", ["Acne", "Acne"]),
        ("image,label / a,mel / b,Melanoma NOS", ["mel", "mel"]),
        ("image,benign_malignant,target / a,benign,0 / b,malignant,1", ["benign", "malignant"]),
        ("image,dx / a,#REF! / b,nv", [None, "nv"]),
        ("id,Foto,dx / 1,a.jpg,nv / 2,b.jpg,mel", ["nv", "mel"]),
        ("image_id,file_name,dx / 1,a.jpg,nv / 2,b.jpg,mel", ["nv", "mel"]),
        ("Foto,dx / a.jpg,nv / b.jpg,mel", ["nv", "mel"]),
        (
            "isic_id,diagnosis_1,diagnosis_2,diagnosis_3 / a,Benign,Vascular, / b,Benign,M,Nevus",
            ["Vascular", "Nevus"],
        ),
    ],
)
def test_each_layout_of_truth_gives_its_labels(join, table, labels):
    assert join(labels=table)["label"] == labels


def test_an_unknown_diagnosis_may_still_be_benign(join):
    cases = join(labels="image,diagnosis,benign_malignant / a,unknown,benign / b,melanoma,")
    assert (cases["label"], cases["malignant"]) == ([None, "melanoma"], [False, True])


def test_a_verdict_at_odds_with_the_diagnosis_is_shown(join, capsys):
    join(labels="image,dx,benign_malignant / a,nv,benign / b,melanoma,benign")
    assert "diagnosis for 1 image, such as b.jpg (melanoma)" in capsys.readouterr().err


def test_a_clinics_own_column_names_are_understood_or_shown_as_unused(join, capsys):
    cases = join(metadata="image;Patient Nr;Age (yrs);Sex (M/F);Fall / a;12,0;30;M;7 / b;12;;;7")
    assert (cases["patient_id"], cases["age"]) == (["12", "12"], [30, None])
    assert cases["sex"] == ["male", None]
    assert "no role: Fall" in capsys.readouterr().err


def test_a_number_and_a_file_name_that_give_different_images_are_a_doubt(join):
    images, table = "1.jpg 2.jpg", "image_id,file_name,dx / 1,{}.jpg,nv / 2,{}.jpg,mel"
    assert join(images, labels=table.format(1, 2))["label"] == ["nv", "mel"]
    with pytest.raises(UserError, match="could be 'image_id' or 'file_name'"):
        join(images, labels=table.format(2, 1))
    for column, labels in (("image_id", ["nv", "mel"]), ("file_name", ["mel", "nv"])):
        assert join(images, labels=table.format(2, 1), columns={"image": column})["label"] == labels


@pytest.mark.parametrize(("key", "typed"), [("image", "after"), ("Foto", "Foto,after")])
def test_the_image_column_may_be_meant_for_a_table_of_paths(join, tmp_path, key, typed):
    for name in ("a.jpg", "b.jpg"):
        (tmp_path / name).write_text(name)
    (tmp_path / "paths.csv").write_text("before,after\na.jpg,b.jpg\n")
    table, columns = f"{key},dx / a,nv / b,mel", {"image": typed}
    with open_sources([tmp_path / "paths.csv"], columns=columns) as images:
        assert join(images, labels=table, columns=columns)["label"] == ["mel"]
        with pytest.raises(UserError, match="no table has a column 'imgae'"):
            join(images, labels=table, columns={"image": "imgae"})


def test_one_clinics_patient_1_does_not_lend_their_age_to_anothers(join):
    images = listing("a.jpg b.jpg", source=["north", "south"], patient_id=["1", "1"])
    assert join(images, metadata="patient_id,age,source / 1,40,north")["age"] == [40, None]


def test_an_id_in_another_case_is_no_contradiction(join):
    assert join("a.jpg", metadata="image,patient_id / a,P1 / a,p1")["patient_id"] == ["P1"]


def test_metadata_never_gives_a_diagnosis(join):
    table = "image,dx,benign_malignant,tags,age / a,mel,malignant,ulcer,40"
    cases = join("a.jpg", metadata=table, columns={"label": "dx", "site": "dx", "tags": "tags"})
    assert [cases[name] for name in ("label", "malignant", "tags", "site")] == [[None]] * 4
    assert cases["age"] == [40]


def test_values_not_understood_are_counted_shown_and_left_blank(join, capsys):
    cases = join(metadata="image;age;sex;site / a;450;1;moon / b;45,5;F;moon")
    assert (cases["age"], cases["sex"]) == ([None, 45.5], [None, "female"])
    said = capsys.readouterr().err
    assert "age not understood in 1 row, left blank: '450' (row 2)" in said
    assert "site not understood in 2 rows, left blank: 'moon' (row 2)" in said


def test_the_deepest_site_level_that_is_understood_counts(join):
    table = "isic_id,anatom_site_1,anatom_site_2 / a,Trunk,Posterior trunk / b,Trunk,Elsewhere"
    assert join(metadata=table)["site"] == ["posterior torso", "torso"]


def test_a_column_option_settles_a_doubt_or_turns_a_role_off(join):
    table = "image,dx,label,site / a,mel,0,face / b,nv,1,face"
    cases = join(labels=table, columns={"label": "DX", "site": ""})
    assert (cases["label"], cases["site"]) == (["mel", "nv"], [None, None])


def test_extra_columns_and_the_users_split_are_kept(join):
    cases = join(metadata="image,Skin type,split / a,02,Val / b,,TEST", extra=["skin_type", "age"])
    assert (cases["skin_type"], cases["split"]) == (["02", None], ["validation", "test"])


@pytest.mark.parametrize(
    ("table", "tags"),
    [
        ("image,Scale,Papule,smoke,Gray / a,1,1,1,0 / b,0,0,1,0", [["Papule", "Scale"], []]),
        ("image,Scale,Do not consider this image / a,1,0 / b,1,1", [["Scale"], None]),
        ("image,Scale,exclude / a,1,no / b,1,blurred", [["Scale"], None]),
        ("image,Scale,malignant,follow_up,is_valid / a,1,1,1,1 / b,0,0,0,1", [["Scale"], []]),
        ("image,Scale,Ulcer / a,1,0 / b,,", [["Scale"], None]),
        ("image,Scale,Ulcer / a,x,x / b,,", [["Scale", "Ulcer"], []]),
        ("image,tags / a,scale; papule / b,Scale", [["papule", "scale"], ["scale"]]),
        ('image,tags / a,"scale, papule" / b,', [["papule", "scale"], []]),
        ("image,tags / a,\"['scale', 'ulcer']\" / b,[]", [["scale", "ulcer"], []]),
        ("image,tags / a,none / b,unknown", [[], None]),
        ("image,tag / a,scale / a,papule", [["papule", "scale"], None]),
    ],
)
def test_each_layout_of_tags_gives_its_lists(join, table, tags):
    assert join(tags=table)["tags"] == tags


def test_chosen_tags_are_the_only_ones(join):
    table = "image,dx,itch,bleed,red / a,nv,True,UNK,1 / b,mel,False,True,1"
    assert join(labels=table, columns={"tags": "itch,bleed"})["tags"] == [["itch"], ["bleed"]]


def test_tag_tables_add_to_each_other(join):
    tables = ["image,papule / a,1 / b,0", "image,red / a,1"]
    assert join(tags=tables)["tags"] == [["papule", "red"], []]


def test_parquet_lists_are_tags(tmp_path):
    table = pd.DataFrame({"image": ["a", "b"], "tags": [["ulcer", "scale"], []]})
    table.to_parquet(tmp_path / "t.parquet")
    cases = read_cases(listing("a.jpg b.jpg"), Tables(tags=tmp_path / "t.parquet"))
    assert cases["tags"].tolist() == [["scale", "ulcer"], []]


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


def test_two_tables_names_for_one_lesion_are_linked(join):
    tables = ["image,lesion_id / a,HAM_1 / c,HAM_2", "image,lesion_id / a,IL_9 / b,IL_9"]
    assert join("a.jpg b.jpg c.jpg", metadata=tables)["lesion_id"] == ["HAM_1", "HAM_1", "HAM_2"]


def test_tables_that_differ_only_in_detail_give_the_finer_value(join):
    tables = ["image,dx,age,site / a,akiec,45,torso", "image,dx,age,site / a,SCC,47,back"]
    cases = join("a.jpg", labels=tables)
    assert (cases["label"], cases["age"], cases["site"]) == (["SCC"], [47], ["posterior torso"])


def test_a_class_that_one_table_does_not_divide_stays_whole(join):
    tables = ["image,dx / a,akiec / b,mel", "image,dx / c,SCC / d,MEL"]
    assert join("a.jpg b.jpg c.jpg d.jpg", labels=tables)["label"] == ["akiec", "mel"] * 2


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


def test_a_folder_of_tables_is_joined_whole_and_errors_name_the_file(tmp_path):
    (tmp_path / "jan.csv").write_text("image,dx\na,nv\n")
    (tmp_path / "feb.csv").write_text("image,dx\nb,mel\n")
    (tmp_path / "old.csv").write_text("file,label\nz,df\n")
    images = listing("a.jpg b.jpg")
    assert read_cases(images, Tables(tmp_path))["label"].tolist() == ["nv", "mel"]
    (tmp_path / "mar.csv").write_text("image,dx\na,bcc\n")
    with pytest.raises(UserError, match=r"row 2 of jan.csv has 'nv'.*row 2 of mar.csv has 'bcc'"):
        read_cases(images, Tables(tmp_path))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"labels": "image,dx / z,nv"}, "matches no image: its column 'image' has z"),
        ({"labels": "image,dx,split / a,nv,train / b,nv,eval"}, "row 3: the split 'eval'"),
        ({"labels": "image,dx"}, "has no rows"),
        ({"labels": "x,dx / z,nv"}, "--column image=NAME"),
        ({"labels": "image,dx / a,nv / a.jpg,mel"}, "row 2 has 'nv', but .* row 3 has 'mel'"),
        ({"metadata": ["image,sex / a,M", "image,sex / a,F"]}, "the sex of a.jpg"),
        ({"metadata": "image,age / a,40 / a,60"}, "the age of a.jpg"),
        ({"metadata": "image,site / a,face / a,foot"}, "the site of a.jpg"),
        ({"metadata": "image,lesion_id / a,1 / a,2"}, "the lesion id of a.jpg"),
        ({"tags": ["image,red / a,1", "image,red / a,0 / b,1"]}, "the tags of a.jpg"),
        ({"labels": "image,dx,label / a,nv,1"}, "could be 'dx' or 'label'"),
        ({"labels": "image,diagnosis_1,diagnosis_2 / a,nv,mel"}, "--column label=NAME"),
        ({"labels": "image,red,round / a,1,1 / b,0,1"}, "--column label=NAME"),
        ({"labels": "image,MEL,NV / a,1,1 / b,0,1"}, "row 2: MEL and NV are marked"),
        ({"labels": "image,MEL,NV,DF / a,l,0,0 / b,0,1,0 / c,0,0,1"}, "row 2: MEL is 'l'"),
        ({"tags": "image,red,ulcer / a,1,0 / b,1,2 / c,0,1"}, "row 3: ulcer is '2'"),
        ({"tags": "image,smoke,itch / a,True,True"}, "--column tags=A,B"),
        ({"labels": "image,dx / a,nv", "columns": {"label": "dxx"}}, "Did you mean 'dx'"),
        ({"labels": "image,dx / a,nv", "columns": {"lable": "dx"}}, "Did you mean 'label'"),
        ({"labels": "image,dx,atlas / a,nv,x", "extra": ["atlass"]}, "Did you mean 'atlas'"),
        ({"images": "x/1.jpg y/1.jpg", "labels": "image,dx / 1,nv"}, "row 2: '1' fits 2 files"),
        ({"images": "1.jpg", "labels": "image,dx / x/1.jpg,nv / y/1.jpg,nv"}, "both x/1.jpg and"),
    ],
)
def test_a_doubt_or_a_contradiction_is_an_error_that_names_it(join, given, message):
    with pytest.raises(UserError, match=message):
        join(**given)


@pytest.mark.parametrize(
    ("paths", "labels", "splits"),
    [
        ("mel/1.jpg nv/1.jpg 1.jpg", ["mel", "nv", None], [None] * 3),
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
