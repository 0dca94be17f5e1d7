"""Sends a trace to an OpenAI-compatible server, and times what comes back."""

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import aiohttp
import numpy as np

from scripts.bench.traces import Arrival

LATENCIES = {"first_token": "first token", "per_token": "per token", "total": "total"}


@dataclass
class Reply:
    """Bytes as they came. They are parsed afterwards, so that the client's work stays out of the timings."""

    due: float  # when it was to be sent
    chunks: list[tuple[float, bytes]] = field(default_factory=list)
    error: str | None = None


@dataclass(frozen=True)
class Timing:
    first_token: float
    per_token: float | None  # the mean after the first token; speculated tokens come in bursts
    total: float
    usage: dict[str, Any]


def run(
    url: str, trace: Sequence[Arrival], *, api_key: str | None = None, timeout: float = 600, **fields: Any
) -> dict[str, Any]:
    """Replay `trace` and summarise it, with times in seconds. `fields` go into every request."""
    fields = {"temperature": 0, "ignore_eos": True} | fields
    replies = asyncio.run(_replay(url.rstrip("/").removesuffix("/v1"), trace, api_key, timeout, fields))
    timings, errors, usages = [], [], defaultdict(list)
    for arrival, reply in zip(trace, replies, strict=True):
        try:
            timings.append(_timing(arrival, reply, fields["ignore_eos"]))
            if arrival.conversation is not None:
                usages[arrival.conversation].append(timings[-1].usage)
        except ValueError as error:
            errors.append(str(error))

    start, last = min(arrival.at for arrival in trace), max(arrival.at for arrival in trace)
    seconds = max((reply.chunks[-1][0] for reply in replies if reply.chunks), default=np.inf) - start
    generated = sum(timing.usage["completion_tokens"] for timing in timings)
    summary: dict[str, Any] = {
        "offered_rate": (len(trace) - 1) / (last - start) if last > start else None,
        "completed": len(timings),
        "errors": errors,
        "generated_tokens": generated,
        "reused": _reused([pair for turns in usages.values() for pair in pairwise(turns)]),
        "requests_per_second": len(timings) / seconds,
        "tokens_per_second": generated / seconds,
        "prompt_tokens_per_second": sum(timing.usage["prompt_tokens"] for timing in timings) / seconds,
    }
    for name in LATENCIES:
        values = [value for timing in timings if (value := getattr(timing, name)) is not None]
        summary[name] = {"median": np.median(values), "p99": np.percentile(values, 99)} if values else None
    return summary


def _reused(pairs: list[tuple[dict[str, Any], dict[str, Any]]]) -> float | None:
    """The share of each turn's prompt that the next did not compute again. None if the server does not say."""
    if not pairs or not all(later.get("prompt_tokens_details") for _, later in pairs):
        return None
    cached = sum(min(later["prompt_tokens_details"]["cached_tokens"], turn["prompt_tokens"]) for turn, later in pairs)
    return cached / sum(turn["prompt_tokens"] for turn, _ in pairs)


async def _replay(
    url: str, trace: Sequence[Arrival], api_key: str | None, timeout: float, fields: dict[str, Any]
) -> list[Reply]:
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {})
    connector = aiohttp.TCPConnector(limit=0)  # a cap on connections would close the loop
    async with aiohttp.ClientSession(
        connector=connector, headers=headers, timeout=aiohttp.ClientTimeout(timeout)
    ) as session:
        if not fields.get("model"):
            async with session.get(f"{url}/v1/models", raise_for_status=True) as response:
                fields = fields | {"model": (await response.json())["data"][0]["id"]}
        fields = fields | {"stream": True, "stream_options": {"include_usage": True}}
        bodies = [json.dumps(fields | {"prompt": a.prompt, "max_tokens": a.max_tokens}) for a in trace]
        replies = [Reply(arrival.at) for arrival in trace]
        alone = [index for index, arrival in enumerate(trace) if arrival.conversation is None]
        turns = defaultdict(list)
        for arrival, reply in zip(trace, replies, strict=True):
            if arrival.conversation is not None:
                turns[arrival.conversation].append((arrival, reply))
        start = time.perf_counter()

        async def send(route: str, body: str, reply: Reply) -> None:
            await asyncio.sleep(start + reply.due - time.perf_counter())
            try:
                async with session.post(f"{url}/v1/{route}", data=body) as response:
                    if response.status != 200:
                        reply.error = f"HTTP {response.status}: {(await response.text())[:300]}"
                        return
                    async for chunk in response.content.iter_any():
                        reply.chunks.append((time.perf_counter() - start, chunk))
            except (aiohttp.ClientError, TimeoutError) as error:
                reply.error = repr(error)

        async def converse(turns: list[tuple[Arrival, Reply]]) -> None:
            messages: list[dict[str, Any]] = []
            for arrival, reply in turns:
                messages.append({"role": "user", "content": arrival.prompt})
                reply.due = max(reply.due, time.perf_counter() - start)
                body = fields | {"messages": messages, "max_tokens": arrival.max_tokens}
                await send("chat/completions", json.dumps(body), reply)
                deltas = [choice["delta"] for _, event in _events(reply) for choice in event.get("choices", ())]
                messages.append({"role": "assistant", "content": "".join(d.get("content") or "" for d in deltas)})

        await asyncio.gather(
            *(send("completions", bodies[i], replies[i]) for i in alone), *map(converse, turns.values())
        )
        return replies


def _events(reply: Reply) -> Iterator[tuple[float, dict[str, Any]]]:
    rest = b""
    for at, chunk in reply.chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                yield at, json.loads(line[5:])


def _timing(arrival: Arrival, reply: Reply, exact: bool) -> Timing:
    """Raises ValueError unless the server did all of the work that was asked for."""
    if reply.error:
        raise ValueError(reply.error)
    times, usage = [], None
    for at, event in _events(reply):
        if "error" in event:
            raise ValueError(f"the stream failed: {event['error']}")
        # A chat's first event only names the role, and may come before the prompt has been read.
        said = [{name for name, value in c.get("delta", {}).items() if value} for c in event.get("choices", ())]
        if said and said != [{"role"}]:
            times.append(at - reply.due)
        usage = event.get("usage") or usage
    if not times or not usage:
        raise ValueError("the stream ended without tokens or usage")
    tokens = usage["completion_tokens"]
    if tokens > arrival.max_tokens or (exact and tokens < arrival.max_tokens):
        raise ValueError(f"asked for {arrival.max_tokens} tokens and got {tokens}")
    if isinstance(arrival.prompt, list) and usage["prompt_tokens"] != len(arrival.prompt):
        raise ValueError(f"sent {len(arrival.prompt)} prompt tokens and the server counted {usage['prompt_tokens']}")
    return Timing(times[0], (times[-1] - times[0]) / (tokens - 1) if tokens > 1 else None, times[-1], usage)
