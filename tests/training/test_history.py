import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dermray.storage.locations import Location
from dermray.training import history
from dermray.training.job import Epoch
from tests.conftest import TINY

EPOCHS = [Epoch(1, 0.5, 2.0, 1.5, {"bmca": 0.25}), Epoch(2, 1.0, 1.0, 0.75, {"bmca": 0.5})]


def plotted(folder, name):
    return [
        (point.step, point.value) for point in EventAccumulator(str(folder)).Reload().Scalars(name)
    ]


def test_a_model_folder_has_its_history_both_ways(tiny_model):
    table = pd.read_csv(tiny_model / "history.csv")
    assert table["epoch"].tolist() == list(range(1, TINY["epochs"] + 1))
    assert table["training_loss"].iloc[-1] < table["training_loss"].iloc[0]
    _, losses = zip(*plotted(tiny_model / "tensorboard/fold-1", "validation_loss"), strict=True)
    assert losses == pytest.approx(table["validation_loss"].tolist())


def test_tensorboard_follows_a_run_and_shows_a_repeated_epoch_once(tmp_path):
    log = history.TensorBoardLog(Location.of(tmp_path))
    for epoch in [*EPOCHS, EPOCHS[1]]:
        log.add(epoch)
    assert plotted(tmp_path, "validation_bmca") == [(1, 0.25), (2, 0.5)]
    log.finish(EPOCHS)
    assert plotted(tmp_path, "validation_bmca") == [(1, 0.25), (2, 0.5)]
    assert len(list(tmp_path.iterdir())) == 1


def test_nothing_is_written_without_tensorboard(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "find_spec", lambda name: None)
    log = history.TensorBoardLog(Location.of(tmp_path))
    log.add(EPOCHS[0])
    log.finish(EPOCHS)
    assert not list(tmp_path.iterdir())


def test_folds_share_one_table():
    assert history.history_csv(EPOCHS[:1], EPOCHS[1:]).decode().splitlines() == [
        "fold,epoch,minutes,training_loss,validation_loss,validation_bmca",
        "1,1,0.5,2.0,1.5,0.25",
        "2,2,1.0,1.0,0.75,0.5",
    ]
