"""The main table of docs/performance.md: `decode` for each model, one process at a time, and then start-up times."""

import argparse
import os
import shlex
import tempfile
from collections.abc import Iterator

from scripts.bench import Row, in_subprocess

OPTIONS = """--sampling '{"presence_penalty": 1.5}' '{"top_k": 0}' '{"logprobs": 5}'"""
PROMPTS = "100 600 1100 2048 8192 32768 131072"
CASES = [  # the shape, and other flags of `decode`
    ("27B", f"--quantization fp8 --batch 1 8 32 128x1024 1x32768 1x131072 --prefill {PROMPTS}"),
    ("27B", "--quantization fp8 --batch 1 8 32 1x32768 1x131072 --prefill 8192 --deterministic"),
    ("27B", "--quantization fp8 --batch 1x1024 32x1024 128x1024 --num-speculative-tokens 0"),
    ("35B-A3B", "--quantization fp8 --batch 1 8 32 1x32768 --prefill 100 2048 8192"),
    ("Qwen4-35B-A3B", "--quantization fp8 --batch 1 32 1x131072 --prefill 8192 131072"),
    ("0.8B", f"--batch 1 32 --num-speculative-tokens 0 {OPTIONS}"),
]
SMALL_CARDS = [
    *(
        ("27B", f"{quantization} --batch 1 8 --kernels {kernels} --prefill 8192")
        for quantization in ("--quantization int4", "")
        for kernels in ("pallas", "portable")
    ),
    *(("27B", f"--quantization int4 --batch 8x32768 --kv-cache-dtype {dtype}") for dtype in ("auto", "fp8")),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shapes = list(dict.fromkeys(case[0] for case in CASES))
    parser.add_argument("--only", nargs="+", choices=shapes, default=shapes)
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--small-cards", action="store_true", help="time int4, the portable kernels and the FP8 cache")
    group.add_argument("--vllm", metavar="PYTHON", default="", help="as for decode")
    parser.add_argument("--vllm-options", metavar="JSON", default="{}", help="as for decode")


def startup_times(*flags: str) -> Iterator[Row]:
    """An engine's time to be ready, with an empty compilation cache and then with a full one."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"XDG_CACHE_HOME": cache}
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
        for state in ("cold", "warm"):
            yield {"Cache": state} | in_subprocess("engine", *flags, "--only", environment=environment)[0]


def run(args: argparse.Namespace) -> Iterator[Row]:
    vllm = f"--vllm={args.vllm}", f"--vllm-options={args.vllm_options}"
    for shape, flags in SMALL_CARDS if args.small_cards else CASES:
        if shape in args.only:
            yield from in_subprocess("decode", "--shape", shape, *shlex.split(flags), *vllm)
    if "27B" in args.only and not args.small_cards:
        yield from startup_times("--shape=27B", "--quantization=fp8")
