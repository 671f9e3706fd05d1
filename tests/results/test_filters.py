import pandas as pd
import pyarrow as pa
import pytest

import dermray
from dermray import Tables, UserError
from dermray.results import open_results
from dermray.results.filters import Filter
from dermray.results.selection import matching_rows
from tests.pipelines.answers import write_answers, write_table

AGES = [0.5, 29.0, 29.5, 30.0, 49.5, 69.5, 70.0, None]


@pytest.mark.parametrize(
    ("where", "ages"),
    [
        ("age=0-29", [0.5, 29, 29.5]),
        ("age=30-49", [30, 49.5]),
        ("age=50-69", [69.5]),
        ("age=70+", [70]),
        ("age=29", [29, 29.5]),
        ("age=29.5", [29.5]),
        ("age=0-29.25", [0.5, 29]),
        ("age<=29", [0.5, 29]),
    ],
)
def test_a_range_of_ages_takes_its_last_year_whole(where, ages):
    cases = pa.table({"age": AGES})
    assert cases.filter(Filter.parse(where).matches(cases))["age"].to_pylist() == ages


STORED = {
    "label": ["mel", "nv", "nv", None],
    "confidence": [0.9, 0.5, 0.7, None],
    "tags": [["scale"], [], ["scale", "ulcer"], None],
    "problems": [[], ["blurred"], ["too dark", "too small"], None],
    "unfamiliar": [False, True, False, None],
    "status": ["ok", "ok", "ok", "error"],
    "width": [600, 4000, 100, None],
    "site": ["nose", None, "hand", None],
}
TABLE = {
    "dx": ["nevus", "melanoma", "bcc", "nevus"],
    "consent": ["TRUE", "no", "", "Yes"],
    "mm": ["2,5", "10", "n/a", "7.0"],
    "band": ["1-2", ">10", "1", "unknown"],
    "code": ["007", "7", "173.10", "173.1"],
    "seen on": ["2024-12-31", "2025-01-01 09:30", "", "2025-06-01"],
    "model": ["Canon", "Canon", "Nikon", ""],
}


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scored")
    chances = [[0.9, 0.1], [0.5, 0.5], [0.3, 0.7], [None, None]]
    write_answers(folder / "results", ["mel", "nv"], chances, **STORED)
    return open_results(folder / "results"), Tables(labels=write_table(folder / "t.csv", **TABLE))


@pytest.mark.parametrize(
    ("where", "rows"),
    [
        (None, "0123"),
        ("label=mel", "1"),
        ("predicted=Melanoma", "0"),
        ("results.label!=mel", "12"),
        ("predicted_tag=scale", "02"),
        (["predicted_tag=scale", "predicted_tag!=ulcer"], "0"),
        ("problems=none", "0"),
        ("problems!=none", "12"),
        ("problems=blurred,too_small", "12"),
        ("problems!=blurred", "02"),
        ("problems!=too bright", "012"),
        ("problems=blank", "3"),
        ("unfamiliar=no", "02"),
        ("unfamiliar!=yes", "02"),
        ({"unfamiliar": [False, None]}, "023"),
        ("confidence>=0.9", "0"),
        ("confidence=0.5-0.7", "12"),
        ({"prob_mel": ">.4"}, "01"),
        (["width>100", "width<1e3"], "0"),
        (["width>1000", "width=blank"], "13"),
        ("status=error", "3"),
        ("site=face", "0"),
        ("site!=face", "2"),
        ("site!=blank", "02"),
        ("consent=yes", "03"),
        ("consent!=yes", "1"),
        ("Consent=blank", "2"),
        ("mm>2.4", "013"),
        ("mm=5-10", "13"),
        ("mm=7", "3"),
        ("mm=blank", "2"),
        ("band=1-2", "0"),
        ("band=>10", "1"),
        ("band=unknown", "3"),
        ("band!=1", "01"),
        ("code=007,173.1", "03"),
        ("seen_on>=2025-01-01", "13"),
        ("seen_on<=2025-01-01", "01"),
        ("model=canon", "01"),
        ("results.model=blank", "0123"),
        ("image_id=ISIC_0000002", "2"),
        (["malignant=yes", "predicted=nv", "consent=no"], "1"),
    ],
)
def test_any_column_of_the_tables_or_results_can_be_asked_for(scored, where, rows):
    results, tables = scored
    assert "".join(map(str, matching_rows(results, where, tables).nonzero()[0])) == rows


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("confidnce>0.5", "Did you mean 'confidence'"),
        ("problems!=blured", "Did you mean 'blurred'"),
        ("confidence>high", "takes a number"),
        ("confidence=50%", "takes a number"),
        ("band>1", "needs numbers, but the column has '1-2'"),
        ("mm>2025-01-01", "needs dates"),
        ("problems>1", "Only numbers and dates"),
        ("site=unknown", "give site=blank"),
        ("embedding=1", "list of numbers"),
        ("tag=scale", "give --where predicted_tag="),
        ("consent=", "COLUMN=VALUE"),
        ({"consent": []}, "empty list"),
    ],
)
def test_a_condition_that_cannot_be_meant_is_refused(scored, where, message):
    results, tables = scored
    with pytest.raises(UserError, match=message):
        matching_rows(results, where, tables)


def test_conditions_that_an_older_index_stored_are_the_same_filter():
    typed = Filter.parse(["age>=40", "band=>10", "dx=mel"])
    assert Filter.parse(["age=>=40", "band=>10", "label=mel"]) == typed == Filter.parse(typed.texts)


def test_an_index_remembers_whose_column_it_was(tiny_results, tmp_path):
    rows = pd.read_parquet(tiny_results)
    summary = dermray.build_index(tiny_results, tmp_path / "a", where="predicted!=nevus")
    assert summary.cases == (rows["label"] != "nevus").sum() < len(rows)
    assert dermray.add_to_index(tmp_path / "a", tiny_results).cases == summary.cases

    table = rows[["image_id"]].assign(status=["approved", "withdrawn"] * 60)
    table.to_csv(tmp_path / "t.csv", index=False)
    tables = Tables(metadata=tmp_path / "t.csv")
    dermray.build_index(tiny_results, tmp_path / "b", tables, where="status=approved")
    with pytest.raises(UserError, match="No table has a column 'status'"):
        dermray.add_to_index(tmp_path / "b", tiny_results)
    assert len(dermray.open_index(tmp_path / "b")) == 60
