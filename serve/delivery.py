"""A job's updates as one JSON body, or as server-sent events."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import TypeVar

from serve.api.errors import CONTEXT_FULL, HttpError
from serve.api.exchange import Exchange
from serve.api.protocol import Json, to_json
from serve.worker import Batch, Job

T = TypeVar("T")

KEEP_ALIVE_SECONDS = 10.0
_MANY_TOKENS = 1000  # more than this are not worked through on the event loop, where they would hold up every stream


async def whole_body(exchange: Exchange, job: Job) -> bytes:
    async for batch in job.batches(KEEP_ALIVE_SECONDS):
        await _consume(list, exchange, batch)
    return await asyncio.to_thread(lambda: to_json(exchange.whole()))


async def event_stream(exchange: Exchange, job: Job, failed: Callable[[HttpError], None]) -> AsyncGenerator[bytes]:
    """One write for all that a step gave."""
    try:
        if data := exchange.frame(exchange.opening()):
            yield data
        if job.done:  # it had no choices
            yield exchange.closing()
        written = time.monotonic()
        async for batch in job.batches(KEEP_ALIVE_SECONDS):
            data = await _consume(exchange.frame, exchange, batch)
            if job.done:
                data += exchange.closing()
            elif not data and time.monotonic() - written >= KEEP_ALIVE_SECONDS:
                data = exchange.frame(exchange.waiting())
            if data:
                yield data
                written = time.monotonic()
    except Exception as error:  # the status has been sent, so the error is an event
        failed(failure := HttpError.of(error))
        yield exchange.failure(failure)


def summary(exchange: Exchange) -> str:
    """For the log."""
    usages = [choice.usage for choice in exchange.choices]
    reasons = ", ".join(dict.fromkeys(choice.finish_reason or "abort" for choice in exchange.choices))
    counts = (
        f"{sum(usage.prompt_tokens for usage in usages)} prompt tokens, "
        f"{sum(usage.cached_tokens for usage in usages)} cached, "
        f"{sum(usage.completion_tokens for usage in usages)} generated, {reasons}"
    )
    return ". ".join([counts if usages else CONTEXT_FULL, *exchange.warnings])


def _events(exchange: Exchange, batch: Batch) -> Iterator[Json]:
    for index, update in batch:
        choice = exchange.choices[index]
        choice.usage, choice.finish_reason = update.usage, update.finish_reason
        yield from exchange.events(index, update)


async def _consume(consumer: Callable[[Iterator[Json]], T], exchange: Exchange, batch: Batch) -> T:
    tokens = sum(len(update.tokens) + len(update.prompt_logprobs or ()) for _, update in batch)
    events = _events(exchange, batch)
    return await asyncio.to_thread(consumer, events) if tokens > _MANY_TOKENS else consumer(events)
