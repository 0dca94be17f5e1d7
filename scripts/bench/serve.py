"""Replays open-loop traffic against any OpenAI-compatible server, and reports latency and throughput.

Requests are sent on time however the server is doing, and latency counts from when one was due.
A line of a trace is {"at": seconds, "max_tokens": n} with either "prompt" (text or ids) or "prompt_tokens" (a count).
Lines with the same "conversation" are one user's messages. Each waits for the last reply, and is sent as a chat whose
history has the replies without their thinking.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import aiohttp

from scripts.bench import Row
from scripts.bench.replay import LATENCIES, replay
from scripts.bench.traces import VOCAB_SIZE, Arrival, conversations, poisson_trace, read_trace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--model", help="default: the first that the server lists")
    parser.add_argument("--api-key")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--rate", type=float, nargs="+", default=[2.0], help="requests a second, or inf; a run each")
    source.add_argument("--trace", type=Path, help="a JSONL file to replay instead")
    source.add_argument("--users", type=int, help="so many conversations instead")
    parser.add_argument("--turns", type=int, default=4, help="in each conversation")
    parser.add_argument("--requests", type=int, default=64, help="in each Poisson run")
    parser.add_argument("--seconds", type=float, help="instead, send as many as arrive in this time")
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--vocab-size", type=int, default=VOCAB_SIZE, help="random prompts use ids below this")
    parser.add_argument("--fields", type=json.loads, default={}, help='for every request, as in {"temperature": 1}')
    parser.add_argument("--seed", type=int, default=time.time_ns(), help="default: a new one, to miss the prefix cache")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for one request")
    parser.add_argument("--plot", type=Path, help="draw throughput against latency here")
    parser.add_argument("--title", default="", help="of the plot")


def plot(rows: Sequence[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.6), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(LATENCIES)), LATENCIES, strict=True):
        points = [row for row in rows if row[name]]
        for statistic, style in (("median", "C0o-"), ("p99", "C0.:")):
            axes.plot([p["tokens/s"] for p in points], [p[name][statistic] for p in points], style, label=statistic)
        axes.set(xlabel="generated tokens a second", ylabel=name, xlim=0, ylim=0)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.suptitle(title)
    figure.savefig(path, dpi=110)


def _traces(args: argparse.Namespace) -> list[list[Arrival]]:
    sizes = args.prompt_tokens, args.max_tokens
    if min(*args.rate, args.requests, args.turns, *sizes, 1 if args.users is None else args.users) <= 0:
        raise ValueError("rates and counts must be positive")
    if args.trace:
        return [read_trace(args.trace, args.seed, args.vocab_size)]
    if args.users:
        return [conversations(args.users, args.turns, *sizes, args.seed)]
    runs = [(rate, max(2, round(rate * args.seconds)) if args.seconds else args.requests) for rate in args.rate]
    return [poisson_trace(*load, *sizes, args.seed + index, args.vocab_size) for index, load in enumerate(runs)]


def run(args: argparse.Namespace) -> Iterator[Row]:
    rows, errors = [], []
    try:
        for trace in _traces(args):
            row, failures = replay(args.url, trace, args.api_key, args.timeout, **{"model": args.model} | args.fields)
            rows.append(row)
            errors += failures
            yield row
    except (ValueError, OverflowError, OSError, aiohttp.ClientError) as error:
        sys.exit(f"Cannot replay: {error}")
    if args.plot:
        plot(rows, args.title, args.plot)
    if errors:
        sys.exit(f"{len(errors)} requests failed. The first: {errors[0]}")
