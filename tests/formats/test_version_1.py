"""A MODEL, RESULTS and INDEX as release 0.1 wrote them. Never write them again: migrate."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import dermray
from dermray.model.folder import open_model
from dermray.results import open_results

STORED = Path(__file__).with_name("version_1")
RECORDED = json.loads((STORED / "answers.json").read_text())
PHOTO = STORED / "images" / RECORDED["image"]


@pytest.mark.parametrize("runtime", ["openvino", "torch"])
def test_the_model_gives_its_recorded_answer(runtime):
    predictor = dermray.load(STORED / "model", runtime=runtime, precision="fp32")
    answer = predictor.predict(PHOTO, RECORDED["metadata"])
    assert (answer.model, answer.tags) == (RECORDED["model"], RECORDED["tags"])
    assert answer.probabilities == pytest.approx(RECORDED["probabilities"], abs=1e-3)
    assert answer.embedding == pytest.approx(RECORDED["embedding"], abs=1e-3)
    assert answer.novelty == pytest.approx(RECORDED["novelty"], rel=0.01)


def test_the_results_open_whole_and_take_new_rows(tmp_path):
    results = open_results(STORED / "results")
    assert len(results.read(results.schema.names)) == 6
    copy = shutil.copytree(STORED / "results", tmp_path / "results")
    shutil.copy(PHOTO, tmp_path / "new.jpg")
    assert dermray.score(tmp_path / "new.jpg", STORED / "model", copy).scored == 1
    rows = pd.read_parquet(copy).set_index("path")
    assert len(rows) == 7
    assert rows.loc[PHOTO.name, "prob_nevus"] == pytest.approx(RECORDED["probabilities"]["nevus"])


def test_the_index_finds_its_recorded_neighbours():
    index = dermray.open_index(STORED / "index")
    (found,) = index.search([RECORDED["embedding"]], k=3)
    assert [[case.image_id, case.label] for case in found] == RECORDED["neighbors"]
    assert index.thumbnail(found[0]).startswith(b"\xff\xd8")
    fingerprint = open_model(STORED / "model").spec.embedding_fingerprint
    assert (
        index.model.spec.embedding_fingerprint == fingerprint == RECORDED["embedding_fingerprint"]
    )
