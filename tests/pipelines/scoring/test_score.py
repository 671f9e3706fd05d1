import json
import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pandas as pd
import psutil
import pyarrow
import pytest
from prometheus_client.parser import text_string_to_metric_families

import dermray
from dermray.errors import OutageError, StorageError
from dermray.images import decoders
from dermray.images.sources import ImageFile
from dermray.results import open_results
from tests.conftest import run_dermray

pytestmark = pytest.mark.slow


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
    monkeypatch.undo()
    assert score(views=2).scored == 6  # without rows, the folder is bound to no options


def test_a_second_run_scores_only_what_changed(archive, score, tmp_path):
    assert (score().scored, score().scored) == (6, 0)
    shutil.copy(archive / "drawn_0001_0.jpg", archive / "new.jpg")
    shutil.copy(archive / "drawn_0002_0.jpg", archive / "drawn_0000_0.jpg")
    assert score().scored == 2
    rows = stored(tmp_path / "out")
    assert (len(rows), rows.loc["drawn_0000_0.jpg", "label"]) == (7, "vascular lesion")


def test_a_file_rewritten_at_the_same_size_is_scored_again(archive, score):
    score()
    os.utime(archive / "drawn_0000_0.jpg", (1, 1))
    assert score().scored == 1


def test_rows_replaced_over_several_commits_stay_single(archive, score, tmp_path, monkeypatch):
    score()
    monkeypatch.setattr(
        "dermray.pipelines.scoring.score._shards", lambda rows, *_: [*rows.to_batches(1)]
    )
    monkeypatch.setattr("dermray.pipelines.scoring.score._COMMIT_SECONDS", -1)
    for night in (1, 2):  # from one part, then from several
        for photo in archive.iterdir():
            os.utime(photo, (night, night))
        assert (score().scored, len(stored(tmp_path / "out"))) == (6, 6)


def test_the_members_of_a_damaged_archive_are_not_pruned(archive, score, tmp_path):
    with zipfile.ZipFile(archive / "visit.zip", "w") as packed:
        packed.write(archive / "drawn_0000_0.jpg", "inside.jpg")
    score()
    os.truncate(archive / "visit.zip", 100)
    assert (score(prune=True).vanished, score().errors) == (0, 1)
    assert stored(tmp_path / "out").loc["visit.zip/inside.jpg", "status"] == "ok"


def test_changed_metadata_is_rescored_and_absent_metadata_is_kept(score, tmp_path):
    table = tmp_path / "metadata.csv"
    table.write_text("image,age\ndrawn_0000_0,30\ndrawn_0000_1,40\ndrawn_0001_0,50\n")
    score(metadata=table)
    table.write_text("image,age\ndrawn_0000_0,35\ndrawn_0001_0,50\n")
    assert (score(metadata=table).scored, score().scored) == (1, 0)
    assert stored(tmp_path / "out")["age"].tolist()[:3] == [35, 40, 50]


def test_each_table_changes_only_its_own_fields_of_its_own_images(score, tmp_path):
    ages, sexes = tmp_path / "ages.csv", tmp_path / "sexes.csv"
    ages.write_text("image,age\ndrawn_0000_0,30\ndrawn_0000_1,40\ndrawn_0001_0,50\n")
    sexes.write_text("image,sex,patient_id\ndrawn_0000_0,F,p1\ndrawn_0000_1,M,p2\n")
    score(metadata=[ages, sexes])
    ages.write_text("image,age\ndrawn_0000_1,\ndrawn_0001_0,50\n")
    assert (score(metadata=[ages, sexes]).scored, score(metadata=ages).scored) == (1, 0)
    rows = stored(tmp_path / "out")[["age", "sex", "patient_id"]].head(2)
    assert rows.fillna({"age": -1}).to_numpy().tolist() == [
        [30, "female", "p1"],
        [-1, "male", "p2"],
    ]


def test_a_machine_without_the_stored_precision_takes_fp32_and_records_it(
    archive, score, tmp_path, monkeypatch, capsys
):
    def add_a_photo(name, offered):
        monkeypatch.setattr("dermray.model.runtimes.torch.cpu_precisions", lambda: offered)
        shutil.copy(archive / "drawn_0001_0.jpg", archive / name)
        score(precision="auto", runtime="torch")

    monkeypatch.setattr("dermray.model.runtimes.local_device", lambda: "cpu")
    add_a_photo("x.jpg", ["fp16", "bf16", "fp32"])
    add_a_photo("y.jpg", ["bf16", "fp32"])
    add_a_photo("z.jpg", ["bf16", "fp16", "fp32"])
    rows = open_results(tmp_path / "out").read(["path", "precision"]).sort_by("path")
    assert rows["precision"].to_pylist()[-3:] == ["fp16", "fp32", "fp16"]
    assert "At fp32, on machines without fp16: 1 image" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_with_nothing_to_do_loads_no_runtime_and_joins_no_cluster(
    archive, score, tiny_model, tmp_path
):
    score()
    rerun = (
        "import sys, dermray; assert not dermray.score(*sys.argv[1:], views=1).scored;"
        "print(sys.modules.keys() & {'openvino', 'ray', 'torch'})"
    )
    # Ray refuses this kind of address without trying it.
    environment = os.environ | {"RAY_ADDRESS": "http://127.0.0.1:9"}
    command = [sys.executable, "-c", rerun, archive, tiny_model, tmp_path / "out"]
    assert subprocess.check_output(command, env=environment, text=True) == "set()\n"


def test_results_of_an_earlier_starter_are_refused_with_the_way_out(archive, tmp_path):
    out = shutil.copytree(Path(__file__).parents[2] / "formats/version_1/results", tmp_path / "out")
    manifest = json.loads((out / "_manifest.json").read_text()) | {"model_name": "starter"}
    (out / "_manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(dermray.UserError, match=r"an earlier version of starter.*new --out"):
        dermray.score(archive, "starter", out)
    assert len(open_results(out)) == 6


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
    monkeypatch.setattr("dermray.results.writer._MAX_SMALL_PARTS", 3)
    for night in range(8):
        shutil.copy(archive / "drawn_0001_0.jpg", archive / f"night_{night}.jpg")
        os.utime(archive / f"night_{night // 2}.jpg", (night, night))
        score()
    assert len(stored(tmp_path / "out")) == 14
    assert len(list((tmp_path / "out").glob("*.parquet"))) <= 4


@pytest.mark.slow
def test_source_model_and_results_may_all_be_on_s3(archive, tiny_model, s3):
    from dermray.model.folder import open_model
    from dermray.storage.locations import Location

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
    (archive / "tonights-only.jpg").touch()
    assert [run_dermray(*arguments).returncode for _ in range(2)] == [3, 0]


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
        "from dermray.pipelines.scoring import score as s;"
        "s._COMMIT_SECONDS = 0; s._SHARD_SECONDS = 0.02;"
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
