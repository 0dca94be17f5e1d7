"""Writes a job's updates as one JSON body, or as server-sent events."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from typing import TypeVar

from jgdn.engine.results import Update
from jgdn.errors import CONTEXT_FULL
from serve.api.errors import HttpError
from serve.api.handler import ApiHandler
from serve.api.long_answers import MANY_TOKENS, writes_of
from serve.gate import Response, in_turn
from serve.worker import Job, Updates

T = TypeVar("T")
Part = TypeVar("Part")

KEEP_ALIVE_SECONDS = 10.0


async def whole_response(handler: ApiHandler, job: Job) -> Response:
    tokens = 0
    async for batch in job.batches(KEEP_ALIVE_SECONDS):
        tokens += _tokens_in(handler, batch)
        await _consume(list, handler.events, handler, batch)
    return await _run(lambda: Response.json(handler.whole()), tokens)


async def event_stream(handler: ApiHandler, job: Job, failed: Callable[[HttpError], None]) -> AsyncGenerator[bytes]:
    """The stream's writes: one for all that a step gave, unless that is long."""
    try:
        if data := handler.frame(handler.opening()):
            yield data
        if job.done:  # it had no choices
            yield handler.closing()
        written = time.monotonic()
        async for batch in job.batches(KEEP_ALIVE_SECONDS):
            writes = await _consume(writes_of, handler.framed, handler, batch)
            if job.done:
                writes[-1] += handler.closing()
            elif not any(writes) and time.monotonic() - written >= KEEP_ALIVE_SECONDS:
                writes = [handler.keep_alive()]
            async for data in in_turn(writes):
                yield data
                written = time.monotonic()
    except Exception as error:  # the status has been sent, so the error is an event
        failed(failure := HttpError.of(error))
        yield handler.failure(failure)


def summary(handler: ApiHandler) -> str:
    """The request's counts, for its line in the log."""
    reasons = ", ".join(dict.fromkeys(reason or "abort" for reason in handler.finish_reasons))
    counts = (
        f"{sum(usage.prompt_tokens for usage in handler.usages)} prompt tokens, "
        f"{sum(usage.cached_tokens for usage in handler.usages)} cached, "
        f"{sum(usage.completion_tokens for usage in handler.usages)} generated, {reasons}"
    )
    return ". ".join([counts if handler.usages else CONTEXT_FULL, *handler.warnings])


async def _consume(
    consumer: Callable[[Iterator[Part]], T],
    translate: Callable[[int, Update], Iterable[Part]],
    handler: ApiHandler,
    batch: Updates,
) -> T:
    """Translates a batch of updates for `consumer`."""

    def parts() -> Iterator[Part]:
        for index, update in batch:
            handler.usages[index], handler.finish_reasons[index] = update.usage, update.finish_reason
            yield from translate(index, update)

    return await _run(lambda: consumer(parts()), _tokens_in(handler, batch))


def _tokens_in(handler: ApiHandler, batch: Updates) -> int:
    return sum(handler.tokens_in(index, update) for index, update in batch)


async def _run(work: Callable[[], T], tokens: int) -> T:
    """Does work on so many tokens: off the event loop if they are many, and otherwise without waiting for a thread."""
    return await asyncio.to_thread(work) if tokens > MANY_TOKENS else work()
