"""Each epoch's losses and figures, for other tools: as a CSV table, and as TensorBoard's events."""

import io
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec

import pandas as pd

from dermray.errors import StorageError
from dermray.storage.locations import Location
from dermray.training.job import Epoch

HISTORY_FILE = "history.csv"


def history_csv(*folds: Sequence[Epoch]) -> bytes:
    rows = [
        {"fold": fold, "epoch": epoch.number, "minutes": epoch.minutes, **_scalars(epoch)}
        for fold, history in enumerate(folds, 1)
        for epoch in history
    ]
    return pd.DataFrame(rows).to_csv(index=False, lineterminator="\n").encode()


def _scalars(epoch: Epoch) -> dict[str, float]:
    losses = {"training_loss": epoch.training_loss, "validation_loss": epoch.validation_loss}
    return losses | {f"validation_{name}": value for name, value in epoch.figures.items()}


class TensorBoardLog:
    """Does nothing unless TensorBoard is installed.

    An object store cannot append, so each epoch has a file of its own until the run ends.
    """

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._is_installed = find_spec("tensorboard") is not None

    def add(self, epoch: Epoch) -> None:
        if self._is_installed:
            with suppress(StorageError):  # `finish` writes it again, so a brief outage ends no run
                self._file(epoch.number).write_bytes(_events([epoch]))

    def finish(self, history: Sequence[Epoch]) -> None:
        if not self._is_installed or not history:
            return
        # Under the first name, which a TensorBoard that is watching does not read again.
        self._file(1).write_bytes(_events(history))
        for entry in list(self._folder.walk()):
            if entry.path.endswith(".dermray") and entry.path != self._file(1).name:
                (self._folder / entry.path).delete()

    def _file(self, epoch: int) -> Location:
        return self._folder / f"events.out.tfevents.{epoch:010}.dermray"


def _events(epochs: Sequence[Epoch]) -> bytes:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    started, buffer = time.time() - 60 * epochs[-1].minutes, io.BytesIO()
    for epoch in epochs:
        event = Event(wall_time=started + 60 * epoch.minutes, step=epoch.number)
        for name, value in _scalars(epoch).items():
            event.summary.value.add(tag=name, simple_value=value)
        RecordWriter(buffer).write(event.SerializeToString())
    return buffer.getvalue()
