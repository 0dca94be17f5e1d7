"""Replay open-loop traffic against any OpenAI-compatible server, and report latency and throughput.

    python -m scripts.bench_serve --rate 1 2 4 8 --requests 200 --plot sweep.png
    python -m scripts.bench_serve --users 64 --prompt-tokens 4000
    python -m scripts.bench_serve --trace trace.jsonl

Requests are sent on time however the server is doing, and latency counts from when one was due.
A line of a trace is {"at": seconds, "max_tokens": n} with either "prompt" (text or ids) or "prompt_tokens" (a count).
Lines with the same "conversation" are one user's messages. Each waits for the last reply, and is sent as a chat whose
history has the replies without their thinking.
"""

import argparse
import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that it also runs as a file

import aiohttp

from scripts.bench.replay import LATENCIES, run
from scripts.bench.traces import VOCAB_SIZE, conversations, poisson_trace, read_trace


def table(summaries: Sequence[dict[str, Any]]) -> str:
    """Markdown, a row for each run."""
    latencies = [f"{label} ms, median / p99" for label in LATENCIES.values()]
    header = ["offered requests/s", "done", "failed", "tokens/s", *latencies]
    rows = [header, ["-" * len(title) for title in header]]
    for summary in summaries:
        offered = f"{summary['offered_rate']:.2f}" if summary["offered_rate"] else "all at once"
        row = [offered, str(summary["completed"]), str(len(summary["errors"])), f"{summary['tokens_per_second']:.0f}"]
        for latency in (summary[name] for name in LATENCIES):
            row.append(f"{latency['median'] * 1e3:.1f} / {latency['p99'] * 1e3:.1f}" if latency else "-")
        rows.append([cell.rjust(len(title)) for cell, title in zip(row, header, strict=True)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def plot(sweeps: dict[str, Sequence[dict[str, Any]]], path: Path) -> None:
    """Throughput against latency, with a pair of lines (median and p99) for each named sweep."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.6), layout="constrained")
    for axes, (name, label) in zip(figure.subplots(1, len(LATENCIES)), LATENCIES.items(), strict=True):
        for index, (title, summaries) in enumerate(sweeps.items()):
            points = [summary for summary in summaries if summary[name]]
            throughput = [point["tokens_per_second"] for point in points]
            for statistic, style in (("median", "o-"), ("p99", ".:")):
                latency = [point[name][statistic] * 1e3 for point in points]
                axes.plot(throughput, latency, f"C{index}{style}", label=f"{title} {statistic}".strip())
        axes.set(xlabel="generated tokens a second", ylabel=f"{label}, ms", xlim=0, ylim=0)
        axes.grid(alpha=0.3)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.savefig(path, dpi=110)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--model", help="default: the first that the server lists")
    parser.add_argument("--api-key")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--rate", type=float, nargs="+", default=[2.0], help="requests a second, or inf; a run each")
    source.add_argument("--trace", type=Path, help="a JSONL file to replay instead")
    source.add_argument("--users", type=int, help="so many conversations instead, which take turns")
    parser.add_argument("--turns", type=int, default=4, help="of each of those users")
    parser.add_argument("--requests", type=int, default=64, help="in each Poisson run")
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--vocab-size", type=int, default=VOCAB_SIZE, help="random prompts use ids below this")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--ignore-eos", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--fields", type=json.loads, default={}, help='more for every request, as in {"top_k": 20}')
    parser.add_argument("--seed", type=int, help="default: a fresh one, so that prompts miss the prefix cache")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for one request")
    parser.add_argument("--json", type=Path, help="write the figures here")
    parser.add_argument("--plot", type=Path, help="draw throughput against latency here")
    args = parser.parse_args(arguments)
    counts = args.requests, args.turns, args.prompt_tokens, args.max_tokens, 1 if args.users is None else args.users
    if not all(value > 0 for value in (*args.rate, *counts)):
        parser.error("rates and counts must be positive")

    seed = time.time_ns() if args.seed is None else args.seed
    settings = {name: getattr(args, name) for name in ("api_key", "timeout", "model", "temperature", "ignore_eos")}
    try:
        if args.trace:
            traces = [read_trace(args.trace, seed, args.vocab_size)]
        elif args.users:
            traces = [conversations(args.users, args.turns, args.prompt_tokens, args.max_tokens, seed)]
        else:
            sizes = (args.requests, args.prompt_tokens, args.max_tokens)
            traces = [poisson_trace(rate, *sizes, seed + i, args.vocab_size) for i, rate in enumerate(args.rate)]
        summaries = [run(args.url, trace, **settings | args.fields) for trace in traces]
    except (ValueError, OSError, aiohttp.ClientError) as error:
        sys.exit(f"bench_serve: {error}")
    print(table(summaries))
    if (reused := summaries[0]["reused"]) is not None:
        print(f"{reused:.1%} of the conversations' earlier prompts was reused")
    if args.json:
        args.json.write_text(json.dumps(summaries, indent=2) + "\n")
    if args.plot:
        plot({"": summaries}, args.plot)
    if errors := [error for summary in summaries for error in summary["errors"]]:
        sys.exit(f"{len(errors)} requests failed. The first: {errors[0]}")


if __name__ == "__main__":
    main()
