"""The GPU's way of scoring. Where there is no GPU, the CPU device stands in for it."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pytest

import dermray
from dermray import feeders
from dermray.datasets.synthetic import draw_lesion
from dermray.feeders import Scorer
from dermray.images.sources import open_sources
from dermray.model.folder import open_model
from dermray.model.predictor import Predictor
from dermray.model.runtimes import Backend, local_device
from dermray.model.spec import StoppingRule
from dermray.pipelines.scoring.changes import with_metadata
from dermray.shards import ShardScorer
from tests.serving.conftest import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]


@pytest.fixture(scope="module")
def shard(lesions, tmp_path_factory):
    """Twenty photos, three of other shapes (one too long for the device), and a damaged file."""
    folder = tmp_path_factory.mktemp("photos")
    for photo in sorted((lesions / "images").iterdir())[:20]:
        shutil.copy(photo, folder)
    for size in [(140, 90), (70, 200), (2100, 70)]:
        draw_lesion("nevus", 0, size=size).save(folder / f"{size[0]}.png")
    (folder / "cut.jpg").write_bytes(photo.read_bytes()[:900])
    with open_sources([folder]) as images:
        yield with_metadata(images, dermray.Tables())


@pytest.fixture
def fed(monkeypatch):
    """Makes scorers that have two feeders from their tenth image on."""
    monkeypatch.setattr(feeders, "_WORTH_FEEDERS", 10)

    def scorer(model, *settings):
        predictor = Predictor(open_model(model), Backend("torch", local_device(), "fp32"))
        for runtime in predictor.runtimes:
            runtime.renders_on_device, runtime.capacity = True, 24
        return closing(Scorer(predictor, *settings, cores=2))

    return scorer


def feeders_of(pid=None):
    children = psutil.Process(pid).children()
    return [c for c in children if is_alive(c) and "dermray.feeders" in c.cmdline()]


def is_alive(process):
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def assert_same_rows(got, expected):
    for name in ["path", "status", "error", "sha256", "label", "views", "thumbnail", "split"]:
        assert got[name] == expected[name], name
    for name in ["embedding", *(name for name in got.column_names if name.startswith("prob_"))]:
        ours, theirs = (np.array(rows[name].drop_null().to_pylist()) for rows in (got, expected))
        assert ours == pytest.approx(theirs, abs=0.005), name


def test_an_ensemble_gives_the_rows_and_heat_maps_of_one_process(fed, tiny_model, shard):
    model = open_model(tiny_model)
    [member] = model.spec.members
    plain = member.backbone.model_copy(update={"color_constancy": False})
    changes = {
        "members": (member, member.model_copy(update={"backbone": plain})),
        "stopping": StoppingRule(label_margin=4, tag_margin=0),
    }
    model = replace(model, spec=model.spec.model_copy(update=changes))
    expected = ShardScorer(Predictor(model, Backend("torch", "cpu", "fp32")), "auto", True)(shard)
    assert expected["status"].to_pylist().count("error") == 1
    assert len(expected["views"].drop_null().unique()) > 1
    with fed(model, "auto", True) as scorer:
        got = pa.concat_tables(scorer.map([shard[:2], shard[2:21], shard[21:], shard[:0]]))
        assert len(feeders_of()) == 2
    assert not feeders_of()
    assert_same_rows(got, expected)
    for ours, theirs in zip(got["heat"].drop_null(), expected["heat"].drop_null(), strict=True):
        maps = [np.load(pa.BufferReader(file.as_py())) for file in (ours, theirs)]
        assert np.abs(maps[0] - maps[1]).max() < 0.02


def test_score_uses_feeders_and_ends_them(fed, tiny_model, lesions, tmp_path, monkeypatch):
    def as_on_a_gpu(model, backend):
        predictor = Predictor(model, backend)
        predictor.runtimes[0].renders_on_device = True
        return predictor

    monkeypatch.setattr("dermray.pipelines.scoring.score.Predictor", as_on_a_gpu)
    monkeypatch.setattr(feeders, "usable_cores", lambda: 2)
    monkeypatch.setattr(ShardScorer, "__call__", None)  # in this process only
    options = {"views": 1, "runtime": "torch", "engine": "local"}
    summary = dermray.score(lesions / "images", tiny_model, tmp_path / "results", **options)
    assert (summary.scored, summary.errors) == (120, 0)
    assert not feeders_of()


def test_a_small_job_starts_no_feeder(fed, tiny_model, shard):
    with fed(tiny_model, 2) as scorer:
        assert len(scorer(shard[:9])) == 9
        assert not feeders_of()


def test_faults_cost_no_rows_or_are_raised(fed, tiny_model, shard):
    with fed(tiny_model, 2) as scorer:
        expected = scorer(shard)
        [runtime] = scorer._predictor.runtimes
        network, victims = runtime.network, []

        def kill_while_they_wait(views):
            while victims:
                victims.pop().kill()
            return network(views)

        victims += feeders_of()
        runtime.network = kill_while_they_wait
        assert_same_rows(scorer(shard), expected)
        assert not victims

        runtime.network = lambda views: 1 / 0
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            scorer(shard[:3])

        runtime.network = lambda views: [feeder.kill() for feeder in feeders_of()]
        with pytest.raises(dermray.UserError, match=r"kept dying on the images from 140\.png"):
            scorer(shard[:3])


SCRIPT = """
import os, pickle, sys
from dermray import feeders, load
print("started", flush=True)
feeders._WORTH_FEEDERS = 1
predictor = load(sys.argv[1], runtime="torch")
[runtime] = predictor.runtimes
runtime.renders_on_device = True
scorer, shard = feeders.Scorer(predictor, 1, cores=2), pickle.load(sys.stdin.buffer)
scorer(shard[:1])
runtime.network = lambda views: (os.write(1, b"busy\\n"), sys.stdin.read())
scorer(shard[:1])
"""


def test_a_script_runs_once_and_leaves_nothing_when_it_is_killed(tiny_model, shard, tmp_path):
    (script := tmp_path / "unguarded.py").write_text(SCRIPT)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, script, tiny_model], env=environment, **pipes) as job:
        pickle.dump(shard, job.stdin)
        job.stdin.flush()
        lines = [job.stdout.readline(), job.stdout.readline()]
        family, fed_by = psutil.Process(job.pid).children(recursive=True), feeders_of(job.pid)
        mapped = [Path(f"/proc/{feeder.pid}/maps").read_text() for feeder in fed_by]
        job.send_signal(signal.SIGKILL)
        assert lines == [b"started\n", b"busy\n"]
        assert len(fed_by) == 2
        assert not any("/dev/shm" in maps for maps in mapped)
        wait_until(lambda: not any(map(is_alive, family)))
        assert job.stdout.read() == b""
