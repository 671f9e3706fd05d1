"""The bound on waiting requests, stated in seconds so that it suits any model and any cluster."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from starlette.exceptions import HTTPException

LONGEST_WAIT = 5.0  # seconds of work that may be queued
_ALWAYS_ADMITTED = 4  # however slow the model, enough to keep it busy
_NEVER_MORE_THAN = 512


def unavailable(cause: str, seconds: float = 1) -> HTTPException:
    return HTTPException(
        503, f"{cause} Try again shortly.", {"Retry-After": f"{math.ceil(seconds)}"}
    )


class Backlog:
    """Counts the requests that are with the replicas, and times how fast they come back."""

    def __init__(self) -> None:
        self.depth = 0
        self._views = 0  # work is counted in views, as one request can cost 64 times another
        # Of the last answers: the busy seconds since the one before, and the views asked for.
        self._gaps: deque[float] = deque(maxlen=32)
        self._sizes: deque[int] = deque(maxlen=32)
        self._last_answer = 0.0

    def require_room(self) -> None:
        wait = self._views * sum(self._gaps) / max(sum(self._sizes), 1)
        if self.depth >= (_ALWAYS_ADMITTED if wait > LONGEST_WAIT else _NEVER_MORE_THAN):
            raise unavailable("The queue is full.", LONGEST_WAIT / 2)

    @contextmanager
    def place(self, views: int) -> Iterator[None]:
        self.require_room()
        joined = monotonic()
        self.depth += 1
        self._views += views
        try:
            yield
        finally:
            self.depth -= 1
            self._views -= views
        now = monotonic()
        self._gaps.append(now - max(joined, self._last_answer))
        self._sizes.append(views)
        self._last_answer = now
