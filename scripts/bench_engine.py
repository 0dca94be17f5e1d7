"""Measure a whole engine under load, on random weights with forced acceptance.

    python -m scripts.bench_engine [--only http prefix scaling sweep chats busy] [--plot sweep.png] [ENGINE FLAGS]

It first reports how long the process took to be ready: run it twice for a cold and a warm compilation cache.
"""

import argparse
import gc
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that it also runs as a file

import jax
import psutil

from jgdn.engine import options
from jgdn.engine.engine import Engine
from scripts import bench_serve
from scripts.bench import forced, measure
from scripts.bench.profile import profile
from scripts.bench.timing import card
from serve.app import serving

Figures = Iterator[tuple[str, Any]]
STREAMS = 32


def batch_seconds(engine: Engine, requests: int, prompt_tokens: int, max_tokens: int) -> float:
    """The time for requests that all arrive at once, with prompts that the prefix cache has not seen."""
    prompts = [measure.random_prompt(engine, prompt_tokens) for _ in range(requests)]
    start = time.perf_counter()
    completions = engine.generate(prompts, max_tokens=max_tokens, seed=0, **measure.SAMPLING)
    seconds = time.perf_counter() - start
    assert all(len(completion.token_ids) == max_tokens for completion in completions)
    return seconds


def over_http(engine: Engine, prompt_tokens: int, max_tokens: int, **load: float) -> dict[str, Any]:
    """`bench_serve`'s summary. It runs in a process of its own, as a client would."""
    flags = load | {"prompt-tokens": prompt_tokens, "max-tokens": max_tokens, "vocab-size": engine.config.vocab_size}
    fields = json.dumps({"seed": 0, **measure.SAMPLING})
    with serving(engine) as url, tempfile.NamedTemporaryFile() as report:
        command = [sys.executable, bench_serve.__file__, "--url", url, "--json", report.name, "--fields", fields]
        command += [f"--{name}={value}" for name, value in flags.items()]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return json.load(report)[0]


def http(engine: Engine, args: argparse.Namespace) -> Figures:
    sizes, before = (STREAMS, args.prompt_tokens // 8, 2 * args.max_tokens), engine.stats()
    own = STREAMS * sizes[2] / batch_seconds(engine, *sizes)
    served = over_http(engine, *sizes[1:], rate=math.inf, requests=STREAMS)["tokens_per_second"]
    after = engine.stats()
    accepted, steps = after.accepted_tokens - before.accepted_tokens, after.drafts - before.drafts
    yield "tokens a step", 1 + accepted / max(steps, 1)
    yield "tokens a second, engine", own
    yield "tokens a second, HTTP", served
    yield "HTTP / engine", served / own


def busy(engine: Engine, args: argparse.Namespace) -> Figures:
    """With a queue, so that requests keep ending and starting."""
    lengths = [args.max_tokens * (1 + index % 8) // 8 for index in range(4 * STREAMS)]
    prompts = [measure.random_prompt(engine, args.prompt_tokens // 4) for _ in lengths]
    requests = [
        engine.submit(prompt, engine.params(max_tokens=length, **measure.SAMPLING), lambda _: None)
        for prompt, length in zip(prompts, lengths, strict=True)
    ]
    time.sleep(1)
    yield "share of the time with work on the device", profile(engine, 1).busy
    assert engine.stats().running, "the load ended before the profile did"
    for request in requests:
        engine.cancel(request)


def prefix(engine: Engine, args: argparse.Namespace) -> Figures:
    """One engine's scheduler is switched back and forth, so that both sides meet the same card at the same heat."""
    scheduler = engine._loop.scheduler
    configured = scheduler.cache
    times: dict[bool, list[float]] = {True: [], False: []}
    for caching in (True, False, False, True):
        engine._loop.call(configured.clear if configured else lambda: None)
        engine._loop.call(partial(setattr, scheduler, "cache", configured if caching else None))
        times[caching].append(batch_seconds(engine, STREAMS, args.prompt_tokens, args.max_tokens // 2))
    yield "seconds with the prefix cache", times[True]
    yield "seconds without", times[False]
    yield "with / without", statistics.mean(times[True]) / statistics.mean(times[False])


def scaling(engine: Engine, args: argparse.Namespace) -> Figures:
    cases = {
        "prompt": lambda times: (1, 2 * args.prompt_tokens * times, 1),
        "output": lambda times: (1, 16, args.max_tokens // 2 * times),
        "queue": lambda times: (STREAMS * times, args.prompt_tokens // 16, args.max_tokens // 16),
    }
    for name, sizes in cases.items():
        for times in (1, 10):
            seconds = batch_seconds(engine, *sizes(times))
            host, device = psutil.Process().memory_info().rss, jax.devices()[0].memory_stats() or {}
            memory = {"host GB": host / 1e9, "device peak GB": device.get("peak_bytes_in_use", 0) / 1e9}
            yield f"{name} ×{times} (requests, in, out: {sizes(times)})", {"seconds": seconds, **memory}


def sweep(engine: Engine, args: argparse.Namespace) -> Figures:
    sizes = args.prompt_tokens, args.max_tokens
    summaries = [
        over_http(engine, *sizes, rate=rate, requests=max(2, round(rate * args.seconds))) for rate in args.rate
    ]
    print(bench_serve.table(summaries))
    if args.plot:
        bench_serve.plot({"random weights, forced acceptance,": summaries}, args.plot)
    yield "runs", summaries


def chats(engine: Engine, args: argparse.Namespace) -> Figures:
    summary = over_http(engine, 4 * args.prompt_tokens, args.max_tokens // 4, users=args.users, turns=4)
    yield "share of earlier prompts reused", summary["reused"]


PARTS = {part.__name__: part for part in (http, prefix, scaling, sweep, chats, busy)}


def save(report: dict[str, Any], path: Path | None) -> None:
    if path:
        path.write_text(json.dumps(report, indent=1) + "\n")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", default="27B", help="a shape's name, or a folder with a config.json")
    parser.add_argument("--weights", choices=("bf16", "fp8"), default="fp8")
    parser.add_argument("--only", nargs="*", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rate", nargs="+", type=float, default=[1, 2, 4, 6, 8, 10], help="requests a second")
    parser.add_argument("--seconds", type=float, default=8, help="of arrivals at each rate")
    parser.add_argument("--prompt-tokens", type=int, default=1024, help="in the sweep; the other parts scale with it")
    parser.add_argument("--max-tokens", type=int, default=256, help="likewise")
    parser.add_argument("--users", type=int, default=64, help="who take turns in the chats")
    parser.add_argument("--plot", type=Path, help="draw the sweep here")
    parser.add_argument("--json", type=Path, help="write the figures here")
    options.add_arguments(parser)
    parser.set_defaults(kernels="pallas")
    args = parser.parse_args(argv)
    chosen = options.from_arguments(args) | {"quantization": "fp8" if args.weights == "fp8" else None}
    del chosen["load_format"]

    with forced.ForcedEngine(args.shape, **chosen) as engine:
        report: dict[str, Any] = {"card": card(), "ready": time.time() - psutil.Process().create_time()}
        print(f"{card()}, {args.shape}, random weights, forced acceptance {forced.ACCEPTANCE}, {engine.backend}")
        print(f"ready {report['ready']:.1f} s after the process began, making the weights included\n{engine._memory}")
        gc.freeze()  # as the server does
        save(report, args.json)
        for part in args.only:
            report[part] = dict(PARTS[part](engine, args))
            for name, value in report[part].items():
                print(f"{part:9}{name}: {len(value) if name == 'runs' else value}", flush=True)
            save(report, args.json)
        print(f"compilations after ready: {engine.stats().compilations_after_ready}")


if __name__ == "__main__":
    main()
