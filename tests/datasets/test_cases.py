import pytest

from dermray.datasets.cases import Tables, read_cases
from dermray.errors import UserError
from dermray.images.sources import open_sources
from tests.joining import listing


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


def test_a_columns_name_cannot_steer_the_terminal(join, capsys):
    join(labels="image,dx,odd\x1b[2J / a,nv,1")
    assert "no role: odd[2J" in capsys.readouterr().err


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


@pytest.mark.parametrize("key", ["image", "patient_id", "lesion_id"])
@pytest.mark.parametrize("rounded", ["1.23457E+11", '"1,23457E+11"', "4e+15"])
def test_an_id_that_a_spreadsheet_rounded_is_refused_with_the_cause(join, key, rounded):
    table = "image,patient_id,lesion_id / a,1,1 / {image},{patient_id},{lesion_id}"
    cells = {"image": "b", "patient_id": 2, "lesion_id": 2, key: rounded}
    with pytest.raises(UserError, match=f"row 3: the {key} .* lost digits, because a spreadsheet"):
        join(metadata=table.format(**cells))


def test_an_id_with_an_exponent_and_all_its_digits_is_that_number(join):
    cases = join(metadata="image,patient_id / a,1.23456789012e+11 / b,12e45")
    assert cases["patient_id"] == ["123456789012", "12e45"]


def test_a_patients_row_finds_them_without_their_zeros(join):
    images = listing("a.jpg b.jpg", patient_id=["00482", "4820"], lesion_id=["01", "01"])
    assert join(images, metadata="patient_id,age / 482,40")["age"] == [40, None]
    assert join(images, labels="patient_id,lesion_id,dx / 482,1,nv")["label"] == ["nv", None]


def test_a_blank_cell_is_told_from_no_cell_in_any_column(tmp_path):
    (tmp_path / "t.csv").write_text("image,dx,consent\na,unknown,\n")
    fields = ["label", "malignant", "consent", "age"]
    cases = read_cases(
        listing("a.jpg b.jpg"), Tables(tmp_path / "t.csv"), extra=["consent"], listed_for=fields
    )
    found = [cases[f"listed_{field}"].tolist() for field in fields]
    assert found == [[True, False]] * 3 + [[False, False]]


def test_a_wholly_blank_column_still_has_a_cell_for_its_rows(tmp_path):
    (tmp_path / "t.csv").write_text("image,dx,age,patient_id,guess\na,,,,mel\n")
    fields = ["label", "age", "patient_id", "sex"]
    cases = read_cases(listing("a.jpg"), Tables(tmp_path / "t.csv"), listed_for=fields)
    assert [cases[f"listed_{field}"][0] for field in fields] == [True, True, True, False]
    assert cases["label"].isna().all()
