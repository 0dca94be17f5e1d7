"""Times decode steps and prefill beside their roofline floors, on random weights made on the device.

A step's time is the wall-clock interval between a request's updates, so it includes sampling, drafting and the host.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jgdn.checkpoint import open_checkpoint
from jgdn.common.sizes import pages_for
from jgdn.common.table import Bucket
from jgdn.engine.engine import Engine
from scripts.bench import Row, floors, measure
from scripts.bench.configs import published_config
from scripts.bench.profile import profile
from scripts.bench.timing import ceilings

_OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
_HAS_VLLM = "import importlib.util; print(importlib.util.find_spec('vllm') or '', end='')"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--batch", nargs="+", type=int, default=[1], help="numbers of requests that decode together")
    parser.add_argument("--context", type=int, default=2048, help="prompt tokens in each of them")
    parser.add_argument("--prefill", nargs="*", type=int, default=[], help="prompt lengths to time")
    parser.add_argument(
        "--sampling",
        nargs="+",
        metavar="JSON",
        type=json.loads,
        default=[],
        help="also time steps with these fields",
    )
    parser.add_argument("--profile", action="store_true", help="also split each step's time by kernel")
    parser.add_argument("--vllm", metavar="PYTHON", help="a Python that has vLLM, which is timed on the same work")
    parser.add_argument("--vllm-options", metavar="JSON", type=json.loads, default={}, help="arguments of vllm.LLM")
    measure.add_engine_arguments(parser, num_speculative_tokens=8, enable_prefix_caching=False, warmup=False)


def timed_buckets(buckets: list[Bucket], batches: Iterable[int], prompts: Iterable[int]) -> list[Bucket]:
    """The buckets that a full engine would give this work, and the smallest and largest of each kind."""
    decode, mixed = ([b for b in buckets if b.prefill == prefill] for prefill in (False, True))
    kept = {decode[0], decode[-1], mixed[0], mixed[-1]}
    kept |= {next(b for b in decode if b.rows >= rows) for rows in batches}
    kept |= {next(b for b in mixed if b.tokens > (length - 1) % mixed[-1].tokens) for length in prompts}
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


def vllm_seconds(args: argparse.Namespace) -> dict[str, list[float | None]]:
    """Runs `vllm_peer`. Call it before JAX has taken the GPU's memory."""
    if not shutil.which(args.vllm) or not subprocess.run([args.vllm, "-c", _HAS_VLLM], stdout=subprocess.PIPE).stdout:
        sys.exit(f"--vllm: {args.vllm} is not a Python that has vLLM")
    assert args.quantization in (None, "fp8"), "only bf16 and fp8 are compared with vLLM"
    config = published_config(open_checkpoint(args.shape, load_format="dummy").config, args.quantization == "fp8")
    job = {name: getattr(args, name) for name in ("batch", "prefill", "context")}
    job |= {"drafts": args.num_speculative_tokens, "sampling": measure.SAMPLING, "options": args.vllm_options}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        command = [args.vllm, "-m", "scripts.bench.vllm_peer", json.dumps(job | {"folder": folder})]
        subprocess.run(command, env=os.environ | _OFFLINE, stdout=sys.stderr, check=True)
        return json.loads(Path(folder, "report.json").read_text())


def _row(work: str, seconds: list[float], least: list[floors.Work], theirs: list[float | None] | None) -> Row:
    row = {"Work": work, "jgdn, ms": [s * 1e3 for s in seconds], "Floor": [w.floor() * 1e3 for w in least]}
    if theirs:
        row["vLLM, ms"] = [their * 1e3 if their else "no room" for their in theirs]
        row["vLLM / jgdn"] = [their and their / our for their, our in zip(theirs, seconds, strict=True)]
    return row


def run(args: argparse.Namespace) -> Iterator[Row]:
    theirs, drafts = vllm_seconds(args) if args.vllm else {}, args.num_speculative_tokens
    longest, rows = max([args.context, *args.prefill]) + 2048, max(args.batch)
    pages = max(pages_for(longest), rows * pages_for(args.context + 768))  # measuring the ceilings needs memory too
    unusual = ["portable kernels"] * (args.kernels == "portable") + ["FP8 cache"] * ("fp8" in args.kv_cache_dtype)
    model = ", ".join([f"{args.shape} {args.quantization or 'bf16'}", *unusual])
    with measure.start(args, max_num_seqs=rows, max_model_len=longest, num_gpu_blocks_override=pages) as engine:
        ceilings()  # measured while the GPU is idle
        compile_timed_steps(engine, args.batch, args.prefill)
        measure.check_answer(engine)
        seconds = [measure.step_seconds(engine, batch, args.context) for batch in args.batch]
        least = [floors.decode_work(engine, batch, args.context) for batch in args.batch]
        yield _row(f"{model}, γ={drafts}: {str(args.batch)[1:-1]} requests", seconds, least, theirs.get("decode"))
        for fields in args.sampling:
            seconds = [measure.step_seconds(engine, batch, args.context, **fields) for batch in args.batch]
            yield _row(f"The same, with {json.dumps(fields)}", seconds, least, None)
        if args.prefill:
            seconds = [measure.prefill_seconds(engine, length) for length in args.prefill]
            least = [floors.prefill_work(engine, length) for length in args.prefill]
            yield _row(f"{model}, prefill: {str(args.prefill)[1:-1]} tokens", seconds, least, theirs.get("prefill"))
        for batch in args.batch * args.profile:
            with measure.submitted(engine, args.context, [None] * batch) as updates:
                _, kernels = profile(engine, 12 * measure.update_interval(updates, steps=2))
            yield from ({"Requests": batch} | kernel for kernel in kernels)
