"""A network in another process of this machine, reached through shared memory."""

import pickle
import selectors
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from queue import LifoQueue
from typing import Any

import numpy as np

from dermray.model.runtimes.requests import Answer, BatchingRuntime, Request

_ALIGNMENT = 64


class Channel:
    """Carries one message at a time, each way in turn. Its arrays go through shared memory."""

    def __init__(self, connection: Connection, memory: np.ndarray) -> None:
        self.connection, self._memory = connection, memory

    def send(self, message: object) -> None:
        arrays: list[pickle.PickleBuffer] = []
        rest = pickle.dumps(message, protocol=5, buffer_callback=arrays.append)
        self.connection.send_bytes(pickle.dumps((rest, self._write(arrays))))

    def _write(self, arrays: list[pickle.PickleBuffer]) -> list[tuple[int, int]]:
        spans, start = [], 0
        for array in arrays:
            data = np.frombuffer(array.raw(), np.uint8)
            self._memory[start : start + len(data)] = data  # NumPy lets other threads run meanwhile
            spans.append((start, start + len(data)))
            start += len(data) + -len(data) % _ALIGNMENT
        return spans

    def receive(self) -> Any:
        """Its arrays last only until the next message is sent."""
        rest, spans = self.connection.recv()
        return pickle.loads(rest, buffers=[self._memory[start:stop] for start, stop in spans])


class RemoteRuntime(BatchingRuntime):
    """Stands for one member's runtime. The calling thread waits for its answer."""

    def __init__(self, member: int, side: int, capacity: int, idle: LifoQueue[Channel]) -> None:
        super().__init__(side, capacity, renders_on_device=True)
        self._member, self._idle = member, idle

    def ask(self, request: Request) -> Future[Answer]:
        channel = self._idle.get()
        answer: Future[Answer] = Future()
        try:
            channel.send((self._member, request))
            if isinstance(reply := channel.receive(), Answer):
                answer.set_result(Answer(reply.embeddings.copy(), reply.spatial.copy()))
            else:
                answer.set_exception(RuntimeError(reply))
        finally:
            self._idle.put(channel)
        return answer


def answer_requests(channels: Sequence[Channel], runtimes: Sequence[BatchingRuntime]) -> None:
    """Pass one process's requests to the members' runtimes, until that process ends."""
    with selectors.DefaultSelector() as selector, suppress(EOFError, OSError):
        for channel in channels:
            selector.register(channel.connection, selectors.EVENT_READ, channel)
        while True:
            for key, _ in selector.select():
                member, request = key.data.receive()
                runtimes[member].ask(request).add_done_callback(partial(_reply, key.data))


def _reply(channel: Channel, answer: Future[Answer]) -> None:
    with suppress(OSError):  # the process that asked has ended
        try:
            channel.send(answer.result())
        except Exception as error:  # as text, or the other process would import torch to read it
            channel.send(f"{type(error).__name__}: {error}")
