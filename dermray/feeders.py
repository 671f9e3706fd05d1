"""Keeps a GPU busy: several processes score a shard together, and this one runs their network.

Each feeder has an ordinary `ShardScorer` and `Predictor`. Only its runtimes differ: they pass
photos to this process, which batches them.
"""

import ctypes
import math
import mmap
import os
import subprocess
import sys
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe
from queue import LifoQueue
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
import pyarrow as pa

from dermray.errors import UserError
from dermray.model.folder import Model
from dermray.model.predictor import Predictor, Views
from dermray.model.runtimes import Backend, usable_cores
from dermray.model.runtimes.remote import Channel, RemoteRuntime, answer_requests
from dermray.shards import ShardScorer

if TYPE_CHECKING:
    from dermray.model.runtimes.torch import TorchRuntime

_WORTH_FEEDERS = 400  # images; one process scores fewer before feeders would have started
_MAX_FEEDERS = 32
_PHOTOS_AT_ONCE = 8  # in each feeder, so that it has work while some wait for the GPU
_CHANNEL_BYTES = 1 << 30  # only the pages that are written take memory
_CLOSE_ON_EXEC = 1
_PIECES_A_FEEDER = 2
_SMALLEST_PIECE = 16
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class _Job(NamedTuple):
    model: Model
    backend: Backend
    views: Views
    heatmaps: bool


class Scorer:
    """Scores shards in this process, and on a GPU with feeders once the job proves long enough."""

    def __init__(
        self, predictor: Predictor, views: Views, heatmaps: bool = False, cores: int | None = None
    ) -> None:
        self._predictor, self._views, self._heatmaps = predictor, views, heatmaps
        self._here = ShardScorer(predictor, views, heatmaps)
        self._count = min(cores or usable_cores(), _MAX_FEEDERS)
        self._can_feed = self._count > 1 and predictor.runtimes[0].renders_on_device
        self._images = 0
        self._feeders: LifoQueue[_Feeder] = LifoQueue()
        self._started: weakref.WeakSet[_Feeder] = weakref.WeakSet()
        self._pool: ThreadPoolExecutor | None = None
        self._is_closed = False

    def __call__(self, shard: pa.Table) -> pa.Table:
        [rows] = self.map([shard])
        return rows

    def map(self, shards: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Each shard's rows, in order. Feeders go on to the next while the caller stores them."""
        pending: deque[list[Future[pa.Table]]] = deque()
        for shard in shards:
            self._images += len(shard)
            if self._can_feed and self._images >= _WORTH_FEEDERS:
                pending.append(self._share_out(shard))
            else:
                yield self._here(shard)
            if len(pending) > 1:
                yield _joined(pending.popleft())
        yield from map(_joined, pending)

    def close(self) -> None:
        """End the feeders, even in the middle of a shard."""
        self._is_closed = True
        for feeder in list(self._started):
            feeder.end()
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def _share_out(self, shard: pa.Table) -> list[Future[pa.Table]]:
        if self._pool is None:
            self._pool = ThreadPoolExecutor(self._count, "feeder")
            for _ in range(self._count):
                self._feeders.put(self._start_feeder())
            for runtime in self._runtimes:  # while the feeders import their libraries
                runtime.favour_throughput()
        size = max(_SMALLEST_PIECE, math.ceil(len(shard) / self._count / _PIECES_A_FEEDER))
        rows = np.arange(len(shard))
        # Not slices, as the pickle of a slice holds the whole table.
        pieces = [shard.take(piece) for piece in np.split(rows, rows[size::size])]
        return [self._pool.submit(self._score, piece) for piece in pieces]

    @property
    def _runtimes(self) -> "list[TorchRuntime]":
        return cast("list[TorchRuntime]", self._predictor.runtimes)

    def _start_feeder(self) -> "_Feeder":
        model = self._predictor.model
        backbones = [member.backbone for member in model.spec.members]
        if not self._heatmaps or all(backbone.pooled for backbone in backbones):
            names = model.spec.files() - {backbone.weights_file for backbone in backbones}
            model = Model(model.spec, held={name: model.read(name) for name in names})
        job = _Job(model, self._predictor.backend, self._views, self._heatmaps)
        self._started.add(feeder := _Feeder(job, self._runtimes))
        return feeder

    def _score(self, piece: pa.Table) -> pa.Table:
        feeder = self._feeders.get()
        try:
            if (rows := feeder.score(piece)) is None and not self._is_closed:
                feeder = self._start_feeder()
                rows = feeder.score(piece)
        finally:
            self._feeders.put(feeder)
        if rows is None:
            raise UserError(
                f"A worker kept dying on the images from {piece['path'][0]} to "
                f"{piece['path'][-1]}. Finished rows are saved; run the command again."
            )
        return rows


def _joined(pieces: list[Future[pa.Table]]) -> pa.Table:
    return pa.concat_tables(piece.result() for piece in pieces)


class _Feeder:
    """A child process. It is a new interpreter, so it never runs the user's script again."""

    def __init__(self, job: _Job, runtimes: "Sequence[TorchRuntime]") -> None:
        self._unsent_job: _Job | None = job
        ours, theirs = zip(*(Pipe() for _ in range(1 + _PHOTOS_AT_ONCE)), strict=True)
        with ExitStack() as passed:
            memory = _shared_memory(_PHOTOS_AT_ONCE * _CHANNEL_BYTES)
            passed.callback(os.close, memory)
            descriptors = [memory, *(passed.enter_context(end).fileno() for end in theirs)]
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *map(str, descriptors)],
                env=dict(os.environ, PYTHONPATH=os.pathsep.join(map(str, sys.path))) | _ONE_THREAD,
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )
            self.end = weakref.finalize(self, _end, self.process)
            self._control, channels = ours[0], _channels(memory, ours[1:])
        threading.Thread(target=answer_requests, args=(channels, runtimes), daemon=True).start()

    def score(self, piece: pa.Table) -> pa.Table | None:
        """None if the process died."""
        try:
            if self._unsent_job:  # sending waits for the process to start, so was put off
                self._control.send(self._unsent_job)
                self._unsent_job = None
            self._control.send(piece)
            reply = self._control.recv()
        except (EOFError, OSError):
            self.end()
            return None
        if isinstance(reply, Exception):
            raise reply
        return reply


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()


def _shared_memory(size: int) -> int:
    """Its file descriptor. It is not in /dev/shm, which is small in containers and outlives us."""
    # Python builds for older Linux, such as uv's, lack `os.memfd_create`.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"dermray", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.ftruncate(descriptor, size)
    return descriptor


def _channels(memory: int, connections: Sequence[Connection]) -> list[Channel]:
    shares = np.frombuffer(mmap.mmap(memory, 0), np.uint8).reshape(len(connections), -1)
    return list(map(Channel, connections, shares))


def _feed(control: Connection, channels: Sequence[Channel]) -> None:
    """A feeder's life."""
    job: _Job = control.recv()
    idle: LifoQueue[Channel] = LifoQueue()
    for channel in channels:
        idle.put(channel)
    runtimes = [
        RemoteRuntime(index, member.backbone.image_size, 2 * len(channels), idle)
        for index, member in enumerate(job.model.spec.members)
    ]
    scorer = ShardScorer(Predictor(job.model, job.backend, 1, runtimes), job.views, job.heatmaps)
    while True:
        piece = control.recv()
        try:
            reply = scorer(piece)
        except Exception as error:
            error.add_note(f"In a feeder:\n{traceback.format_exc()}")
            reply = error
        control.send(reply)


if __name__ == "__main__":
    with suppress(EOFError, OSError):  # the parent has gone
        shared, *ends = map(int, sys.argv[1:])
        _feed(Connection(ends[0]), _channels(shared, [Connection(end) for end in ends[1:]]))
