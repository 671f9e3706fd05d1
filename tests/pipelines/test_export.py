import re

import numpy as np
import pandas as pd
import pytest

import dermray
from dermray import UserError
from tests.conftest import run_dermray
from tests.pipelines.answers import HAM, write_answers

RISING = np.arange(1, 8) / 28


@pytest.fixture
def exported(tmp_path):
    def run(classes, probabilities, stored=None, **options):
        results = write_answers(tmp_path / "results", classes, probabilities, **(stored or {}))
        return pd.read_csv(dermray.export(results, tmp_path / "out.csv", **options).path)

    return run


def test_the_flat_table_keeps_every_value_in_the_order_of_paths(exported, tmp_path):
    stored = {
        "path": ['b, "é".jpg', "a.jpg"],
        "tags": [["Scale", "Ulcer"], None],
        "embedding": [[1.0, 2.0], None],
    }
    table = exported(("mel", "nv"), [[0.123456789, 0.9], [np.nan] * 2], stored)
    assert table["path"].tolist() == ["a.jpg", 'b, "é".jpg']
    assert np.float32(table["prob_mel"][1]) == np.float32(0.123456789)
    assert table["tags"][1] == "Scale|Ulcer"
    assert "embedding" not in table
    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbf")


def test_no_cell_is_a_formula(exported):
    typed = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "a;=1", "a\n=1", "a-b=c"]
    table = exported(("mel",), np.ones((8, 1)), {"lesion_id": typed})
    assert table["lesion_id"].tolist() == [
        *(f"'{t}" for t in typed[:5]),
        "a;'=1",
        "a\n'=1",
        "a-b=c",
    ]


@pytest.mark.parametrize("typed", ["\n=1", "a;\n=1", "a\t\t+1", "a\r\n\r\n@x", 'a; "=1'])
def test_no_cell_is_a_formula_whatever_the_spreadsheet_splits_on(exported, typed):
    [cell] = exported(("mel",), [[1.0]], {"lesion_id": [typed]})["lesion_id"]
    assert cell.replace("'", "") == typed
    assert not any(
        piece.lstrip(' "').startswith(tuple("=+-@")) for piece in re.split("[;\t\r\n]", cell)
    )


@pytest.mark.parametrize(
    ("name", "message"), [("results/flat.csv", "Name a file outside"), ("flat.xlsx", "end in .csv")]
)
def test_a_file_that_would_not_open_or_would_spoil_the_results_is_refused(tmp_path, name, message):
    results = write_answers(tmp_path / "results", HAM, [RISING])
    with pytest.raises(UserError, match=message):
        dermray.export(results, tmp_path / name)
    assert len(pd.read_parquet(results)) == 1


def test_a_2018_submission_has_the_challenges_columns_as_floats(exported):
    stored = {"status": ["ok", "error"]}
    table = exported(HAM, [RISING, [np.nan] * 7], stored, format="isic").set_index("image")
    assert table.columns.tolist() == ["MEL", "NV", "BCC", "AKIEC", "BKL", "DF", "VASC"]
    assert table.loc["ISIC_0000000"].tolist() == pytest.approx(np.array([5, 6, 2, 1, 3, 4, 7]) / 28)
    assert table.loc["ISIC_0000001"].tolist() == pytest.approx([1 / 7] * 7)


def test_unk_rises_with_novelty_and_wins_just_for_unfamiliar_images(exported):
    stored = {"novelty": [0.2, 1.0, 1.001, 3.0]}
    table = exported(HAM, [RISING] * 4, stored, format="isic", year=2019).set_index("image")
    assert table.idxmax(axis=1).tolist() == ["VASC", "VASC", "UNK", "UNK"]
    assert (table["UNK"].diff()[1:] > 0).all()
    assert table.sum(axis=1).tolist() == pytest.approx([1] * 4)
    assert (table["AK"] > 0).all()
    assert (table.dtypes == "float64").all()  # SCC too, which is all zeros


def test_scc_beside_akiec_counts_as_akiec_in_2018_and_that_is_said(exported, capsys):
    table = exported(("akiec", "nv", "scc"), [[0.25, 0.25, 0.5]], format="isic")
    assert (table["AKIEC"][0], "SCC" in table) == (0.75, False)
    assert "the model's scc counts as AKIEC" in capsys.readouterr().err


def test_a_models_own_unk_is_used_and_chooses_the_year(exported):
    table = exported(("nevus", "UNK"), [[0.75, 0.25]], {"novelty": [5.0]}, format="isic")
    assert (table["NV"][0], table["UNK"][0], table["SCC"][0]) == (0.75, 0.25, 0)


@pytest.mark.parametrize(
    ("classes", "options", "message"),
    [
        (("mel",), {"format": "isic"}, "a/x.jpg and b/x.jpg have one name"),
        (("eczema",), {"format": "isic"}, "none of the classes of ISIC 2018"),
        (("mel",), {"format": "isic", "year": 2020}, "2018 or 2019"),
        (("benign",), {"format": "milk10k"}, "must fit one of MILK10k's.*It has benign"),
        (("mel",), {"format": "milk10k"}, "a/x.jpg has no lesion id"),
        (("mel",), {"format": "isic", "per": "lesion"}, "cannot be written with --per lesion"),
        (("mel",), {"where": "path=b/*", "format": "onnx"}, "takes no --where"),
        (("mel",), {"year": 2018}, "goes with --format isic"),
    ],
)
def test_mistakes_are_explained(exported, classes, options, message):
    stored = {"path": ["a/x.jpg", "b/x.jpg"], "image_id": ["x", "x"]}
    with pytest.raises(UserError, match=message):
        exported(classes, [[1.0], [1.0]], stored, **options)


@pytest.mark.slow
def test_the_command_replaces_its_own_file_but_not_an_edited_one(tmp_path):
    results, out = write_answers(tmp_path / "results", HAM, [RISING]), tmp_path / "out.csv"
    assert run_dermray("export", results, "--out", out).returncode == 0
    assert run_dermray("export", results, "--format", "isic", "--out", out).returncode == 0
    assert out.read_text().startswith("image,MEL,")
    out.write_text("my notes")
    assert run_dermray("export", results, "--out", out).returncode == 2
    assert out.read_text() == "my notes"


def test_a_row_for_each_lesion_holds_the_mean_of_its_chosen_photos(exported):
    stored = {
        "lesion_id": ["=A", "=A", "=A", "B", "=A"],
        "status": ["ok", "ok", "error", "error", "ok"],
        "age": [50, 50, 50, 50, 90],
        "tag_scores": {"veil": [0.9, 0.3, np.nan, np.nan, 0]},
    }
    probabilities = [[0.25, 0.75], [1, 0], [np.nan] * 2, [np.nan] * 2, [0, 1]]
    table = exported(("mel", "nv"), probabilities, stored, per="lesion", where="age<90")
    first, second = table.to_dict("records")
    assert (first["lesion_id"], first["prob_mel"], first["errors"]) == ("'=A", 0.625, 1)
    assert (second["photos"], np.isnan(second["malignancy"])) == (1, True)


def test_a_lesions_row_has_its_label_malignancy_and_tags(exported):
    stored = {"lesion_id": ["A", "A"], "tag_scores": {"veil": [0.9, 0.3]}}
    [row] = exported(("mel", "nv"), [[0.25, 0.75], [1, 0]], stored, per="lesion").to_dict("records")
    assert (row["label"], row["malignancy"], row["tags"]) == ("mel", 0.625, "veil")
    assert row["paths"] == "ISIC_0000000.jpg|ISIC_0000001.jpg"


def test_rows_stored_without_malignancy_get_it(exported):
    assert exported(("mel", "bcc", "nv"), [[0.25, 0.5, 0.25]])["malignancy"][0] == 0.75


def test_milk10k_says_how_it_maps_classes(exported, capsys):
    classes, stored = ("eczema", "psoriasis", "scc"), {"lesion_id": ["IL_1"]}
    table = exported(classes, [[0.25, 0.5, 0.25]], stored, format="milk10k")
    assert (table["INF"][0], table["SCCKA"][0], table["MEL"][0]) == (0.75, 0.25, 0)
    assert "INF is the model's eczema + psoriasis" in capsys.readouterr().err
