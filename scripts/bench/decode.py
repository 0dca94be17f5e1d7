"""Times decode steps and prefill beside their roofline floors, on random weights made on the device.

A step's time is the wall-clock interval between a request's updates, so it includes sampling, drafting and the host.
Acceptance is forced, and the tokens a second are those that its chances give on average.
"""

import argparse
import json
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from jgdn.checkpoint import open_checkpoint
from jgdn.common.sizes import pages_for
from jgdn.common.table import Bucket
from jgdn.engine.drafts import decode_bucket, expected_tokens
from jgdn.engine.engine import Engine
from scripts.bench import Row, floors, measure, vllm_runs
from scripts.bench.adapters import write_adapter
from scripts.bench.forced import ForcedEngine
from scripts.bench.profile import profile_call, profile_steps
from scripts.bench.timing import ceilings

REPLY = 2048  # tokens that a request may write while its steps are timed
VLLM_DRAFTS = 3, 5, 7


class Load(NamedTuple):
    """Requests that decode together, and the prompt tokens in each."""

    rows: int
    context: int = 2048

    @classmethod
    def parse(cls, text: str) -> "Load":
        return cls(*map(int, text.split("x", 1)))

    def __str__(self) -> str:
        return f"{self.rows} × {self.context}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--batch", nargs="+", type=Load.parse, default=[Load(1)], help="as 8x32768, or 8 for 8x2048")
    parser.add_argument("--prefill", nargs="*", type=int, default=[], help="prompt lengths to time")
    parser.add_argument(
        "--sampling",
        nargs="+",
        metavar="JSON",
        type=json.loads,
        default=[],
        help="also time steps with these fields",
    )
    parser.add_argument("--profile", action="store_true", help="also split each time by kernel")
    parser.add_argument("--adapters", type=int, default=0, help="so many of rank 16, which the requests take in turn")
    vllm_runs.add_arguments(parser)
    measure.add_engine_arguments(parser, enable_prefix_caching=False, warmup=False)


def timed_buckets(buckets: list[Bucket], batches: Iterable[int], prompts: Iterable[int]) -> list[Bucket]:
    """The buckets that a full engine would give this work, and the smallest and largest of each kind."""
    decode, mixed = ([b for b in buckets if b.prefill == prefill] for prefill in (False, True))
    kept = {decode[0], decode[-1], mixed[0], mixed[-1]}
    kept |= {next(b for b in decode if b.rows >= rows) for rows in batches}
    kept |= {next(b for b in mixed if b.tokens > (length - 1) % mixed[-1].tokens) for length in prompts}
    kept |= {next(b for b in mixed if b.tokens == mixed[-1].tokens) for length in prompts if length > mixed[-1].tokens}
    return [bucket for bucket in buckets if bucket in kept]


def compile_timed_steps(engine: Engine, batches: Iterable[int], prompts: Iterable[int]) -> None:
    """Limits an idle engine to the timed buckets, and compiles their programs in parallel."""
    scheduler, runner = engine._loop.scheduler, engine._loop.runner
    scheduler.buckets = buckets = timed_buckets(scheduler.buckets, batches, prompts)
    sizes = {(bucket.rows, bucket.width) for bucket in buckets}

    def is_wanted(name: str, *rest: Any) -> bool:
        return rest in sizes if name == "draw" else name != "score" and any(b in rest for b in buckets)

    for program in [runner.compile(*key) for key in runner._programs if is_wanted(*key)]:
        program.result()


def _steps_row(engine: Engine, work: str, load: Load, theirs: dict[int, float | None], fields: dict[str, Any]) -> Row:
    """`theirs` has vLLM's seconds a step for each number of drafts."""
    bucket = next(b for b in engine._loop.scheduler.buckets if b.rows >= load.rows)
    seconds, floor = measure.step_seconds(engine, *load, **fields), floors.decode_work(engine, bucket, *load).floor()
    drafts = f"a tree of {bucket.width - 1}, {bucket.passes} deep" if bucket.is_tree else bucket.passes
    rate = load.rows * expected_tokens(bucket) / seconds
    row = {"Work": work, "Drafts": drafts, "ms": seconds * 1e3, "Floor": floor * 1e3, "Tokens/s": rate}
    if rates := {n: load.rows * expected_tokens(decode_bucket(1, n + 1)) / s for n, s in theirs.items() if s}:
        best = max(rates, key=rates.__getitem__)
        return row | {"vLLM's drafts": best, "vLLM's tokens/s": rates[best], "Ratio": rate / rates[best]}
    return row | {"vLLM's drafts": "no room"} if theirs else row


def _prefill_row(engine: Engine, work: str, length: int, theirs: list[Any]) -> Row:
    seconds, floor = measure.prefill_seconds(engine, length), floors.prefill_work(engine, length).floor()
    row = {"Work": work, "ms": seconds * 1e3, "Floor": floor * 1e3}
    return row | {"vLLM, ms": min(theirs) * 1e3, "Ratio": min(theirs) / seconds} if theirs else row


def _start(args: argparse.Namespace, **options: Any) -> Engine:
    """The adapters are copies of one, in slots of their own."""
    with tempfile.TemporaryDirectory() as folder:
        if args.adapters:
            write_adapter(Path(folder), open_checkpoint(args.shape, load_format="dummy").config)
            options |= {"lora_modules": dict.fromkeys(map(str, range(args.adapters)), folder)}
            options |= {"max_loras": args.adapters}
        return measure.start(args, ForcedEngine, **options)


def run(args: argparse.Namespace) -> Iterator[Row]:
    theirs = vllm_runs.reports(args, VLLM_DRAFTS, loads=args.batch, prefill=args.prefill)
    batches = [load.rows for load in args.batch]
    longest = max([*(load.context for load in args.batch), *args.prefill]) + 2 * REPLY
    pages = max(pages_for(longest), *(load.rows * pages_for(load.context + REPLY) for load in args.batch))
    sizes = {"max_num_seqs": max(batches), "max_model_len": longest, "num_gpu_blocks_override": pages}
    unusual = ["portable kernels"] * (args.kernels == "portable") + ["FP8 cache"] * ("fp8" in args.kv_cache_dtype)
    unusual += ["deterministic"] * args.deterministic + [f"{args.adapters} adapters"] * bool(args.adapters)
    model = ", ".join([f"{args.shape} {args.quantization or 'bf16'}", *unusual])
    with _start(args, **sizes) as engine:
        ceilings()  # measured while the GPU is idle, in the memory that the pages leave
        compile_timed_steps(engine, batches, args.prefill)
        measure.check_answer(engine)
        for index, load in enumerate(args.batch):
            steps = {drafts: report["decode"][index] for drafts, report in theirs.items()}
            yield _steps_row(engine, f"{model}: {load}", load, steps, {})
            for fields in args.sampling:
                yield _steps_row(engine, f"The same, with {json.dumps(fields)}", load, {}, fields)
        for index, length in enumerate(args.prefill):
            times = [report["prefill"][index] for report in theirs.values()]
            yield _prefill_row(engine, f"{model}: the first token after {length}", length, times)
        for load in args.batch * args.profile:
            with measure.submitted(engine, load.context, [None] * load.rows) as updates:
                _, kernels = profile_steps(engine, 12 * measure.update_interval(updates, steps=2))
            yield from ({"Work": f"A step of {load}"} | kernel for kernel in kernels)
        for length in args.prefill * args.profile:
            prompt = measure.random_prompt(engine, length)
            kernels = profile_call(partial(engine.generate, prompt, max_tokens=1, **measure.SAMPLING))
            yield from ({"Work": f"A prompt of {length}"} | kernel for kernel in kernels)
