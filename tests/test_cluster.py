import fcntl
import json
import os
import re
import shutil
import subprocess
import sys
from importlib.resources import files
from ipaddress import ip_address
from pathlib import Path

import pytest

import dermray
from dermray import cluster
from dermray.cluster import Resources
from dermray.images.sources import open_sources
from dermray.model.folder import open_model
from dermray.model.runtimes import Backend
from dermray.pipelines.scoring.changes import with_metadata

ROOT = Path(__file__).parents[1]


def is_loopback(text):
    address = ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.mark.ray
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace: install its package")
def test_the_demo_runs_beside_a_users_own_training_module_and_contacts_nothing(tmp_path):
    (tmp_path / "training.py").write_text("raise SystemExit('the wrong training')")
    (tmp_path / "pipelines").mkdir()
    (tmp_path / "pipelines/__init__.py").write_text("raise SystemExit('the wrong pipelines')")
    # OpenVINO's telemetry is silent under CI, which would hide a fault.
    environment = {name: value for name, value in os.environ.items() if name != "CI"}
    # strace -f returns only when every child has ended, so this also shows that none is left.
    trace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-e",
        "trace=connect,sendto",
        "-e",
        "signal=none",
    ]
    command = [*trace, "-o", "calls", sys.executable, "-m", "dermray", "demo"]
    run = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=900
    )
    assert run.returncode == 0, run.stderr
    assert float(re.search(r"BMCA (\S+) on 60 new photos", run.stderr)[1]) > 0.9
    assert "Identical pairs: 0." in run.stderr
    assert (tmp_path / "runs/demo/report.html").exists()
    assert (tmp_path / "runs/demo/scores.csv").exists()

    calls = (tmp_path / "calls").read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', calls))
    assert addresses
    assert [address for address in addresses if not is_loopback(address)] == []


@pytest.mark.slow
def test_the_cluster_file_fits_rays_schema_and_opens_nothing():
    import jsonschema
    import yaml

    config = yaml.safe_load((ROOT / "ray_cluster.yaml").read_text())
    jsonschema.validate(
        config, json.loads((files("ray") / "autoscaler/ray-schema.json").read_text())
    )
    python = (ROOT / ".python-version").read_text().strip()
    assert any(f"--python {python} ~/venv" in command for command in config["setup_commands"])
    assert config["provider"]["use_internal_ips"]
    assert all(
        node["node_config"]["SecurityGroupIds"] for node in config["available_node_types"].values()
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("nodes", "device", "expected"),
    [
        (Resources((1,), 0, 0), "cpu", (1, 1, 0)),
        (Resources((2,), 0, 0), "cpu", (1, 2, 0)),
        (Resources((64, 12), 0, 0), "cpu", (19, 4, 0)),
        (Resources((8, 16, 16), 4, 8), "cuda", (4, 8, 1)),
    ],
)
def test_the_scoring_pool_uses_the_whole_cluster(monkeypatch, nodes, device, expected):
    from dermray.pipelines.scoring import ray_scoring

    monkeypatch.setattr(ray_scoring, "resources", lambda: nodes)
    assert ray_scoring.plan_pool(Backend("torch", device, "fp32")) == ray_scoring.Pool(*expected)


@pytest.mark.slow
def test_a_worker_without_the_drivers_bf16_records_fp32(lesions, tiny_model, monkeypatch):
    from dermray.pipelines.scoring import ray_scoring

    monkeypatch.setattr("ray.get", open_model)
    monkeypatch.setattr("dermray.model.runtimes.openvino.precisions", lambda: ["fp32"])
    actor = ray_scoring._Actor(tiny_model, Backend("openvino", "cpu", "bf16"), 1, 1, False)
    with open_sources([lesions / "images/drawn_0000_0.jpg"]) as images:
        assert actor(with_metadata(images, dermray.Tables()))["precision"].to_pylist() == ["fp32"]


def test_of_very_many_folders_each_disk_is_still_probed():
    paths = [f"/mnt/photos/2026/patient-{number}/a.jpg" for number in range(5000)]
    paths[2500:2500] = ["/tmp/dermray-1/unpacked", "/mnt/usb/a.jpg"]
    probed = cluster._one_of_each_folder(paths)
    assert sorted(path.split("/")[2] for path in probed) == ["dermray-1", "photos", "usb"]


@pytest.fixture(scope="class")
def session():
    with cluster.ray_session():
        yield


@pytest.mark.ray
@pytest.mark.usefixtures("session")
class TestOnRay:
    def test_a_cluster_without_workers_is_judged_by_its_first(self, monkeypatch):
        head, worker = {"Resources": {}}, {"Resources": {"CPU": 16, "GPU": 1}}
        nodes = iter([[head]])
        monkeypatch.setattr(cluster, "_live_nodes", lambda: next(nodes, [head, worker]))
        assert cluster.resources() == Resources((16,), 1, 16)
        monkeypatch.setattr(cluster, "_live_nodes", lambda: [head])
        with pytest.raises(dermray.UserError, match="No worker joined"):
            cluster.resources()

    @pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
    def test_a_later_folder_that_workers_cannot_see_is_refused_at_the_start(
        self, lesions, tiny_model, tmp_path, monkeypatch
    ):
        # Two nodes, as a program that joined a cluster with its own `ray.init` would find.
        nodes = cluster._live_nodes() * 2
        monkeypatch.setattr(cluster, "_live_nodes", lambda: nodes)
        photo = lesions / "images/drawn_0000_0.jpg"
        with photo.open("rb") as file:
            descriptor = fcntl.fcntl(file, fcntl.F_DUPFD, 900)
        private = f"/proc/self/fd/{descriptor}"  # a file that only this process has
        (table := tmp_path / "paths.txt").write_text(f"{shutil.copy(photo, tmp_path)}\nz/a.jpg\n")
        (tmp_path / "z").mkdir()
        (tmp_path / "z/a.jpg").symlink_to(private)
        with os.fdopen(descriptor), pytest.raises(dermray.UserError, match=r"see .*z/a\.jpg"):
            dermray.score(table, tiny_model, tmp_path / "out")
