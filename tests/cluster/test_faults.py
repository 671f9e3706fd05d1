"""Seeded faults at random moments of a scoring run. FAULT_RUNS says how many."""

import os
import random
import re
import shutil
import time
from contextlib import suppress

import pandas as pd
import psutil
import pytest

import dermray
from dermray.results import ResultsManifest
from dermray.storage.locations import Location
from dermray.storage.store import read_manifest
from tests.cluster.hosts import wait_until
from tests.cluster.test_jobs import rows_of

VIEWS = 64
# The real command, with its clocks wound down so that seconds hold many shards and commits.
HASTY = """
from dermray.storage import lease
from dermray.pipelines.scoring import score
score._SHARD_SECONDS, score._COMMIT_SECONDS = 0.4, 0.3
lease.HEARTBEAT_SECONDS, lease.LEASE_SECONDS = 1, 5
from dermray.__main__ import main
main()
"""


def kill_an_actor(cluster, driver):
    def actors():
        for process in (each for host in cluster.workers for each in host.processes()):
            with suppress(psutil.Error):
                if "MapWorker" in " ".join(process.cmdline()):
                    yield process

    wait_until(lambda: next(actors(), None)).kill()
    assert driver.wait(300) == 0


def kill_a_node(cluster, driver):
    cluster.workers.pop(0).kill()
    assert driver.wait(300) == 0
    cluster.refill()


def kill_the_driver(cluster, driver):
    driver.children()[0].kill()


def kill_s3_for_a_while(cluster, driver):
    cluster.store.kill()
    time.sleep(10)
    cluster.store.start()
    assert driver.wait(300) in (0, 2)


def fill_the_disk(cluster, driver):
    filler = cluster.head.home / "disk/filler"
    cluster.head.run("dd", "if=/dev/zero", f"of={filler}", "bs=1M", succeeds=False)
    assert driver.wait(300) == 2
    cluster.head.outside(filler).unlink()


FAULTS = [kill_an_actor, kill_the_driver, fill_the_disk, kill_s3_for_a_while, kill_a_node]


@pytest.fixture(scope="module")
def clean(lesions, tiny_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("clean") / "results"
    dermray.score(lesions / "images", tiny_model, out, views=VIEWS, precision="fp32")
    return rows_of(out)


@pytest.fixture(scope="module")
def model(cluster, tiny_model):
    """A copy that only the head can see. The head also gets a small disk."""
    head = cluster.head
    shutil.copytree(tiny_model, head.outside(head.home / "model"))
    head.shell("mkdir ~/disk && mount -t tmpfs -o size=32m disk ~/disk")
    return head.home / "model"


@pytest.mark.parametrize("run", range(int(os.environ.get("FAULT_RUNS", 20))))
def test_after_a_fault_and_a_rerun_each_image_has_the_row_of_a_clean_run(
    cluster, archive, model, clean, run, tmp_path
):
    fault, chance = FAULTS[run % len(FAULTS)], random.Random(run)
    out = seen_here = f"{archive}/faults/{run}"
    if fault is fill_the_disk:
        out = cluster.head.home / f"disk/{run}"
        seen_here = cluster.head.outside(out)
    command = ["python", "-c", HASTY, "score", f"{archive}/images", "--model", model, "--out", out]
    command += [f"--views={VIEWS}", "--precision=fp32"]

    def committed():
        manifest = read_manifest(Location.of(seen_here), ResultsManifest)
        return sum(part.rows for part in manifest.parts) if manifest else -1

    with (tmp_path / "log").open("w") as log:
        driver = cluster.head.start(*command, log=log)
        moment = chance.randrange(len(clean) // 2)
        wait_until(lambda: committed() >= moment or driver.poll() is not None)
        time.sleep(chance.uniform(0, 0.5))
        saved = committed()
        try:
            assert driver.poll() is None
            fault(cluster, driver)
        finally:
            print((tmp_path / "log").read_text())
    assert not re.search("Traceback|Connecting to existing Ray", (tmp_path / "log").read_text())

    assert committed() >= saved
    cluster.head.run(*command)
    pd.testing.assert_frame_equal(rows_of(seen_here), clean, atol=1e-5)
    files = [entry.path for entry in Location.of(seen_here).walk()]
    listed = read_manifest(Location.of(seen_here), ResultsManifest).files()
    assert set(files) == listed | {"_lock", "_manifest.json", "_summary.json"}
