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

import psutil
import pytest

import dermray
from dermray import cluster
from dermray.cluster import Resources, Workers, plan_workers
from dermray.images.sources import open_sources
from dermray.model.folder import open_model
from dermray.model.runtimes import Backend
from dermray.pipelines.scoring.changes import with_metadata

ROOT = Path(__file__).parents[1]


def is_loopback(text):
    address = ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def living_children():
    children = psutil.Process().children(recursive=True)
    return [child for child in children if child.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.ray
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace: install its package")
def test_the_demo_runs_beside_a_users_own_training_module_and_contacts_nothing(tmp_path):
    (tmp_path / "training.py").write_text("raise SystemExit('the wrong training')")
    (tmp_path / "pipelines").mkdir()
    (tmp_path / "pipelines/__init__.py").write_text("raise SystemExit('the wrong pipelines')")
    # OpenVINO's telemetry is silent under CI, which would hide a fault.
    environment = {name: value for name, value in os.environ.items() if name != "CI"}
    # strace stops a thread at every call until it has made a traced one, so the call with which
    # each thread begins is traced too.
    traced = "connect,sendto,set_robust_list"
    # strace -f returns only when every child has ended, so this also shows that none is left.
    trace = ["strace", "-f", "--seccomp-bpf", "-qq", f"--trace={traced}", "--signal=none"]
    command = [*trace, "-o", "calls", sys.executable, "-m", "dermray", "demo"]
    run = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=900
    )
    assert run.returncode == 0, run.stderr
    assert float(re.search(r"BMCA (\S+) on 60 new photos", run.stderr)[1]) > 0.9
    assert not re.search(r"\w\.cc:\d+", run.stderr)  # what Ray's core would print, unless muted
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


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        (Resources((1,)), (1, 1, 0)),
        (Resources((2,)), (1, 2, 0)),
        (Resources((64, 12)), (19, 4, 0)),
        (Resources((8, 16, 16), 4, 8), (4, 8, 1)),
    ],
)
def test_without_a_count_workers_fill_the_cluster(nodes, expected):
    assert plan_workers(nodes, max_cpus=8) == Workers(*expected)


@pytest.mark.parametrize(
    ("nodes", "count", "expected"),
    [
        (Resources((2,)), 1, (1, 2, 0)),
        (Resources((2,)), 2, (2, 1, 0)),
        (Resources((16, 4)), 3, (3, 5, 0)),
        (Resources((8, 16, 16), 4, 8), 2, (2, 8, 1)),
    ],
)
def test_a_count_of_workers_gets_as_many_cpus_as_fit(nodes, count, expected):
    assert plan_workers(nodes, count) == Workers(*expected)
    with pytest.raises(dermray.UserError, match="Cannot start 99 workers"):
        plan_workers(nodes, 99)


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


@pytest.mark.ray
@pytest.mark.usefixtures("shared_ray")
class TestOnRay:
    def test_a_private_ray_starts_no_dashboard(self):
        programs = " ".join(" ".join(each.cmdline()) for each in living_children())
        assert "gcs_server" in programs
        assert (files("ray") / "dashboard/dashboard.py").is_file()
        assert "dashboard/dashboard.py" not in programs

    def test_a_private_ray_and_its_workers_use_only_loopback(self):
        import ray

        in_worker = ray.remote(lambda: ray._private.ray_constants.ENABLE_RAY_CLUSTER)
        assert ray.get(in_worker.remote()) is False  # which `confine_replica` goes by
        family = {os.getpid(), *(each.pid for each in living_children())}
        ports = [c for c in psutil.net_connections() if c.status == "LISTEN" and c.pid in family]
        assert ports
        assert [port for port in ports if not is_loopback(port.laddr.ip)] == []

    def test_a_cluster_where_only_some_gpus_work_is_refused(self, monkeypatch):
        nodes = [{"NodeID": name, "Resources": {"CPU": 4, "GPU": 1}} for name in ("new", "old")]
        monkeypatch.setattr(cluster, "_live_nodes", lambda: nodes)
        monkeypatch.setattr(cluster, "_cuda_faults", {"new": None, "old": "too old"})
        with pytest.raises(dermray.UserError, match="only some of the cluster's GPUs"):
            cluster.resources()
        assert cluster.resources(use_gpus=False) == Resources((4, 4))

    def test_a_cluster_without_workers_is_judged_by_its_first(self, monkeypatch):
        head, worker = {"Resources": {}}, {"NodeID": "w", "Resources": {"CPU": 16, "GPU": 1}}
        monkeypatch.setitem(cluster._cuda_faults, "w", None)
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
