"""From photos to neighbours, with a trained model and the command line."""

import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from typer.testing import CliRunner

import dermray
from dermray.__main__ import app
from tests.retrieval.archive import Archive

pytestmark = pytest.mark.slow


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def index(lesions, tiny_results, tmp_path_factory):
    out = tmp_path_factory.mktemp("index")
    run("index", "build", tiny_results, "--labels", lesions / "labels.csv", "--out", out)
    return out


@pytest.fixture(scope="module")
def photos(lesions):
    return sorted((lesions / "images").iterdir())[:3]


def test_search_finds_the_nearest_stored_embeddings_of_other_patients(index, tiny_results, photos):
    rows = pd.read_parquet(tiny_results).set_index("image_id")
    vectors = np.stack(rows["embedding"])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    predictor = dermray.load(dermray.open_index(index).model, precision="fp32")
    answers = dermray.search(photos, index, 3, predictor=predictor)
    for photo, similar in zip(photos, answers, strict=True):
        ranked = rows.assign(gap=1 - vectors @ vectors[rows.index.get_loc(photo.stem)])
        others = ranked[ranked["patient_id"] != rows["patient_id"][photo.stem]]
        expected = others.sort_values("gap").drop_duplicates("lesion_id")[:3]
        assert [case.image_id for case in similar.neighbors] == expected.index.tolist()
        assert [c.distance for c in similar.neighbors] == pytest.approx(
            expected["gap"].tolist(), abs=1e-5
        )


def test_the_command_prints_json_and_draws_the_neighbours(index, photos, tmp_path):
    options = ["--index", index, "-k", 7, "--where", "sex=female"]
    answer = json.loads(run("search", photos[0], *options, "--json", "--out", tmp_path / "a.png"))
    assert [case["sex"] for case in answer["neighbors"]] == ["female"] * 7
    assert sum(answer["vote"]["counts"].values()) == 7
    first_cell = Image.open(tmp_path / "a.png").crop((16, 16, 216, 166))
    gap = np.asarray(first_cell, float) - np.asarray(Image.open(photos[0]).resize((200, 150)))
    assert np.abs(gap).mean() < 3
    table = run("search", photos[0], *options)
    assert all(case["image_id"] in table for case in answer["neighbors"])


def test_a_predictor_of_another_model_is_refused(tiny_model, photos, tmp_path):
    archive = Archive(tmp_path).score(["a"], np.ones((1, 8)))
    dermray.build_index(archive.results, tmp_path / "index")
    with pytest.raises(dermray.UserError, match="another model"):
        dermray.search(photos[0], tmp_path / "index", predictor=dermray.load(tiny_model))


def test_add_and_remove_from_the_command_line(tmp_path):
    archive = Archive(tmp_path).score(["a", "b"], np.eye(2, 8), patient_id=["p", "q"])
    run("index", "build", archive.results, "--out", tmp_path / "index")
    run("index", "remove", tmp_path / "index", "--patient", "p")
    run("index", "add", tmp_path / "index", archive.score(["c"], np.ones((1, 8))).results)
    assert dermray.open_index(tmp_path / "index").records["image_id"].to_pylist() == ["b", "c"]
