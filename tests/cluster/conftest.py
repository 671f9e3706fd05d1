"""A Ray head with no CPUs, two worker nodes and an S3 server. `make test-cluster` runs these."""

import itertools
import os
import secrets
import tempfile
from pathlib import Path

import pytest

from dermray.storage.locations import Location
from tests.cluster.hosts import BRIDGE_ADDRESS, Host, is_sealed, make_bridge
from tests.s3 import SeaweedFS, aws_settings, new_bucket

_AWAIT_CPUS = """
import ray, time
ray.init()
while ray.available_resources().get("CPU") != 2:
    time.sleep(0.2)
"""


class Cluster:
    def __init__(self, home, store):
        self.store, self.bucket, self.token = store, new_bucket(), secrets.token_hex(16)
        self._home, self._numbers = home, itertools.count(10)
        self._settings = aws_settings(store.endpoint) | {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            "RAY_ADDRESS": "10.77.0.10:6379",
            "DERMRAY_TOKEN": self.token,
        }
        self.head, self.workers = self._host(), []
        self.head.run(*_ray_start(self.head, cpus=0), "--head", "--port=6379")
        self.refill()

    def refill(self):
        """Start workers until there are two, and wait until both are free."""
        while len(self.workers) < 2:
            self.workers.append(worker := self._host())
            worker.run(*_ray_start(worker, cpus=1), f"--address={self._settings['RAY_ADDRESS']}")
        self.head.run("python", "-c", _AWAIT_CPUS)

    def job(self, *arguments, succeeds=True):
        """Submit a dermray command to the job server, and return its log."""
        submit = "ray job submit --address http://127.0.0.1:8265 --working-dir ."
        command = [*submit.split(), "--", "python", "-m", "dermray", *arguments]
        return self.head.run(*command, succeeds=succeeds)

    def _host(self):
        return Host(next(self._numbers), self._home, self._settings)


def _ray_start(host, cpus):
    options = [f"--node-ip-address={host.address}", f"--num-cpus={cpus}"]
    return ["ray", "start", *options, "--object-store-memory=300000000"]


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    if not is_sealed():
        pytest.skip("needs a network of its own: run `make test-cluster`")
    make_bridge()
    with (
        SeaweedFS(tmp_path_factory.mktemp("s3"), BRIDGE_ADDRESS) as store,
        store.as_default(),
        tempfile.TemporaryDirectory() as home,  # short, as Ray keeps its sockets there
    ):
        running = Cluster(Path(home), store)
        yield running
        for host in [*running.workers, running.head]:
            host.kill()


@pytest.fixture(scope="session")
def archive(cluster, lesions):
    """The URL of `lesions` in S3."""
    for file in filter(Path.is_file, lesions.rglob("*")):
        Location.of(f"{cluster.bucket}/{os.path.relpath(file, lesions)}").upload(file)
    return cluster.bucket
