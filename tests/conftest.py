"""Drawn lesions and a tiny trained model, shared by all tests. Treat them as read-only."""

import fcntl
import logging
import os
import shutil
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest

import dermray
from dermray.cluster import ray_session
from dermray.console import messages_on_terminal
from dermray.datasets.synthetic import write_lesions
from tests.s3 import place, relay, s3  # noqa: F401
from tests.table_fixtures import join  # noqa: F401

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"
TINY = {
    "backbone": "test_resnet",
    "pretrained": False,
    "image_size": 64,
    "epochs": 8,
    "batch_size": 16,
    "learning_rate": 5e-3,
    "validation": 0.15,
    "test": 0.15,
    "min_site_images": 5,
    "color_constancy": True,
    "geometry": True,
}


def pytest_configure(config):
    if config.getoption("numprocesses", None):  # the workers inherit these
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers fill the cores already
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # for Ray Train, which sets its own
        os.environ.setdefault("RAY_worker_niceness", "0")  # or other tests would starve Ray's


def pytest_collection_modifyitems(items):
    """Start with the files that use Ray, so that no worker is left with a long one at the end."""
    long = {item.path for item in items if item.get_closest_marker("ray")}
    items.sort(key=lambda item: item.path not in long)


def pytest_terminal_summary(terminalreporter):
    """End by saying which tests did not run, and what each needs."""
    skipped = defaultdict(Counter)
    for report in terminalreporter.stats.get("skipped", []):
        skipped[report.longrepr[2].removeprefix("Skipped: ")][report.fspath] += 1
    if skipped:
        terminalreporter.section("tests that did not run", yellow=True)
    for reason, files in sorted(skipped.items()):
        terminalreporter.line(reason)
        for file, count in sorted(files.items()):
            terminalreporter.line(f"{count:6} in {file}")


@pytest.fixture(scope="session")
def built_once(tmp_path_factory):
    """`built_once(name, build)` is a folder that `build` has filled, once for all workers."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def folder_of(name, build):
        folder, done = root / name, root / f"{name}.done"
        with (root / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)  # of a worker that failed
                folder.mkdir()
                build(folder)
                done.touch()
        return folder

    return folder_of


@pytest.fixture(scope="session", autouse=True)
def _private_environment(built_once):
    with pytest.MonkeyPatch.context() as patch:
        hub = os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
        patch.setenv("HF_HOME", hub)
        # All workers share it, so that each network is converted for OpenVINO once.
        patch.setenv("XDG_CACHE_HOME", str(built_once("cache", lambda folder: None)))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.delenv("RAY_ADDRESS", raising=False)
        # pytest configures logging, but tests read messages from stderr, as a user does.
        with messages_on_terminal(logging.INFO):
            yield


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the real photos are not beside this checkout")
    return SHARED_DATA


@pytest.fixture(scope="session")
def lesions(built_once):
    """A folder with `images/` (120 photos of 60 lesions, three classes) and `labels.csv`."""
    return built_once("lesions", lambda folder: write_lesions(folder, 60))


@pytest.fixture(scope="session")
def tiny_model(lesions, built_once):
    """The folder of a model with both heads, trained on `lesions`."""

    def train(folder):
        tables = dermray.Tables(labels=lesions / "labels.csv", tags=lesions / "labels.csv")
        dermray.train(lesions / "images", folder / "model", tables, settings=TINY, engine="local")

    return built_once("tiny_model", train) / "model"


@pytest.fixture(scope="session")
def tiny_results(lesions, tiny_model, built_once):
    """The folder of `tiny_model`'s results for `lesions`, with metadata, at fp32 and ten views."""

    def score(folder):
        options = {"metadata": lesions / "labels.csv", "precision": "fp32"}
        dermray.score(lesions / "images", tiny_model, folder / "results", **options)

    return built_once("tiny_results", score) / "results"


@pytest.fixture(scope="class")
def shared_ray():
    """One private Ray for all the tests of a class, as each start costs seconds."""
    with ray_session():
        yield


def run_dermray(*arguments, **options):
    """Run the command as a user would."""
    command = [sys.executable, "-m", "dermray", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
