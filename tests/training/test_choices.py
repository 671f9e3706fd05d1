"""Which images a run takes, and where it runs."""

from importlib import import_module

import pandas as pd
import pytest

import dermray
from dermray import UserError
from tests.conftest import TINY

training = import_module("dermray.training.train")


@pytest.mark.parametrize(
    ("engine", "workers", "gpus", "cluster", "device"),
    [
        ("auto", None, 0, False, "cpu"),
        ("auto", None, 1, False, "cuda"),
        ("auto", 1, 2, False, "cuda"),
        ("auto", None, 2, False, None),
        ("auto", 2, 0, False, None),
        ("auto", 1, 0, True, None),
        ("ray", None, 0, False, None),
        ("local", None, 2, True, "cuda"),
    ],
)
def test_ray_is_left_out_where_it_adds_nothing(monkeypatch, engine, workers, gpus, cluster, device):
    monkeypatch.setattr(training, "has_cluster", lambda: cluster)
    monkeypatch.setattr(training, "local_device", lambda: "cuda" if gpus else "cpu")
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    assert training._device_here(engine, workers) == device


def test_where_keeps_images_out_of_every_split(lesions, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(training, "ray_session", pytest.fail)
    table = pd.read_csv(lesions / "labels.csv")
    table["consent"] = ["Yes"] * 90 + ["no", ""] * 15
    table.to_csv(tmp_path / "labels.csv", index=False)
    given = lesions / "images", tmp_path / "model", dermray.Tables(labels=tmp_path / "labels.csv")
    for where, message in [("consnt=yes", "Did you mean 'consent'"), ("age>200", "No image has")]:
        with pytest.raises(UserError, match=message):
            dermray.train(*given, settings=TINY, where=where)
    where = ["consent=yes", "label!=nv"]
    model = dermray.train(*given, settings=TINY | {"epochs": 1}, where=where)
    assert model.spec.classes == ("melanoma", "vascular lesion")
    said = capsys.readouterr().err
    assert "Taking the 60 of 120 images with consent=yes and label!=nv." in said
    split = next(line for line in said.splitlines() if line.startswith("Split:"))
    assert sum(int(word) for word in split.split() if word.isdigit()) == 60
