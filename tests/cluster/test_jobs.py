import json
import shutil

import pandas as pd
import pytest
import requests
import yaml

import dermray
from dermray.results import open_results
from dermray.results.schema import STAMP
from tests.cluster.hosts import ROOT, wait_until
from tests.conftest import TINY


def rows_of(results):
    opened = open_results(results)
    of_the_copy = ["version", "stored_at", *STAMP.names]  # times, ETags and inodes
    columns = [name for name in opened.schema.names if name not in of_the_copy]
    return opened.read(columns).sort_by("path").to_pandas()


def test_every_stage_runs_as_a_job_on_s3_and_answers_as_one_machine_does(
    cluster, archive, lesions, tmp_path
):
    images, labels = f"{archive}/images", f"{archive}/labels.csv"
    model, scores, index = (f"{archive}/{name}" for name in ("model", "scores", "index"))
    settings = [f"--set={key}={value}" for key, value in TINY.items()]
    log = cluster.job("train", images, "--labels", labels, *settings, "--workers=2", "--out", model)
    assert "Epoch 8" in log
    scoring = ["--model", model, "--metadata", labels, "--precision=fp32", "--views=10"]
    log = cluster.job("score", images, *scoring, "--out", scores)
    assert "Scored 120 images" in log
    cluster.job("index", "build", scores, "--labels", labels, "--out", index)

    alone = {"metadata": labels, "precision": "fp32", "views": 10, "engine": "local"}
    dermray.score(lesions / "images", model, tmp_path / "alone", **alone)
    expected = rows_of(tmp_path / "alone")
    pd.testing.assert_frame_equal(rows_of(scores), expected, atol=1e-5)
    truth = pd.read_csv(lesions / "labels.csv")["diagnosis"]
    assert (expected["label"] == truth).mean() > 0.9

    config = yaml.safe_load((ROOT / "serving/serve_config.yaml").read_text())
    (application,) = config["applications"]
    application["args"] = {"model": model, "index": index, "precision": "fp32"}
    application["deployments"][0]["ray_actor_options"] = {"num_cpus": 1}
    file = cluster.head.home / "serve.yaml"
    cluster.head.outside(file).write_text(yaml.safe_dump(config))
    cluster.head.run("serve", "deploy", file)
    try:
        service = f"http://{cluster.head.address}:8000"
        wait_until(lambda: _is_ready(service))
        row = expected.iloc[8]
        upload = {
            "files": {"image": (lesions / "images" / row.path).read_bytes()},
            "data": {"age": row.age, "sex": row.sex, "site": row.site, "views": 10},
        }
        assert requests.post(f"{service}/v1/classify", **upload).status_code == 401
        upload["headers"] = {"Authorization": f"Bearer {cluster.token}"}
        answer = requests.post(f"{service}/v1/analyze", **upload).json()
        assert answer["probabilities"]["nevus"] == pytest.approx(row.prob_nevus, abs=1e-4), answer
        assert answer["neighbors"][0]["label"] == truth[8], json.dumps(answer)[:2000]
    finally:
        cluster.head.run("serve", "shutdown", "--yes")


def _is_ready(service):
    try:
        return requests.get(f"{service}/readyz", timeout=5).ok
    except requests.RequestException:
        return False


def test_a_path_that_only_the_driver_has_fails_the_job_with_the_cause(cluster, lesions, tiny_model):
    private = cluster.head.home / "photos"
    shutil.copytree(lesions / "images", cluster.head.outside(private))
    out = f"{cluster.bucket}/never"
    log = cluster.job("score", private, "--model", tiny_model, "--out", out, succeeds=False)
    assert f"cannot see {private}" in log
    assert "Traceback" not in log
