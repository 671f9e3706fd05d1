"""Made-up tables in the shapes of public data sets and annotation tools' exports."""

import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dermray.datasets.cases import Tables, read_cases
from dermray.errors import UserError
from dermray.vocabulary.diagnoses import map_to_classes
from tests.joining import listing, values


def test_isic_2017_a_row_of_zeros_is_a_nevus(join):
    table = "image_id,melanoma,seborrheic_keratosis / a,0.0,0.0 / b,1.0,0.0 / c,,"
    cases = join("a.jpg b.jpg c.jpg", labels=table, metadata="image_id,age_approximate / a,55")
    assert (cases["label"], cases["age"][0]) == (["nevus", "melanoma", None], 55)


def test_other_rows_of_zeros_are_counted_but_not_guessed(join, capsys):
    assert join(labels="image,MEL,BCC / a,0,0 / b,1,0")["label"] == [None, "MEL"]
    assert "no class is marked in 1 row" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("table", "labels", "splits"),
    [
        ("1,benign / 2,malignant", ["benign", "malignant"], [None, None]),
        ("2,pinta / 1,yaws", ["yaws", "pinta"], [None, None]),
        ("1.jpg,55,nevus / 2.jpg,60,melanoma", ["nevus", "melanoma"], [None, None]),
        ("TRAIN,gs://b/1.jpg,yaws / TEST,gs://b/2.jpg,pinta", ["yaws", "pinta"], ["train", "test"]),
    ],
)
def test_without_a_header_the_cells_give_the_columns_roles(join, table, labels, splits):
    cases = join("1.jpg 2.jpg", labels=table)
    assert (cases["label"], cases["split"]) == (labels, splits)


@pytest.mark.parametrize("header", ["", "isic_id,target / "])
def test_zero_and_one_beside_isic_ids_are_benign_and_malignant(join, header):
    table = f"{header}ISIC_0000001,0.0 / ISIC_0000002,1.0"
    cases = join("ISIC_0000001.jpg ISIC_0000002.jpg", labels=table)
    assert (cases["label"], cases["malignant"]) == (["benign", "malignant"], [False, True])
    assert join(labels="image,target / a,0 / b,1")["malignant"] == [None, None]


def test_a_target_settles_an_indeterminate_row_of_the_archive(join):
    table = "isic_id,target,diagnosis_1,diagnosis_2 / a,0,Indeterminate,AIMP / b,1,Malignant,MEL"
    assert join(labels=table)["malignant"] == [False, True]


@pytest.mark.parametrize(
    "table",
    [
        "a.jpg melanoma / b.jpg nevus",
        'filename,file_size,file_attributes / a.jpg,512,"{""dx"":""melanoma""}" / '
        'b.jpg,640,"{""dx"":""nevus""}"',
        '{"imageGcsUri": "gs://a.jpg", "classificationAnnotation": {"displayName": "melanoma"}} / '
        '{"imageGcsUri": "gs://b.jpg", "classificationAnnotation": {"displayName": "nevus"}}',
    ],
    ids=["image list", "VIA", "Vertex AI"],
)
def test_a_tools_export_needs_no_option(join, table):
    assert join(labels=table)["label"] == ["melanoma", "nevus"]


def test_isic_2024_has_a_target_and_diagnoses_at_growing_depth(join):
    levels = ["Benign,,", "Malignant,Malignant epidermal proliferations,Keratoacanthoma"]
    levels += ["Indeterminate,Indeterminate melanocytic proliferations,"]
    rows = [f"{name},{int(name == 'b')},x,{path}" for name, path in zip("abc", levels, strict=True)]
    header = "isic_id,target,iddx_full,iddx_1,iddx_2,iddx_3"
    cases = join("a.jpg b.jpg c.jpg", labels=" / ".join([header, *rows]))
    assert cases["label"] == ["Benign", "Keratoacanthoma", levels[2].split(",")[1]]
    assert cases["malignant"] == [False, True, False]


@pytest.mark.parametrize("columns", [{}, {"image": "clinic,derm", "lesion": "case_num"}])
def test_derm7pt_has_two_photos_of_a_lesion_in_each_row(join, columns):
    table = (
        "case_num,diagnosis,location,clinic,derm,case_id / "
        "1,melanoma (in situ),genital areas,A/A0.JPG,A/a1.jpg, / 2,combined nevus,back,,A/a2.jpg,"
    )
    cases = join("A/a0.jpg A/a1.jpg A/a2.jpg", labels=table, columns=columns)
    assert (cases["malignant"], cases["lesion_id"]) == ([True, True, False], ["1", "1", "2"])
    assert cases["site"][0] == "genital"


@pytest.mark.parametrize(
    "table",
    [
        "image,dermoscopy,dx / a.jpg,b.jpg,mel / c.jpg,,nv",
        "photos,dx / a.jpg; b.jpg,mel / c.jpg,nv",
        "image,image_2,dx / a.jpg,b.jpg,mel / c.jpg,,nv",
        """photos,dx / "['a.jpg', 'b.jpg']",mel / ['c.jpg'],nv""",
    ],
)
def test_a_rows_photos_are_one_lesion_under_its_own_id_if_it_has_one(join, table):
    cases = join("a.jpg b.jpg c.jpg", labels=table)
    assert cases["label"] == ["mel", "mel", "nv"]
    assert cases["lesion_id"] == ["a.jpg", "a.jpg", "c.jpg"]
    cases = join("a.jpg b.jpg c.jpg", labels=table, metadata="image,lesion_id / b,L")
    assert cases["lesion_id"] == ["L", "L", "c.jpg"]


def test_a_column_that_points_to_another_rows_photo_is_a_doubt(join):
    with pytest.raises(UserError, match="--column image=NAME"):
        join(labels="Bild,nearest,dx / a.jpg,b.jpg,mel / b.jpg,a.jpg,nv")


def test_scin_has_cases_of_several_photos_and_weighted_diagnoses(join):
    cases = join(
        "1.png 2.png 3.png",
        metadata="case_id,age_group,sex_at_birth,image_1_path,image_2_path / "
        "-10,AGE_30_TO_39,FEMALE,dataset/images/1.png,dataset/images/2.png / "
        "20,AGE_UNKNOWN,OTHER_OR_UNSPECIFIED,dataset/images/3.png,",
        labels="case_id,weighted_skin_condition_label / "
        """-10,"{'Psoriasis': 0.3, 'Eczema': 0.7}" / 20,"{'Tinea': 0.5, 'Eczema': 0.5}" """,
    )
    assert cases["label"] == ["Eczema", "Eczema", None]
    assert (cases["age"], cases["sex"][0]) == ([34.5, 34.5, None], "female")


def test_a_list_is_a_diagnosis_only_if_it_holds_just_one(join, capsys):
    table = """image,label / a,"['mel', 'mel']" / b,"['mel', 'nv']" / c,[] / d,[nv]"""
    assert join("a.jpg b.jpg c.jpg d.jpg", labels=table)["label"] == ["mel", None, None, "nv"]
    assert "label is not one diagnosis in 1 row" in capsys.readouterr().err


@pytest.mark.parametrize(
    "table",
    [
        # DDI
        ",DDI_ID,DDI_file,skin_tone,malignant,disease / 0,1,a.png,56,True,melanoma-in-situ / "
        "1,2,b.png,12,False,seborrheic-keratosis-irritated",
        # MIDAS
        "midas_record_id,midas_file_name,midas_location,midas_path,clinical_impression_1 / "
        "1,a.jpg,l upper back,malignant- melanoma,1-benign-melanocytic nevus / "
        "2,b.jpg,chest,benign-seborrheic keratosis,7-malignant-bcc",
        # PH2
        "Legend / Image Name,Histological Diagnosis,Common Nevus,Atypical Nevus,Melanoma,White / "
        "a,Lentigo Maligna,,,X,X / b,,,X,,X",
        # BCN20000
        "bcn_filename,diagnosis,lesion_id,capture_date,split / a.jpg,MEL,B_1,2012-05-16,train / "
        "b.jpg,NV,B_2,2015-07-09,train",
    ],
    ids=["DDI", "MIDAS", "PH2", "BCN20000"],
)
def test_a_public_table_needs_no_option(join, table):
    cases = join(labels=table)
    assert cases["malignant"] == [True, False]
    assert map_to_classes(pd.Series(cases["label"]), ["mel", "nv", "bkl"]).notna().all()


def read(tmp_path, images, given=".", **files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    images = listing(images) if isinstance(images, (str, list)) else images
    return values(read_cases(images, Tables(tmp_path / given))["label"])


def test_a_name_is_looked_up_beside_its_own_table_first(tmp_path):
    files = {
        "train/metadata.jsonl": '{"file_name": "1.jpg", "label": "mel"}\n'
        '{"file_name": "2.jpg", "label": "mel"}',
        "test/_classes.csv": "file_name,label\n1.JPG,nv",
    }
    images = "1.jpg train/1.jpg test/images/1.jpg test/2.jpg"
    assert read(tmp_path, images, **files) == [None, "mel", "nv", None]
    assert read(tmp_path, images, "train/metadata.jsonl") == [None, "mel", None, None]
    assert read(tmp_path, listing("1.jpg 1.jpg", source=["test", "train"])) == ["nv", "mel"]


def test_a_table_in_one_folder_may_speak_of_others_where_names_are_unique(tmp_path):
    files = {"a/t.csv": "image,dx\n1,mel\n2,nv"}
    assert read(tmp_path, "a/1.jpg b/2.jpg", **files) == ["mel", "nv"]


@pytest.mark.parametrize(
    "name",
    [
        "/data/upload/1/93b885ad-left_arm_1.jpg",
        "/data/local-files/?d=left%20arm%20(1).jpg",
        "https://example.org/photos/left%20arm%20%281%29.jpg?signature=a/b",
    ],
)
def test_label_studios_names_find_the_original_files(join, name):
    table = f"annotation_id,id,image,verdict / 1,1,{name},Melanoma / 2,2,b.jpg,Nevus"
    assert join(["left arm (1).jpg", "b.jpg"], labels=table)["label"] == ["Melanoma", "Nevus"]


def test_two_uploads_of_one_name_are_not_taken_for_one_photo(join):
    table = "image,choice / /data/upload/1/0000aaaa-a.jpg,nv / /data/upload/1/0000bbbb-a.jpg,nv"
    with pytest.raises(UserError, match=r"could be the image a\.jpg"):
        join(labels=table)
    assert join("0000aaaa-a.jpg 0000bbbb-a.jpg", labels=table)["label"] == ["nv", "nv"]


def test_label_studios_json_gives_the_annotators_choices_and_not_a_models(tmp_path):
    def answer(choice, **more):
        result = {"from_name": "dx", "type": "choices", "value": {"choices": [choice]}}
        return {"result": [result], **more}

    skipped = answer("nv", was_cancelled=True)
    tasks = [
        {
            "data": {"image": "a.jpg"},
            "annotations": [skipped, answer("mel")],
        },
        {"data": {"image": "b.jpg"}, "annotations": [], "predictions": [answer("nv")]},
    ]
    assert read(tmp_path, "a.jpg b.jpg", "t.json", **{"t.json": json.dumps(tasks)}) == ["mel", None]


def test_coco_gives_each_image_the_category_of_its_annotations(tmp_path):
    coco = {
        "images": [{"id": 0, "file_name": "a.jpg"}, {"id": 1, "file_name": "b.jpg"}],
        "categories": [{"id": 0, "name": "nv"}, {"id": 1, "name": "mel"}],
        "annotations": [{"image_id": 0, "category_id": 1}] * 2,
    }
    assert read(tmp_path, "a.jpg b.jpg", "t.json", **{"t.json": json.dumps(coco)}) == ["mel", None]


def test_hugging_faces_lists_of_class_numbers_become_names(tmp_path):
    info = {"info": {"features": {"label": {"feature": {"names": ["nv", "mel"]}}}}}
    table = pa.table({"image": ["a.jpg", "b.jpg", "c.jpg"], "label": [[1], [0], None]})
    stored = table.replace_schema_metadata({"huggingface": json.dumps(info)})
    pq.write_table(stored, tmp_path / "t.parquet")
    assert read(tmp_path, "a.jpg b.jpg c.jpg", "t.parquet") == ["mel", "nv", None]


def test_json_may_map_file_names_to_diagnoses(tmp_path):
    files = {"t.json": json.dumps({"b.jpg": "mel", "a.jpg": {"label": "nv"}})}
    assert read(tmp_path, "a.jpg b.jpg", "t.json", **files) == ["nv", "mel"]
