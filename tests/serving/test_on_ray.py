"""Both ways to deploy, for real: the command, and the Serve config."""

import asyncio
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

import pandas as pd
import psutil
import pytest
import yaml

import dermray
from benchmarks.serving import overload, replicas_of, served_rate
from dermray.cluster import ray_session
from dermray.errors import UserError
from dermray.model.folder import Model
from dermray.model.runtimes import Backend
from dermray.serving import deployments
from tests.serving.conftest import BLUE, Client, wait_until
from tests.test_cluster import is_loopback

pytestmark = pytest.mark.ray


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

    def test_no_process_listens_beyond_loopback(self, command):
        process, _, _ = command
        family = {process.pid, *(child.pid for child in process.children(recursive=True))}
        listening = [
            one for one in psutil.net_connections() if one.status == "LISTEN" and one.pid in family
        ]
        assert {replica.pid for replica in replicas_of(process)} & {one.pid for one in listening}
        assert [one for one in listening if not is_loopback(one.laddr.ip)] == []

    def test_in_a_crowd_broken_uploads_fail_alone(self, command):
        process, client, _ = command
        url = f"{client.url}/v1/classify"
        replies, _ = asyncio.run(overload(url, [BLUE], "10", 200, 0.5, process))
        outcomes = {(kind, status) for kind, status, _ in replies if status != 503}
        assert ("good", 200) in outcomes
        assert outcomes <= {("good", 200), ("broken", 415), ("broken", 422)}
        assert served_rate(url, [BLUE], "1", 8)  # it raises unless all succeed

    def test_a_killed_replica_comes_back_and_loses_no_request(self, command):
        process, client, _ = command
        replicas = replicas_of(process)
        assert replicas
        for replica in replicas:
            replica.suspend()
        with ThreadPoolExecutor() as pool:
            reply = pool.submit(client.post, "classify")
            try:
                wait_until(lambda: client.metric("queue_depth") == 1)
            finally:
                for replica in replicas:
                    replica.kill()
            assert client.get("/readyz").status_code == 503
            assert reply.result().status_code == 200
        wait_until(lambda: client.get("/readyz").ok)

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


@pytest.fixture(scope="class")
def own_ray():
    """A Ray that the caller started, with the token in its environment."""
    from ray import serve

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DERMRAY_TOKEN", "s3cret")
        with ray_session():
            yield serve
            serve.shutdown()


class TestSharedRay:
    def test_a_model_that_cannot_start_gives_its_cause_and_leaves_nothing(
        self, own_ray, spots, monkeypatch
    ):
        monkeypatch.setattr(Backend, "portable", lambda _, model: Model(model.spec))  # no files
        monkeypatch.setattr(deployments, "RayReplicas", lambda _: pytest.fail("it would not end"))
        with pytest.raises(UserError, match=r"did not start\. KeyError: 'head-"):
            dermray.serve(spots / "model", port=0)
        assert own_ray.context._get_global_client(raise_if_no_controller_running=False) is None

    def test_a_replica_that_fails_its_first_request_ends_the_command(
        self, own_ray, spots, monkeypatch
    ):
        monkeypatch.setattr("dermray.serving.service.blank_question", lambda views: None)
        with pytest.raises(UserError, match=r"did not start\. AttributeError: 'NoneType'"):
            dermray.serve(spots / "model", port=0)

    def test_the_serve_config_deploys_with_a_token_and_whole_metrics(self, own_ray, spots):
        from ray.serve.schema import ServeDeploySchema

        with socket.create_server(("127.0.0.1", 0)) as free:
            address = {"host": "127.0.0.1", "port": free.getsockname()[1]}
        config = yaml.safe_load((files("dermray.serving") / "serve_config.yaml").read_text())
        [application] = config["applications"]
        application["args"] = {"model": str(spots / "model"), "index": str(spots / "index")}
        [replicas] = application["deployments"]
        replicas["ray_actor_options"] = {"num_cpus": 0.4, "num_gpus": 0}
        replicas["autoscaling_config"] |= {"min_replicas": 2, "max_replicas": 2}
        client = Client("http://{host}:{port}".format(**address))
        token = {"Authorization": "Bearer s3cret"}

        def is_running():
            status = own_ray.status().applications["dermray"]
            assert status.status != "DEPLOY_FAILED", status
            return status.status == "RUNNING" and client.get("/readyz").ok

        # What `serve deploy` does, less the dashboard that it would go through.
        own_ray.start(http_options=address)
        schema = ServeDeploySchema(**config | {"http_options": address})
        own_ray.context._get_global_client().deploy_apps(schema)
        wait_until(lambda: time.sleep(0.5) or is_running(), 240)
        assert client.post("analyze").status_code == 401
        with ThreadPoolExecutor(4) as pool:
            replies = list(pool.map(lambda _: client.post("analyze", headers=token), range(12)))
        assert [reply.json()["neighbors"][0]["label"] for reply in replies] == ["mel"] * 12
        assert len(replicas_of(psutil.Process())) == 2
        assert client.metric("predictions_total", token, label="mel") == 12
        assert client.post("classify", bytes(64 * 10**6), token).status_code == 413
        assert "knows" in client.get("/").text
