"""Both ways to deploy, for real: the command, and the Serve config."""

import socket
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

import pandas as pd
import psutil
import pytest
import yaml

from dermray.cluster import ray_session
from tests.serving.conftest import BLUE, Client, wait_until

pytestmark = [pytest.mark.ray, pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")]


def replicas_of(process):
    family = process.children(recursive=True)
    return [
        one for one in family if one.status() != "zombie" and "ModelReplica" in str(one.cmdline())
    ]


@pytest.fixture(scope="class")
def command(tiny_model, tmp_path_factory):
    """`dermray serve`, run from a folder that has a `serving.py` of its own."""
    folder = tmp_path_factory.mktemp("serve")
    (folder / "serving.py").write_text("raise SystemExit")
    arguments = ["serve", "--model", tiny_model, "--port", "0", "--precision", "fp32"]
    with (log := folder / "log").open("w") as file:
        process = psutil.Popen(
            [sys.executable, "-m", "dermray", *arguments], cwd=folder, stderr=file, stdout=file
        )
    try:
        wait_until(lambda: process.poll() is not None or "Ready at" in log.read_text(), 240)
        assert process.poll() is None, log.read_text()
        yield process, Client(log.read_text().partition("Ready at ")[2].split()[0]), log
    finally:
        if process.poll() is None:
            process.terminate()
            process.wait(60)


class TestCommand:
    def test_http_and_score_agree(self, command, lesions, tiny_results):
        _, client, _ = command
        for _, row in pd.read_parquet(tiny_results).head(12).iterrows():
            image = (lesions / "images" / row["path"]).read_bytes()
            about = row[["age", "sex", "site", "views"]].dropna()
            reply = client.post("analyze", image, **about).json()
            scored = {name: row[f"prob_{name}"] for name in reply["probabilities"]}
            assert reply["probabilities"] == pytest.approx(scored, abs=1e-5)
            assert reply["embedding"] == pytest.approx(row["embedding"], abs=1e-4)
            assert (reply["tags"], reply["model"]) == (list(row["tags"]), row["model"])

    def test_broken_uploads_in_a_crowd_fail_alone(self, command):
        _, client, _ = command
        with ThreadPoolExecutor(10) as pool:
            images = ([BLUE] * 9 + [BLUE[:200]]) * 4
            replies = pool.map(lambda image: client.post("classify", image, views=1), images)
        statuses = Counter(reply.status_code for reply in replies)
        assert statuses.keys() <= {200, 422, 503}
        assert statuses[200] > statuses[422] > 0

    def test_a_killed_replica_comes_back(self, command):
        process, client, _ = command
        for replica in (killed := replicas_of(process)):
            replica.kill()
        statuses = []
        wait_until(lambda: statuses.append(client.post("classify").status_code) or 200 in statuses)
        assert killed
        assert set(statuses) <= {200, 503}

    def test_it_stops_cleanly_and_has_logged_no_patient_field(self, command):
        process, client, log = command
        assert client.post("classify", age="sixty-one").status_code == 422
        family = process.children(recursive=True)
        process.terminate()
        assert process.wait(60) == 0
        _, alive = psutil.wait_procs(family, 10)
        assert [one for one in alive if one.status() != "zombie"] == []
        assert "sixty-one" not in log.read_text()
        assert "Traceback" not in log.read_text()


def test_the_serve_config_deploys_with_a_token_and_whole_metrics(spots, monkeypatch):
    from ray import serve
    from ray.serve.schema import ServeDeploySchema

    with socket.create_server(("127.0.0.1", 0)) as free:
        address = {"host": "127.0.0.1", "port": free.getsockname()[1]}
    config = yaml.safe_load((files("dermray.serving") / "serve_config.yaml").read_text())
    [application] = config["applications"]
    application["args"] = {"model": str(spots / "model"), "index": str(spots / "index")}
    [replicas] = application["deployments"]
    replicas["ray_actor_options"] = {"num_cpus": 0.4, "num_gpus": 0}
    replicas["autoscaling_config"]["min_replicas"] = 2
    monkeypatch.setenv("DERMRAY_TOKEN", "s3cret")
    client = Client("http://{host}:{port}".format(**address))
    token = {"Authorization": "Bearer s3cret"}
    with ray_session():
        serve.start(http_options=address)
        try:
            # What `serve deploy` does, less the dashboard that it would go through.
            schema = ServeDeploySchema(**config | {"http_options": address})
            serve.context._get_global_client().deploy_apps(schema)
            wait_until(lambda: client.get("/readyz").ok, 240)
            assert client.post("analyze").status_code == 401
            with ThreadPoolExecutor(4) as pool:
                replies = list(pool.map(lambda _: client.post("analyze", headers=token), range(12)))
            assert [reply.json()["neighbors"][0]["label"] for reply in replies] == ["mel"] * 12
            assert len(replicas_of(psutil.Process())) == 2
            assert client.metric("predictions_total", token, label="mel") == 12
            assert client.post("classify", bytes(64 * 10**6), token).status_code == 413
            assert "knows" in client.get("/").text
        finally:
            serve.shutdown()
