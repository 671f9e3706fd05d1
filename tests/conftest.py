"""Drawn lesions and a tiny trained model, shared by all tests. Treat them as read-only."""

import logging
import os
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest

import dermray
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


@pytest.fixture(scope="session", autouse=True)
def _private_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        hub = os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
        patch.setenv("HF_HOME", hub)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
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
def lesions(tmp_path_factory):
    """A folder with `images/` (120 photos of 60 lesions, three classes) and `labels.csv`."""
    folder = tmp_path_factory.mktemp("lesions")
    write_lesions(folder, 60)
    return folder


@pytest.fixture(scope="session")
def tiny_model(lesions, tmp_path_factory):
    """The folder of a model with both heads, trained on `lesions`."""
    out = tmp_path_factory.mktemp("tiny") / "model"
    tables = dermray.Tables(labels=lesions / "labels.csv", tags=lesions / "labels.csv")
    dermray.train(lesions / "images", out, tables, settings=TINY, engine="local")
    return out


@pytest.fixture(scope="session")
def tiny_results(lesions, tiny_model, tmp_path_factory):
    """The folder of `tiny_model`'s results for `lesions`, with metadata, at fp32 and ten views."""
    out = tmp_path_factory.mktemp("tiny") / "results"
    metadata = lesions / "labels.csv"
    dermray.score(lesions / "images", tiny_model, out, metadata=metadata, precision="fp32")
    return out


def run_dermray(*arguments, **options):
    """Run the command as a user would."""
    command = [sys.executable, "-m", "dermray", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
