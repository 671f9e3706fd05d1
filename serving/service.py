"""The ingress's state: the way to the replicas, the queue, the index and the metrics."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Protocol

from starlette.exceptions import HTTPException

from dermray.console import counted, say, warn
from dermray.errors import UserError
from dermray.model.folder import Model
from dermray.model.views import FULL_VIEWS
from dermray.serving.answering import Answer, Question, blank_question
from dermray.serving.backlog import Backlog, unavailable
from dermray.serving.metrics import Metrics

if TYPE_CHECKING:
    from dermray.retrieval.index import Index

_ANSWER_SECONDS = 90  # long enough to replace a replica, or to give up on a decoder that hangs
_PING_SECONDS = 1
_WARM_UP_RETRY_SECONDS = 1
_INDEX_CHECK_SECONDS = 1


class Replicas(Protocol):
    async def __call__(self, question: Question) -> Answer | UserError: ...

    async def ping(self) -> None:
        """Returns once some replica is running."""


class Service:
    """`replicas` may be set later: until they have answered once, the service is not ready."""

    def __init__(self, model: Model, index: str | None, replicas: Replicas | None = None) -> None:
        self.spec, self.card, self.replicas = model.spec, model.card(), replicas
        self._fingerprint = model.spec.fingerprint
        self.backend: str | None = None
        self.warm_up_failure: str | None = None
        self.has_index = bool(index)
        self.index: Index | None = None  # None too while the latest commit cannot be used
        self._last_usable_index: Index | None = None
        self._index_fault = ""
        self._index_lock, self._index_checked = asyncio.Lock(), 0.0
        self._ping: asyncio.Task[bool] | None = None
        self.backlog, self.metrics = Backlog(), Metrics()
        self.metrics.queue_depth.set_function(lambda: self.backlog.depth)
        if index:
            from dermray.retrieval.index import open_index

            self._use(open_index(index))

    def require_warm(self) -> None:
        """Enough to take a request, which can wait while a lost replica is replaced."""
        if self.backend is None:
            raise unavailable("The model is warming up.", 5)

    async def require_ready(self) -> None:
        """Probes need no token and skip the queue, so all that arrive together share one ping."""
        self.require_warm()
        if self._ping is None or self._ping.done():
            self._ping = asyncio.create_task(self._has_replica())
        if not await asyncio.shield(self._ping):
            raise unavailable("The model is restarting.", 5)

    async def answer(self, questions: Sequence[Question], is_diagnosis: bool) -> list[Answer]:
        """A lesion's photos take one place in the queue, so that all are admitted or none."""
        started = time.perf_counter()
        views = sum(self.spec.typical_views if q.views == "auto" else q.views for q in questions)
        answers = []
        with self.backlog.place(views):
            replies = await asyncio.gather(*map(self._ask, questions), return_exceptions=True)
            for number, reply in enumerate(replies, 1):
                if isinstance(reply, UserError) and len(replies) > 1:
                    raise type(reply)(f"image {number} of {len(replies)}: {reply}")
                if isinstance(reply, BaseException):
                    raise reply
                answers.append(reply)
        # On a cluster each new replica opens the model by its name, which may have been reused.
        if any(answer.prediction.model != self._fingerprint for answer in answers):
            raise HTTPException(500, "The model's folder has changed. Deploy the service again.")
        for answer in answers:
            self.metrics.count_answer(answer, time.perf_counter() - started, is_diagnosis)
        return answers

    async def current_index(self) -> Index | None:
        """The latest commit, so that an erased case is gone from the very next request.

        Requests that wait together share one check, provided that it began after they came.
        """
        asked = time.monotonic()
        async with self._index_lock:
            if self._last_usable_index is not None and self._index_checked <= asked:
                began = time.monotonic()
                await asyncio.to_thread(self._check_index, self._last_usable_index)
                self._index_checked = began
        return self.index

    @asynccontextmanager
    async def running(self, _app: object) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(self._warm_up()), asyncio.create_task(self._follow_index())]
        yield
        for task in tasks:
            task.cancel()

    async def _ask(self, question: Question) -> Answer:
        assert self.replicas
        try:
            answer = await asyncio.wait_for(self.replicas(question), _ANSWER_SECONDS)
        except TimeoutError:
            raise unavailable("The model did not answer in time.", 10) from None
        if isinstance(answer, UserError):
            raise answer
        return answer

    async def _has_replica(self) -> bool:
        assert self.replicas
        with suppress(TimeoutError, HTTPException):
            await asyncio.wait_for(self.replicas.ping(), _PING_SECONDS)
            return True
        return False

    async def _warm_up(self) -> None:
        """It keeps trying, as on a cluster the next replica may do better."""
        while not self.replicas:
            await asyncio.sleep(0.05)
        while self.backend is None:
            try:
                await self._ask(blank_question(1))
                with self.backlog.place(FULL_VIEWS):  # which gives the queue its first timing
                    backend = (await self._ask(blank_question(FULL_VIEWS))).backend
            except Exception as error:
                failure = str(error).strip().rpartition("\n")[2] or type(error).__name__
                if failure != self.warm_up_failure:
                    warn(f"The model failed its first request. {failure}")
                self.warm_up_failure = failure
                await asyncio.sleep(_WARM_UP_RETRY_SECONDS)
            else:
                self.metrics.model.info({"model": self._fingerprint, "backend": backend})
                self.backend = backend

    async def _follow_index(self) -> None:
        """Opens each new commit early, so that a request seldom has to."""
        while self.has_index:
            await asyncio.sleep(_INDEX_CHECK_SECONDS)
            await self.current_index()

    def _check_index(self, known: Index) -> None:
        """No older commit stands in for one that cannot be used: it may hold an erased patient."""
        try:
            if (index := known.latest()) is not self.index:
                self._use(index)
                say(f"The index now holds {counted(len(index), 'case')}.")
            self._index_fault = ""
        except Exception as error:  # whatever it was, the next commit must still be seen
            self.index = None
            self.metrics.index.info({"version": "", "cases": "0"})
            if self._index_fault != str(error):
                self._index_fault = str(error)
                warn(f"Giving no similar cases until the index can be used again. {error}")

    def _use(self, index: Index) -> None:
        index.require_model(self.spec, "the one being served")
        _ = index.choices  # cached, so that no request waits for them
        self.index = self._last_usable_index = index
        self.metrics.index.info({"version": index.version, "cases": str(len(index))})
