"""Ray Train, Data and Serve on GPUs: real ones where there are any, and Ray's logical ones.

The predictor's GPU test is in `model/test_predictor.py`, and FAISS's in `retrieval/`.
"""

import asyncio
from contextlib import closing, contextmanager
from functools import partial

import pandas as pd
import pytest

import dermray
from dermray import cluster
from dermray.cluster import ray_session
from dermray.images.sources import open_sources
from dermray.model.folder import open_model
from dermray.model.runtimes import Backend, choose_backend, local_device, usable_cores
from dermray.pipelines.scoring.changes import with_metadata
from dermray.serving.answering import Question
from tests.conftest import TINY
from tests.serving.conftest import wait_until

pytestmark = pytest.mark.ray


@contextmanager
def served(model, backend):
    from dermray.serving import server

    try:
        yield server._deploy(open_model(model), backend, "on-gpu")
    finally:
        server._withdraw("on-gpu")


@pytest.mark.skipif(local_device() != "cuda", reason="needs a GPU")
class TestRealGpu:
    def test_ray_train_learns(self, lesions, tmp_path, capsys):
        tables = dermray.Tables(labels=lesions / "labels.csv")
        model = dermray.train(
            lesions / "images", tmp_path / "model", tables, settings=TINY, engine="ray"
        )
        answers = dermray.load(model).predict(sorted((lesions / "images").iterdir()))
        truth = pd.read_csv(lesions / "labels.csv")["diagnosis"]
        assert (truth == [answer.label for answer in answers]).mean() > 0.9
        assert "Training test_resnet on CUDA" in capsys.readouterr().err

    def test_ray_data_gives_the_cpus_answers(self, lesions, tiny_model, tmp_path):
        score = partial(dermray.score, lesions / "images", tiny_model, views=4, precision="fp32")
        score(tmp_path / "cpu", runtime="openvino", engine="local")
        summary = score(tmp_path / "gpu", engine="ray")
        on_cpu, on_gpu = (
            pd.read_parquet(tmp_path / name).set_index("path").sort_index().filter(like="prob_")
            for name in ("cpu", "gpu")
        )
        pd.testing.assert_frame_equal(on_gpu, on_cpu, atol=1e-3)
        assert summary.backend == "torch on CUDA at fp32"

    def test_ray_serve_gives_the_cpus_answer(self, lesions, tiny_model):
        photo = (lesions / "images/drawn_0004_1.jpg").read_bytes()
        on_cpu = dermray.load(tiny_model, runtime="openvino", precision="fp32")
        with ray_session(), served(tiny_model, choose_backend(on_cpu.model)) as ask:
            answer = asyncio.run(ask(Question(photo, views=4)))
        expected = on_cpu.predict(photo, views=4).probabilities
        assert answer.prediction.probabilities == pytest.approx(expected, abs=0.02)
        assert answer.backend == "torch on CUDA at fp16"


@pytest.fixture(scope="class")
def ray():
    """A private Ray that believes it has a GPU."""
    import ray

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ray, "init", partial(ray.init, num_gpus=1))
        with ray_session():
            yield ray


def await_all_taken(ray):
    wait_until(lambda: not ray.available_resources().keys() & {"CPU", "GPU"})


class TestPlacement:
    """Each stage's worker must hold the node's one GPU, and the CPUs that decode for it."""

    BACKEND = Backend("openvino", "cuda", "fp32")  # placed as on a GPU, computed on the CPU

    @pytest.fixture(autouse=True)
    def _gpu_is_free_and_counts_as_usable(self, ray, monkeypatch):
        monkeypatch.setattr(cluster, "_cuda_faults", {ray.nodes()[0]["NodeID"]: None})
        wait_until(lambda: ray.available_resources().get("GPU") == 1)

    def test_a_gpu_that_torch_cannot_use_is_left_out(self, monkeypatch, capsys):
        from dermray.training.ray_training import scaling_for

        if local_device() == "cuda":
            pytest.skip("needs a machine without a GPU")
        monkeypatch.setattr(cluster, "_cuda_faults", {})
        for _ in range(2):
            assert scaling_for(None).total_resources == {"CPU": usable_cores()}
        assert capsys.readouterr().err.count("cannot be used") == 1

    def test_ray_train(self, ray, tmp_path):
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

        from dermray.training.ray_training import scaling_for

        def work():
            assert len(ray.get_gpu_ids()) == 1

        scaling = scaling_for(None)
        assert scaling.total_resources == {"CPU": usable_cores(), "GPU": 1}
        run = ray.train.RunConfig(storage_path=str(tmp_path))
        DataParallelTrainer(work, scaling_config=scaling, run_config=run).fit()

    def test_ray_data(self, ray, lesions, tiny_model):
        from dermray.pipelines.scoring.ray_scoring import plan_pool, score_on_ray

        with open_sources([lesions / "images"]) as images:
            shards = [with_metadata(images, dermray.Tables()).slice(0, 1)] * 200  # it stays busy
            pool, model = plan_pool(self.BACKEND), open_model(tiny_model)
            with closing(score_on_ray(shards, model, self.BACKEND, pool, 64, False)) as batches:
                assert next(batches)["status"].to_pylist() == ["ok"]
                await_all_taken(ray)

    def test_ray_serve(self, ray, tiny_model):
        with served(tiny_model, self.BACKEND):
            await_all_taken(ray)
