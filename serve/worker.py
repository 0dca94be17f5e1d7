"""Carries updates from the engine's thread to the coroutines that wait for them."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from jgdn.engine.results import Update
from jgdn.errors import Aborted, EngineError
from serve.api.errors import HttpError
from serve.api.handler import ApiHandler
from serve.metrics import Metrics

if TYPE_CHECKING:
    from jgdn.engine.engine import Engine

MAX_UNREAD_TOKENS = 32_768  # held for a stream whose socket is full

Updates = list[tuple[int, Update]]  # each with the index of its choice


class Job:
    """The engine's requests for one HTTP request. Only the event loop touches it."""

    def __init__(self, handler: ApiHandler, metrics: Metrics, arrived: float) -> None:
        # Each unfinished choice, with the times of its first and last updates once it has had one.
        self.running: dict[int, tuple[float, float] | None] = dict.fromkeys(range(len(handler.requests)))
        self.cancel: Callable[[], None] = lambda: None
        self.started = False  # its grammar, if any, has compiled
        self._metrics, self._streamed = metrics, handler.stream
        self._arrived, self._submitted = arrived, time.monotonic()
        self._most_tokens = 0
        self._unread: Updates = []
        self._unread_tokens = 0
        self._error: BaseException | None = None
        self._changed = asyncio.Event()

    @property
    def done(self) -> bool:
        """Every choice has finished, and all of its updates have been read."""
        return not (self.running or self._unread or self._error)

    async def batches(self, patience: float) -> AsyncIterator[Updates]:
        """Everything that has arrived since the last batch, which after `patience` seconds may be nothing."""
        while not self.done:
            timer = asyncio.get_running_loop().call_later(patience, self._changed.set)
            await self._changed.wait()
            timer.cancel()
            self._changed.clear()
            batch, self._unread, self._unread_tokens = self._unread, [], 0
            yield batch
            if self._error and not self._unread:
                raise self._error

    def receive(self, choice: int, update: Update, now: float) -> None:
        if choice not in self.running:  # cancelled while this update was on its way
            return
        if update.error:
            self.abort(update.error)
            return
        if times := self.running[choice]:
            self._metrics.next_tokens(now - times[1])
        else:
            self._metrics.first_token(now - self._arrived, update.usage.queue_seconds)
        first = times[0] if times else now
        self.running[choice] = first, now
        if update.finish_reason:
            self._metrics.finished(update.finish_reason, now - self._arrived)
            self._metrics.completed(update.usage, first - self._submitted, now - first)
            self._most_tokens = max(self._most_tokens, update.usage.completion_tokens)
            del self.running[choice]
            if not self.running:
                self._metrics.all_completed(self._most_tokens)
        self._unread.append((choice, update))
        self._unread_tokens += len(update.tokens)
        self._changed.set()
        if self._streamed and self._unread_tokens > MAX_UNREAD_TOKENS:
            self._unread = []
            self.abort(HttpError(408, f"The client fell {MAX_UNREAD_TOKENS} tokens behind.", code="client_too_slow"))

    def abort(self, error: BaseException | None = None) -> None:
        """Cancel whatever still runs. With an error, the reader gets it after the updates that came before it."""
        self.cancel()
        for _ in self.running if self.started else ():
            self._metrics.finished("error" if error else "abort", time.monotonic() - self._arrived)
        self.running.clear()
        self._error = self._error or error
        self._changed.set()


class Worker:
    """Submits jobs. The engine's thread only appends to a queue, and wakes the loop if it is not already due to."""

    def __init__(self, engine: "Engine", metrics: Metrics) -> None:
        self._engine = engine
        self._metrics = metrics
        self._loop = asyncio.get_running_loop()
        self._jobs: set[Job] = set()
        self._mail: deque[tuple[Job, int, Update, float]] = deque()
        self._woken = False

    @contextlib.asynccontextmanager
    async def run(self, handler: ApiHandler, arrived: float, patience: float) -> AsyncIterator[Job]:
        """Waits for the grammar, which may be refused. Leaving the block, for any reason, frees the job's slots.

        A stream whose grammar is still queued after `patience` seconds begins anyway, so that it can be kept alive.
        """
        job, client = Job(handler, self._metrics, arrived), self._engine.client
        submission = client.submit(enumerate(handler.requests), partial(self._post, job))
        job.cancel = partial(client.cancel, submission)
        self._jobs.add(job)
        try:
            while not submission.started.done():
                await asyncio.wait([asyncio.wrap_future(submission.started)], timeout=patience)
                if handler.stream and client.is_queued(submission):
                    break
            if submission.started.done() and (error := submission.started.result()):
                raise self._blame(error)
            job.started = True
            yield job
        finally:
            self._jobs.remove(job)
            job.abort()

    def abort_all(self, error: BaseException) -> None:
        for job in self._jobs:
            if job.running:
                job.abort(error)

    def _post(self, job: Job, choice: int, update: Update) -> None:
        self._mail.append((job, choice, update, time.monotonic()))
        if not self._woken:
            self._woken = True
            with contextlib.suppress(RuntimeError):  # the loop has closed, and nobody waits
                self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._woken = False  # before reading, so that an update posted from now on wakes the loop again
        while self._mail:
            job, choice, update, now = self._mail.popleft()
            job.receive(choice, replace(update, error=self._blame(update.error)) if update.error else update, now)

    def _blame(self, error: BaseException) -> BaseException:
        """An EngineError is a 503 only if /health says the same, or if a pause caused it. Any other is a 500."""
        alone = (
            isinstance(error, EngineError) and not isinstance(error, Aborted) and not self._engine.unavailable_reason
        )
        return HttpError(500, str(error), code="generation_failed") if alone else error
