"""A MODEL, RESULTS and INDEX as release 0.1 wrote them. Never write them again: migrate."""

import json
import shutil
from hashlib import sha256
from pathlib import Path

import pandas as pd
import pytest

import dermray
from dermray.datasets.synthetic import draw_lesion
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
    grown = open_results(copy)
    assert grown.read(grown.schema.names)["precision"].to_pylist() == [None] * 6 + ["fp32"]
    rows = pd.read_parquet(copy).set_index("path")
    assert len(rows) == 7
    assert rows.loc[PHOTO.name, "prob_nevus"] == pytest.approx(RECORDED["probabilities"]["nevus"])


def test_a_stored_row_is_replaced_and_the_others_stay(tmp_path):
    copy = shutil.copytree(STORED / "results", tmp_path / "results")
    draw_lesion("melanoma", 7).save(changed := tmp_path / PHOTO.name)
    assert dermray.score(changed, STORED / "model", copy).scored == 1
    assert dermray.score(changed, STORED / "model", copy).scored == 0
    before, after = (
        {row["path"]: row for row in results.read(results.schema.names).to_pylist()}
        for results in map(open_results, (STORED / "results", copy))
    )
    assert after.pop(PHOTO.name)["sha256"] == sha256(changed.read_bytes()).hexdigest()
    del before[PHOTO.name]
    assert after == before


@pytest.mark.parametrize("rebuild", [False, True])
def test_the_index_takes_a_new_case_and_keeps_the_old(tmp_path, rebuild):
    results, index = (shutil.copytree(STORED / n, tmp_path / n) for n in ("results", "index"))
    draw_lesion("melanoma", 7).save(new := tmp_path / "new.jpg")
    dermray.score(new, STORED / "model", results)
    if rebuild:
        summary = dermray.build_index(results, index)
    else:
        summary = dermray.add_to_index(index, results)
    assert (summary.cases, summary.added, summary.removed) == (7, 7 if rebuild else 1, 0)
    opened, rows = dermray.open_index(index), pd.read_parquet(results).set_index("path")
    assert opened.search([rows.loc["new.jpg", "embedding"]], k=1)[0][0].image_id == "new"
    (found,) = opened.search([RECORDED["embedding"]], k=7)
    assert all(opened.thumbnail(case).startswith(b"\xff\xd8") for case in found)
    # A rebuild has only the tables that it is given.
    expected = [[name, None if rebuild else label] for name, label in RECORDED["neighbors"]]
    assert [[case.image_id, case.label] for case in found if case.image_id != "new"] == expected


def test_the_index_finds_its_recorded_neighbours():
    index = dermray.open_index(STORED / "index")
    (found,) = index.search([RECORDED["embedding"]], k=3)
    assert [[case.image_id, case.label] for case in found] == RECORDED["neighbors"]
    assert index.thumbnail(found[0]).startswith(b"\xff\xd8")
    fingerprint = open_model(STORED / "model").spec.embedding_fingerprint
    assert (
        index.model.spec.embedding_fingerprint == fingerprint == RECORDED["embedding_fingerprint"]
    )
