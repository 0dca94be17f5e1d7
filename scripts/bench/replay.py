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

from scripts.bench import Row
from scripts.bench.traces import Arrival

LATENCIES = "first token, ms", "per token, ms", "total, ms"


@dataclass
class Reply:
    """A response as it came. It is parsed afterwards, so that the client's work stays out of the timings."""

    due: float  # when it was to be sent
    chunks: list[tuple[float, bytes]] = field(default_factory=list)
    error: str | None = None


def replay(
    url: str, trace: Sequence[Arrival], api_key: str | None = None, timeout: float = 600, **fields: Any
) -> tuple[Row, list[str]]:
    """A summary of the run, and an error for each request that failed. `fields` go into every request."""
    fields = {"temperature": 0, "ignore_eos": True} | fields
    replies = asyncio.run(_send_all(url.rstrip("/").removesuffix("/v1"), trace, api_key, timeout, fields))
    timings, errors, usages = [], [], defaultdict(list)
    for arrival, reply in zip(trace, replies, strict=True):
        try:
            timing, usage = _timing(arrival, reply, fields["ignore_eos"])
            timings.append(timing)
            usages[arrival.conversation].append(usage)
        except ValueError as error:
            errors.append(str(error))

    start, last = min(arrival.at for arrival in trace), max(arrival.at for arrival in trace)
    seconds = max((reply.chunks[-1][0] for reply in replies if reply.chunks), default=np.inf) - start
    generated = sum(usage["completion_tokens"] for each in usages.values() for usage in each)
    row: Row = {"offered requests/s": (len(trace) - 1) / (last - start) if last > start else "all at once"}
    row |= {"done": len(timings), "failed": len(errors), "tokens": generated, "tokens/s": generated / seconds}
    for index, name in enumerate(LATENCIES):
        values = [value * 1e3 for timing in timings if (value := timing[index]) is not None]
        row[name] = {"median": np.median(values), "p99": np.percentile(values, 99)} if values else None
    turns = [pair for user, each in usages.items() if user is not None for pair in pairwise(each)]
    return row | {"prompts reused": _reused(turns)}, errors


def _reused(pairs: list[tuple[dict[str, Any], dict[str, Any]]]) -> float | None:
    """The fraction of each turn's prompt that the next did not compute again. None if the server does not say."""
    if not pairs or not all(later.get("prompt_tokens_details") for _, later in pairs):
        return None
    cached = sum(min(later["prompt_tokens_details"]["cached_tokens"], turn["prompt_tokens"]) for turn, later in pairs)
    return cached / sum(turn["prompt_tokens"] for turn, _ in pairs)


async def _send_all(
    url: str, trace: Sequence[Arrival], api_key: str | None, timeout: float, fields: dict[str, Any]
) -> list[Reply]:
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {})
    connector = aiohttp.TCPConnector(limit=0)  # a cap on connections would close the loop
    session = aiohttp.ClientSession(connector=connector, headers=headers, timeout=aiohttp.ClientTimeout(timeout))
    async with session:
        if not fields.get("model"):
            async with session.get(f"{url}/v1/models", raise_for_status=True) as response:
                fields = fields | {"model": (await response.json())["data"][0]["id"]}
        fields = fields | {"stream": True, "stream_options": {"include_usage": True}}
        replies, turns, alone = [Reply(arrival.at) for arrival in trace], defaultdict(list), []
        for arrival, reply in zip(trace, replies, strict=True):
            if arrival.conversation is None:
                alone.append((json.dumps(fields | {"prompt": arrival.prompt, "max_tokens": arrival.max_tokens}), reply))
            else:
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

        await asyncio.gather(*(send("completions", *each) for each in alone), *map(converse, turns.values()))
        return replies


def _events(reply: Reply) -> Iterator[tuple[float, dict[str, Any]]]:
    rest = b""
    for at, chunk in reply.chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                yield at, json.loads(line[5:])


def _timing(arrival: Arrival, reply: Reply, exact: bool) -> tuple[tuple[float | None, ...], dict[str, Any]]:
    """A reply's three latencies, in seconds, and its usage. A ValueError unless the server did all of the work."""
    if reply.error:
        raise ValueError(reply.error)
    times, usage = [], None
    for at, event in _events(reply):
        if "error" in event:
            raise ValueError(f"the stream failed: {event['error']}")
        # A chat's first event only names the role, and may come before prefill has ended.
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
    return (times[0], (times[-1] - times[0]) / (tokens - 1) if tokens > 1 else None, times[-1]), usage
