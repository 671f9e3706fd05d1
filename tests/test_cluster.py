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

from dermray.cluster import Resources
from dermray.model.runtimes import Backend

ROOT = Path(__file__).parents[1]


def is_loopback(text):
    address = ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.mark.ray
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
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
    assert (tmp_path / "runs/demo/report.html").exists()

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
    assert config["provider"]["use_internal_ips"]
    assert all(
        node["node_config"]["SecurityGroupIds"] for node in config["available_node_types"].values()
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cluster", "device", "expected"),
    [
        (Resources((1,), 0, 0), "cpu", (1, 1, 0)),
        (Resources((2,), 0, 0), "cpu", (1, 2, 0)),
        (Resources((64, 12), 0, 0), "cpu", (19, 4, 0)),
        (Resources((), 0, 0), "cpu", (1, 1, 0)),
        (Resources((8, 16, 16), 4, 8), "cuda", (4, 8, 1)),
    ],
)
def test_the_scoring_pool_uses_the_whole_cluster(monkeypatch, cluster, device, expected):
    from dermray.pipelines import ray_scoring

    monkeypatch.setattr(ray_scoring, "resources", lambda: cluster)
    assert ray_scoring.plan_pool(Backend("torch", device, "fp32")) == ray_scoring.Pool(*expected)
