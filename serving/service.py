"""The ingress's state: the way to the replicas, the queue, the index and the metrics."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING

from starlette.exceptions import HTTPException

from dermray.console import counted, say
from dermray.errors import UserError
from dermray.model.folder import Model
from dermray.model.views import FULL_VIEWS
from dermray.serving.answering import Answer, Question, blank_question
from dermray.serving.backlog import Backlog, unavailable
from dermray.serving.metrics import Metrics

if TYPE_CHECKING:
    from dermray.retrieval.index import Index

Replicas = Callable[[Question], Awaitable[Answer | UserError]]

_ANSWER_SECONDS = 90  # long enough to replace a replica, or to give up on a decoder that hangs
_ADAPTIVE_VIEWS = 3  # about what a stopping rule spends
_INDEX_CHECK_SECONDS = 1


class Service:
    """`replicas` may be set later: until they have answered once, the service is not ready."""

    def __init__(self, model: Model, index: str | None, replicas: Replicas | None = None) -> None:
        self.spec, self.card, self.replicas = model.spec, model.card(), replicas
        self.backend: str | None = None
        self.index: Index | None = None
        self.backlog, self.metrics = Backlog(), Metrics()
        self.metrics.queue_depth.set_function(lambda: self.backlog.depth)
        if index:
            from dermray.retrieval.index import open_index

            self._use(open_index(index))

    def require_ready(self) -> None:
        if self.backend is None:
            raise unavailable("The model is warming up.", 5)

    async def answer(self, question: Question, is_diagnosis: bool = True) -> Answer:
        started = time.perf_counter()
        auto = _ADAPTIVE_VIEWS if self.spec.stopping else FULL_VIEWS
        with self.backlog.place(auto if question.views == "auto" else question.views):
            answer = await self._ask(question)
        self.metrics.count_answer(answer, time.perf_counter() - started, is_diagnosis)
        return answer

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

    async def _warm_up(self) -> None:
        while self.backend is None:
            await asyncio.sleep(0.05)
            if self.replicas:
                with suppress(HTTPException):
                    await self._ask(blank_question(1))
                    with self.backlog.place(FULL_VIEWS):  # which gives the queue its first timing
                        backend = (await self._ask(blank_question(FULL_VIEWS))).backend
                    self.metrics.model.info({"model": self.spec.fingerprint, "backend": backend})
                    self.backend = backend

    async def _follow_index(self) -> None:
        """Requests in progress keep the commit that they began with."""
        complaint = ""
        while (index := self.index) is not None:
            await asyncio.sleep(_INDEX_CHECK_SECONDS)
            try:
                if (latest := await asyncio.to_thread(index.latest)) is not index:
                    await asyncio.to_thread(self._use, latest)
                    say(f"The index now holds {counted(len(latest), 'case')}.")
                complaint = ""
            except Exception as error:  # whatever it was, the next commit must still be seen
                if complaint != str(error):
                    say(f"Still searching the index as it was. {(complaint := str(error))}")

    def _use(self, index: "Index") -> None:
        index.require_model(self.spec, "the one being served")
        _ = index.choices  # cached, so that no request waits for them
        self.index = index
        self.metrics.index.info({"version": index.version, "cases": str(len(index))})
