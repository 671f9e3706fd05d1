"""The public sets' tables, unchanged. Expected values come from their raw cells."""

from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

from dermray.datasets.cases import Tables, read_cases
from dermray.tables.label_names import merge_labels
from dermray.vocabulary.diagnoses import map_to_classes

DATA = Path(__file__).parents[3] / "shared" / "data"
pytestmark = pytest.mark.skipif(not DATA.exists(), reason="needs the public tables in ../shared")


def read(table, key, **more):
    raw = pd.read_csv(DATA / table)
    ids = raw[key].str.replace(r"(_downsampled)?(\.\w+)?$", "", regex=True)
    images = pa.table({"path": ids + ".jpg", "image_id": ids})
    more = {kind: [DATA / name for name in names] for kind, names in more.items()}
    return raw, read_cases(images, Tables(labels=DATA / table, **more))


def test_both_tables_of_isic_2018_give_the_same_seven_class_truth():
    raw, one_hot = read("isic2018_val/ISIC2018_Task3_Validation_GroundTruth.csv", "image")
    export, archive = read("isic2018_val/metadata.csv", "isic_id")
    truth = raw.set_index("image").idxmax(axis=1)
    assert one_hot["label"].tolist() == truth.tolist()
    mapped = map_to_classes(archive["label"], list(raw.columns[1:]))
    assert mapped.tolist() == truth[export["isic_id"]].tolist()


@pytest.mark.parametrize(
    ("table", "key", "column"),
    [
        ("ham10000/HAM10000_metadata.csv", "image_id", "dx"),
        ("tables/ISIC_2020_Training_GroundTruth.csv", "image_name", "diagnosis"),
        ("tables/isic_archive_export_older.csv", "isic_id", "diagnosis"),
        ("tables/pad_ufes_20_metadata.csv", "img_id", "diagnostic"),
    ],
)
def test_a_label_column_is_read_with_all_its_metadata(table, key, column, capsys):
    raw, cases = read(table, key)
    assert cases["label"].fillna("unknown").tolist() == raw[column].tolist()
    assert cases["malignant"].notna().all()
    assert cases["age"].equals(raw.filter(regex="^age").squeeze().astype(float))
    assert cases["site"].notna().mean() > 0.8
    assert "not understood" not in capsys.readouterr().err


def test_five_tables_about_ham10000_do_not_contradict_each_other():
    raw = pd.read_csv(DATA / "ham10000/HAM10000_metadata.csv")
    images = pa.table({"path": raw["image_id"] + ".jpg", "image_id": raw["image_id"]})
    labels = [*sorted(DATA.glob("ham10000/*.csv")), *DATA.glob("tables/isic_archive*.csv")]
    tables = Tables(labels, metadata=DATA / "tables/ISIC_2019_Training_Metadata.csv")
    cases = read_cases(images, tables)
    assert cases["label"].tolist() == raw["dx"].tolist()
    assert cases["lesion_id"].nunique() <= raw["lesion_id"].nunique()


def test_isic_2019_has_eight_classes_and_no_unk():
    metadata = ["tables/ISIC_2019_Training_Metadata.csv"]
    raw, cases = read("tables/ISIC_2019_Training_GroundTruth.csv", "image", metadata=metadata)
    assert cases["label"].tolist() == raw.set_index("image").idxmax(axis=1).tolist()
    assert cases["site"].count() == pd.read_csv(DATA / metadata[0])["anatom_site_general"].count()


def test_skincon_has_its_21_common_tags():
    _, cases = read("skincon/diagnoses.csv", "md5hash", tags=["skincon/annotations.csv"])
    counts = cases["tags"].explode().value_counts()
    marks = pd.read_csv(DATA / "skincon/annotations.csv").iloc[:, 2:].sum()
    assert counts.to_dict() == marks[marks > 0].to_dict()
    assert (counts >= 20).sum() == 21


def test_the_safe_rule_merges_no_different_diseases_and_most_spellings():
    names = DATA / "atlas_names"
    merges = merge_labels(names / "atlasderm.csv", names / "dermquest.csv")
    merged = merges.loc[merges["decision"] == "merged", "name"].str.lower()
    pairs = pd.read_csv(names / "pairs.csv")
    share = pairs["name"].isin(merged).groupby(pairs["verdict"]).mean()
    assert share["different"] == 0
    assert share["same"] >= 0.7
