"""A MODEL, RESULTS and INDEX as release 0.1 wrote them. Never write them again: migrate."""

import json
import shutil
from hashlib import sha256
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest

import dermray
from dermray.datasets.synthetic import draw_lesion
from dermray.model.folder import open_model
from dermray.pipelines.evaluation.cases import cases_with_truth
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


def test_updated_results_have_one_schema_in_every_part(tmp_path):
    copy = shutil.copytree(STORED / "results", tmp_path / "results")
    draw_lesion("melanoma", 7).save(new := tmp_path / "new.jpg")
    dermray.score(new, STORED / "model", copy)
    first, *others = map(pq.read_schema, copy.glob("*.parquet"))
    assert "outline" in first.names
    assert all(schema == first for schema in others)
    assert open_results(copy).manifest.version == 2


def test_another_folder_may_not_overwrite_the_stored_rows(tmp_path):
    copy = shutil.copytree(STORED / "results", tmp_path / "results")
    (tmp_path / "other").mkdir()
    draw_lesion("melanoma", 7).save(tmp_path / "other" / PHOTO.name)
    with pytest.raises(dermray.UserError, match="of another source"):
        dermray.score(tmp_path / "other", STORED / "model", copy)


def test_both_are_erased_from_without_their_model(tmp_path):
    folders = [shutil.copytree(STORED / name, tmp_path / name) for name in ("results", "index")]
    summary = dermray.erase(folders, images=PHOTO.stem)
    assert (list(summary.removed.values()), summary.source_files) == ([1, 1], [PHOTO.name])
    assert (len(pd.read_parquet(folders[0])), len(dermray.open_index(folders[1]))) == (5, 5)
    assert dermray.score(PHOTO, STORED / "model", folders[0]).erased == 1


def test_an_id_that_was_erased_with_its_zeros_stays_erased_without_them(tmp_path):
    results, index = (shutil.copytree(STORED / n, tmp_path / n) for n in ("results", "index"))
    erased = index / f"erased-dr{'0' * 22}.txt"
    manifest = json.loads((index / "_manifest.json").read_text()) | {"erased_file": erased.name}
    (index / "_manifest.json").write_text(json.dumps(manifest))
    erased.touch()
    with pytest.raises(dermray.UserError, match="missing or damaged"):
        dermray.add_to_index(index, results)
    erased.write_text(sha256(b"('patient', '00482')").hexdigest()[:24])
    for number in (7, 8):  # before the index is of version 2, and after
        draw_lesion("melanoma", number).save(new := tmp_path / f"new{number}.jpg")
        (table := tmp_path / "ids.csv").write_text(f"image,patient_id\n{new.name},482\n")
        dermray.score(new, STORED / "model", results, metadata=table)
        assert dermray.add_to_index(index, results).cases == 6


def test_results_of_the_first_starter_are_evaluated_with_its_own_split(tmp_path):
    copy = shutil.copytree(STORED / "results", tmp_path / "results")
    manifest = json.loads((copy / "_manifest.json").read_text()) | {"model_name": "starter"}
    split = "55857024ace4cee5af9dcb495fb5acc3f860a08403d095e4bc893a7e4fe35ae3"
    manifest["model"]["split_sha256"] = split
    (copy / "_manifest.json").write_text(json.dumps(manifest))
    rows = pd.read_parquet(copy)[["path", "label"]].assign(patient_id=list("abcdef"))
    rows.to_csv(table := tmp_path / "truth.csv", index=False)
    results = open_results(copy)
    assert not cases_with_truth(results, dermray.Tables(labels=table), [], [])["_seen"].any()


def test_stored_rows_are_triaged_by_the_sum_of_their_malignant_classes():
    rows = pd.read_parquet(STORED / "results").set_index("path")
    found = dermray.triage(STORED / "results")
    lesions = pd.concat([found.ranked, found.unjudged])
    assert {path for paths in lesions["paths"] for path in paths} == set(rows.index)
    for lesion in found.ranked.itertuples():
        own = rows.loc[lesion.paths].filter(regex="(?i)^prob_(mel|bcc|basal|akiec)").sum(axis=1)
        assert own.min() - 1e-6 <= lesion.malignancy <= own.max() + 1e-6
    assert len(found.ranked)
