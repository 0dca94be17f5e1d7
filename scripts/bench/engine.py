"""Measures a whole engine under load, on random weights with forced draft acceptance. It first times start-up."""

import argparse
import gc
import inspect
import json
import statistics
import time
import urllib.request
from collections.abc import Iterable, Iterator
from functools import partial

import jax
import numpy as np
import psutil

from jgdn.engine.engine import Engine
from jgdn.engine.prompts import build
from scripts.bench import Row, forced, in_subprocess, measure, vllm_runs
from scripts.bench.profile import profile_call, profile_steps
from serve.app import serving
from serve.settings import Settings

STREAMS = 32
VLLM_DRAFTS = 1, 2, 3  # for the batch, which is all that vLLM is timed on here


def batch_seconds(engine: Engine, lengths: Iterable[int], max_tokens: int) -> float:
    """The time for requests that all arrive at once, with prompts that the prefix cache has not seen."""
    prompts = [measure.random_prompt(engine, length) for length in lengths]
    start = time.perf_counter()
    completions = engine.generate(prompts, max_tokens=max_tokens, **measure.SAMPLING)
    seconds = time.perf_counter() - start
    assert all(len(completion.token_ids) == max_tokens for completion in completions)
    return seconds


def batch_lengths(args: argparse.Namespace) -> list[int]:
    return (np.random.default_rng(0).integers(50, 601, 8 * STREAMS) * args.prompt_tokens // 1024 + 1).tolist()


def batch(engine: Engine, args: argparse.Namespace) -> Iterator[Row]:
    """An offline job. On the default sizes it is 256 prompts of 50 to 600 tokens, with 256 out."""
    lengths = batch_lengths(args)
    yield {"A batch, tokens/s": len(lengths) * args.max_tokens / batch_seconds(engine, lengths, args.max_tokens)}


def over_http(engine: Engine, prompt_tokens: int, max_tokens: int, *load: str) -> list[Row]:
    """The rows of the `serve` subcommand, which runs in a process of its own, as a client would."""
    sizes = f"--prompt-tokens={prompt_tokens}", f"--max-tokens={max_tokens}", f"--vocab-size={engine.config.vocab_size}"
    fields = json.dumps(measure.SAMPLING)
    with serving(engine, Settings()) as url:
        return in_subprocess("serve", "--url", url, "--fields", fields, *sizes, *load)


def http(engine: Engine, args: argparse.Namespace) -> Iterator[Row]:
    sizes, before = (args.prompt_tokens // 8, 2 * args.max_tokens), engine.stats()
    own = STREAMS * sizes[1] / batch_seconds(engine, STREAMS * [sizes[0]], sizes[1])
    served = over_http(engine, *sizes, "--rate=inf", f"--requests={STREAMS}")[0]["tokens/s"]
    after = engine.stats()
    accepted = (after.accepted_tokens - before.accepted_tokens) / max(after.drafts - before.drafts, 1)
    yield {"Tokens a step": 1 + accepted, "Engine, tokens/s": own, "HTTP, tokens/s": served, "Ratio": served / own}


def turn(engine: Engine, args: argparse.Namespace) -> Iterator[Row]:
    """An agent's next turn, by default 500 tokens after 100,000 cached: over HTTP, and from its token ids.

    For a real vocabulary, --shape must be a folder with a tokenizer.
    """
    source = inspect.getsource(argparse)
    size = args.prompt_tokens // 2 * len(source) // len(engine.tokenizer.encode(source))  # in characters
    messages, fields = list[dict[str, str]](), {"max_tokens": 1, "chat_template_kwargs": {"enable_thinking": False}}

    def add_turn() -> None:
        code = (source * 2)[len(messages) * size // 2 % len(source) :][:size]
        messages.extend(
            [{"role": "assistant", "content": "Done."}] * bool(messages) + [{"role": "user", "content": code}]
        )

    def posted() -> float:
        body, start = json.dumps({"messages": messages, **fields}).encode(), time.perf_counter()
        urllib.request.urlopen(f"{url}/v1/chat/completions", body).read()
        return time.perf_counter() - start

    while not messages or len(build(engine.builder, messages, fields).prompt) < 98 * args.prompt_tokens:
        add_turn()
    served, own = [], []
    with serving(engine, Settings()) as url:
        posted()
        for _ in range(3):
            add_turn()
            prompt, start = build(engine.builder, messages, fields).prompt, time.perf_counter()
            usage = engine.generate(prompt, max_tokens=1).usage
            own.append(time.perf_counter() - start)
            add_turn()
            served.append(posted())
    times = {"Over HTTP, ms": statistics.median(served) * 1e3, "From ids, ms": statistics.median(own) * 1e3}
    if jax.default_backend() == "gpu":
        add_turn()
        kernels = profile_call(partial(engine.generate, build(engine.builder, messages, fields).prompt, max_tokens=1))
        times["Its kernels, ms"] = sum(kernel["ms"] for kernel in kernels)
    yield {"Cached tokens": usage.cached_tokens, "New": usage.prompt_tokens - usage.cached_tokens} | times


def prefix(engine: Engine, args: argparse.Namespace) -> Iterator[Row]:
    """The prefix cache's overhead. It is switched on and off in one engine, so both sides meet an equally hot GPU."""
    scheduler = engine._loop.scheduler
    configured = scheduler.cache
    times: dict[bool, list[float]] = {True: [], False: []}
    for caching in (True, False, False, True):
        engine.reset_prefix_cache()
        engine._loop.call(partial(setattr, scheduler, "cache", configured if caching else None))
        times[caching].append(batch_seconds(engine, STREAMS * [args.prompt_tokens], args.max_tokens // 2))
    cached, uncached = map(statistics.mean, times.values())
    yield {"With the prefix cache, s": cached, "Without, s": uncached, "Ratio": cached / uncached}


def scaling(engine: Engine, args: argparse.Namespace) -> Iterator[Row]:
    """Time and memory when the prompt, the output or the queue is ten times as long."""
    cases = [(1, 2 * args.prompt_tokens * times, 1) for times in (1, 10)]
    cases += [(1, 16, args.max_tokens // 2 * times) for times in (1, 10)]
    cases += [(STREAMS * times, args.prompt_tokens // 16, args.max_tokens // 16) for times in (1, 10)]
    for requests, length, max_tokens in cases:
        seconds = batch_seconds(engine, requests * [length], max_tokens)
        row = {"Requests, tokens in, out": [requests, length, max_tokens], "Seconds": seconds}
        peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)
        yield row | {"Host, MB": psutil.Process().memory_info().rss // 10**6, "Device's peak, MB": peak // 10**6}


def sweep(engine: Engine, args: argparse.Namespace) -> Iterator[Row]:
    load = ["--rate", *map(str, args.rate), f"--seconds={args.seconds}", *[f"--plot={args.plot}"] * bool(args.plot)]
    yield from over_http(
        engine, args.prompt_tokens, args.max_tokens, *load, "--title=Random weights, forced acceptance"
    )


def chats(engine: Engine, args: argparse.Namespace) -> Iterator[Row]:
    yield from over_http(engine, 4 * args.prompt_tokens, args.max_tokens // 4, f"--users={args.users}")


def busy(engine: Engine, args: argparse.Namespace) -> Iterator[Row]:
    """GPU utilisation with a queue, so that requests keep ending and starting."""
    lengths = [args.max_tokens * (1 + index % 8) // 8 for index in range(4 * STREAMS)]
    with measure.submitted(engine, args.prompt_tokens // 4, lengths):
        time.sleep(1)
        yield {"Device busy, %": 100 * profile_steps(engine, 1)[0]}
        assert engine.stats().running, "the load ended before the profile did"


PARTS = {part.__name__: part for part in (batch, http, turn, prefix, scaling, sweep, chats, busy)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", nargs="*", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rate", nargs="+", type=float, default=[1, 2, 4, 6, 8, 10], help="requests a second")
    parser.add_argument("--seconds", type=float, default=8, help="how long requests arrive at each rate")
    parser.add_argument("--prompt-tokens", type=int, default=1024, help="in the sweep; the other parts scale with it")
    parser.add_argument("--max-tokens", type=int, default=256, help="likewise")
    parser.add_argument("--users", type=int, default=64, help="conversations in the chats")
    parser.add_argument("--plot", metavar="FILE", help="draw the sweep here")
    vllm_runs.add_arguments(parser)
    measure.add_engine_arguments(parser)


def run(args: argparse.Namespace) -> Iterator[Row]:
    lengths, began = batch_lengths(args), time.time()
    for drafts, report in vllm_runs.reports(args, VLLM_DRAFTS, batch=lengths, max_tokens=args.max_tokens).items():
        yield {"vLLM's drafts": drafts, "Its batch, tokens/s": len(lengths) * args.max_tokens / report["batch"]}
    started = psutil.Process().create_time() + time.time() - began  # as if vLLM had taken no time
    with measure.start(args, forced.ForcedEngine) as engine:
        yield {"Ready after, s": engine.ready_at - started, "Memory": str(engine._memory)}
        gc.freeze()  # as the server does
        for part in args.only:
            yield from PARTS[part](engine, args)
        yield {"Compilations after ready": engine.stats().compilations_after_ready}
