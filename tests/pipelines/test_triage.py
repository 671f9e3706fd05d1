import json

import numpy as np
import pytest
from typer.testing import CliRunner

import dermray
from dermray import Tables, UserError
from dermray.__main__ import app
from tests.pipelines.answers import write_answers, write_table
from tests.pipelines.evaluation.test_report import Page


def scored(folder, malignancy, classes=("mel", "nv"), **columns):
    return write_answers(folder, classes, np.c_[malignancy, 1 - np.array(malignancy)], **columns)


@pytest.fixture
def clinic(tmp_path):
    """A and B are sound. C was not read, D is blurred, and E has one usable photo of two."""
    return scored(
        tmp_path / "results",
        [0.2, 0.6, 0.9, np.nan, 0.01, 0.1, 0.1],
        lesion_id=["A", "A", "<video>B", "C", "D", "E", "E"],
        status=["ok"] * 3 + ["error"] + ["ok"] * 3,
        error=[None] * 3 + ["the file is empty"] + [None] * 3,
        problems=[[], [], [], None, ["blurred"], ["too dark"], []],
        unfamiliar=[False] * 3 + [None, False, True, False],
        thumbnail=[b"a", b"b", b"c", None, b"e", b"f", b"g"],
    )


def test_lesions_are_ranked_by_their_combined_malignancy(clinic):
    ranked = dermray.triage(clinic).ranked
    assert ranked["lesion_id"].tolist() == ["<video>B", "A", "E"]
    assert ranked["malignancy"].tolist() == pytest.approx([0.9, 0.4, 0.1])


@pytest.mark.parametrize("cut", [{"top": 1}, {"threshold": 0.5}])
def test_no_cut_drops_a_photo_that_could_not_be_judged(clinic, cut):
    found = dermray.triage(clinic, **cut)
    assert (len(found.ranked), found.not_listed, found.lesions) == (1, 1, 5)
    assert found.unjudged["lesion_id"].tolist() == ["C", "D", "E"]
    assert found.unjudged["malignancy"].isna().tolist() == [True, True, False]
    assert found.unjudged["doubts"].tolist() == [
        ["not scored: the file is empty"],
        ["blurred"],
        [None, "too dark, unfamiliar"],
    ]


def test_two_patients_lesions_with_one_id_stay_apart(tmp_path):
    results = scored(tmp_path / "results", [0.9, 0.1, 0.5, 0.2, 0.4])
    ids = {"lesion_id": list("11122"), "patient_id": ["P", "Q", None, "P", None]}
    ranked = dermray.triage(results, Tables(metadata=write_table(tmp_path / "t.csv", **ids))).ranked
    assert ranked["malignancy"].tolist() == pytest.approx([0.9, 0.5, 0.3, 0.1])


def test_the_command_prints_a_table_or_json_and_writes_a_page(clinic, tmp_path):
    def run(*options):
        return CliRunner().invoke(app, ["triage", str(clinic), *options], catch_exceptions=False)

    found = json.loads(run("--json", "--where", "lesion_id=A,C").stdout)
    assert [lesion["paths"] for lesion in found["ranked"] + found["unjudged"]] == [
        ["ISIC_0000000.jpg", "ISIC_0000001.jpg"],
        ["ISIC_0000003.jpg"],
    ]
    printed = run("--report", str(tmp_path / "page.html")).stdout
    assert printed.index("(blurred)") < printed.index("<video>B")
    page = Page(tmp_path / "page.html")
    assert "video" not in page.tags
    assert page.text.index("the file is empty") < page.text.index("1. <video>B")


@pytest.mark.parametrize(
    ("classes", "options", "message"),
    [
        (("mel", "nv"), {"top": 1, "threshold": 0.5}, "not both"),
        (("mel", "nv"), {"threshold": 50}, "from 0 to 1"),
        (("mel", "nv"), {"top": 0}, "1 or more"),
        (("mel", "type 7"), {}, "whether these classes are malignant: type 7"),
        (("bkl", "nv"), {}, "no malignant class"),
    ],
)
def test_mistakes_are_explained(tmp_path, classes, options, message):
    with pytest.raises(UserError, match=message):
        dermray.triage(scored(tmp_path / "results", [0.5], classes), **options)
