import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pandas as pd
import psutil
import pyarrow
import pytest
from prometheus_client.parser import text_string_to_metric_families

import dermray
from dermray import results as results_module
from dermray.data import decoders
from dermray.data.sources import ImageFile
from dermray.errors import OutageError, StorageError
from dermray.results import open_results
from tests.conftest import run_dermray


@pytest.fixture
def archive(lesions, tmp_path):
    (tmp_path / "archive").mkdir()
    for photo in sorted((lesions / "images").iterdir())[:6]:
        shutil.copy(photo, tmp_path / "archive")
    return tmp_path / "archive"


@pytest.fixture
def score(archive, tiny_model, tmp_path):
    def run(**options):
        options = {"views": 1, "precision": "fp32"} | options
        return dermray.score(archive, tiny_model, tmp_path / "out", **options)

    return run


def stored(folder):
    rows = pd.read_parquet(folder).set_index("path").sort_index()
    assert rows.index.is_unique
    return rows


def test_results_hold_the_predictors_answer_and_the_models_split(lesions, tiny_model, tiny_results):
    rows = stored(tiny_results)
    row = rows.loc["drawn_0004_1.jpg"]
    expected = dermray.load(tiny_model, precision="fp32").predict(
        lesions / "images" / row.name, row[["age", "sex", "site"]].to_dict()
    )
    assert (row.label, row.lesion_id, row.status) == ("melanoma", "lesion_0004", "ok")
    assert row.prob_nevus == pytest.approx(expected.probabilities["nevus"])
    assert row.embedding == pytest.approx(expected.embedding)
    assert rows["split"].value_counts().to_dict() == {"train": 84, "validation": 18, "test": 18}
    assert (rows.groupby("lesion_id")["split"].nunique() == 1).all()


def test_an_unreadable_file_costs_only_its_own_row(archive, score, tmp_path):
    (archive / "broken.jpg").write_bytes(b"not a picture")
    assert (score().errors, score().scored) == (1, 0)
    rows = stored(tmp_path / "out")
    assert rows["status"].tolist() == ["error"] + ["ok"] * 6
    assert rows.loc["broken.jpg", ["label", "embedding", "prob_nevus"]].isna().all()


POISON = """
import ctypes, os, time
from PIL import Image
honest = Image.open
def poisoned(file, *arguments, **options):
    if file.getvalue() == b"crash":
        ctypes.string_at(0)
    if file.getvalue() == b"hang":
        time.sleep(600)
    if file.getvalue() == b"greedy":
        os.kill(os.getpid(), 9)
    return honest(file, *arguments, **options)
Image.open = poisoned
"""


@pytest.mark.slow
def test_a_file_that_crashes_or_hangs_the_decoder_becomes_an_error_row(
    archive, score, tmp_path, monkeypatch
):
    (tmp_path / "sitecustomize.py").write_text(POISON)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(decoders, "PATIENCE_SECONDS", 2)
    for fate in ("crash", "hang", "greedy"):
        (archive / f"{fate}.jpg").write_text(fate)
    score()
    assert stored(tmp_path / "out")["error"].dropna().to_dict() == {
        "crash.jpg": "the file crashes the decoder",
        "greedy.jpg": "the decoder was killed, most likely for want of memory",
        "hang.jpg": "the file hangs the decoder",
    }
    assert score().scored == 1  # memory may be free the next time


def test_a_run_leaves_its_summary_as_json_and_as_gauges(archive, score, tmp_path):
    (archive / "empty.jpg").touch()
    for scored in (7, 0):
        score(prometheus=tmp_path / "run.prom")
        summary = json.loads((tmp_path / "out/_summary.json").read_text())
        assert (summary["images"], summary["scored"], summary["errors"]) == (7, scored, 1)
        assert ("writing" in summary["stage_seconds"]) == bool(scored)
        assert summary["versions"]["pyarrow"] == pyarrow.__version__
        families = text_string_to_metric_families((tmp_path / "run.prom").read_text())
        gauges = {family.name: family.samples[0].value for family in families}
        assert gauges["dermray_score_scored_images"] == scored


def test_an_outage_stops_the_run_and_blames_no_image(score, tmp_path, monkeypatch):
    def fail(_):
        raise OutageError("Cannot reach the store.")

    monkeypatch.setattr(ImageFile, "read", fail)
    with pytest.raises(dermray.UserError, match="Cannot reach the store"):
        score()
    assert len(open_results(tmp_path / "out")) == 0


def test_a_second_run_scores_only_what_changed(archive, score, tmp_path):
    assert (score().scored, score().scored) == (6, 0)
    shutil.copy(archive / "drawn_0001_0.jpg", archive / "new.jpg")
    shutil.copy(archive / "drawn_0002_0.jpg", archive / "drawn_0000_0.jpg")
    assert score().scored == 2
    rows = stored(tmp_path / "out")
    assert (len(rows), rows.loc["drawn_0000_0.jpg", "label"]) == (7, "vascular lesion")


def test_changed_metadata_is_rescored_and_absent_metadata_is_kept(score, tmp_path):
    table = tmp_path / "metadata.csv"
    table.write_text("image,age\ndrawn_0000_0,30\ndrawn_0000_1,40\ndrawn_0001_0,50\n")
    score(metadata=table)
    table.write_text("image,age\ndrawn_0000_0,35\ndrawn_0001_0,50\n")
    assert (score(metadata=table).scored, score().scored) == (1, 0)
    assert stored(tmp_path / "out")["age"].tolist()[:3] == [35, 40, 50]


def test_a_passing_fault_is_tried_again(score, monkeypatch):
    def fail(_):
        raise StorageError("The store is busy.")

    with monkeypatch.context() as patch:
        patch.setattr(ImageFile, "read", fail)
        assert score().errors == 6
    assert (score().errors, score().scored) == (0, 0)


def test_vanished_images_stay_until_pruned_and_an_empty_source_prunes_nothing(
    archive, score, tmp_path
):
    score()
    (archive / "drawn_0000_0.jpg").unlink()
    assert (score().vanished, len(stored(tmp_path / "out"))) == (1, 6)
    assert (score(prune=True).vanished, len(stored(tmp_path / "out"))) == (1, 5)
    for photo in archive.iterdir():
        photo.unlink()
    with pytest.raises(dermray.UserError, match="holds no images"):
        score(prune=True)
    assert len(stored(tmp_path / "out")) == 5


def test_other_options_and_foreign_folders_are_refused(archive, score, tiny_model):
    score()
    with pytest.raises(dermray.UserError, match=r"scored with --views 1.*new --out"):
        score(views=2)
    with pytest.raises(dermray.UserError, match="did not write"):
        dermray.score(archive, tiny_model, archive)


def test_many_small_runs_leave_few_files_and_one_row_each(archive, score, tmp_path, monkeypatch):
    monkeypatch.setattr(results_module, "_MAX_SMALL_PARTS", 3)
    for night in range(8):
        shutil.copy(archive / "drawn_0001_0.jpg", archive / f"night_{night}.jpg")
        os.utime(archive / f"night_{night // 2}.jpg", (night, night))
        score()
    assert len(stored(tmp_path / "out")) == 14
    assert len(list((tmp_path / "out").glob("*.parquet"))) <= 4


@pytest.mark.slow
def test_source_model_and_results_may_all_be_on_s3(archive, tiny_model, s3):
    from dermray.model.folder import open_model
    from dermray.storage import Location

    for photo in archive.iterdir():
        Location.of(f"{s3}/photos/{photo.name}").upload(photo)
    open_model(tiny_model).save(Location.of(f"{s3}/model"))
    runs = [dermray.score(f"{s3}/photos", f"{s3}/model", f"{s3}/out") for _ in range(2)]
    assert [run.scored for run in runs] == [6, 0]
    assert open_results(f"{s3}/out").read(["label"])["label"][0].as_py() == "nevus"


@pytest.mark.slow
def test_the_exit_status_tells_a_mistake_from_a_bad_archive(archive, tiny_model, tmp_path):
    mistake = run_dermray("score", "absent", "--model", tiny_model, "--out", tmp_path / "out")
    assert (mistake.returncode, "Traceback" in mistake.stderr) == (2, False)
    (archive / "empty.jpg").touch()
    arguments = "score", archive, "--model", tiny_model, "--out", tmp_path / "out"
    assert run_dermray(*arguments).returncode == 0
    assert run_dermray(*arguments, "--max-errors", "0.1").returncode == 3


@pytest.mark.ray
@pytest.mark.skipif(not shutil.which("taskset"), reason="needs taskset")
def test_a_killed_run_on_one_cpu_resumes_to_the_local_answers(
    lesions, tiny_model, tiny_results, tmp_path
):
    out, cpu = tmp_path / "out", str(min(os.sched_getaffinity(0)))
    arguments = [
        "score",
        lesions / "images",
        "--model",
        tiny_model,
        "--out",
        out,
        "--engine",
        "ray",
    ]
    arguments += ["--metadata", lesions / "labels.csv", "--precision", "fp32"]
    eager = (
        "from dermray.pipelines import score as s; s._COMMIT_SECONDS = 0; s._SHARD_SECONDS = 0.02;"
        "from dermray.__main__ import main; main()"
    )
    run = psutil.Popen(["taskset", "-c", cpu, sys.executable, "-c", eager, *arguments])
    while not (out.exists() and len(list(out.glob("*.parquet"))) > 1):
        assert run.poll() is None
        time.sleep(0.01)
    family = run.children(recursive=True)
    run.send_signal(signal.SIGKILL)
    run.wait()
    assert 0 < len(open_results(out)) < 120

    subprocess.run(["taskset", "-c", cpu, sys.executable, "-m", "dermray", *arguments], check=True)
    pd.testing.assert_frame_equal(stored(out), stored(tiny_results), atol=1e-5)
    # Ray's two agents spend a minute trying to report the death before they follow.
    _, alive = psutil.wait_procs(family, timeout=180)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
