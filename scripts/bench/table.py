"""The main table of docs/performance.md: `decode` for each model, one process at a time, and then start-up times."""

import argparse
import os
import tempfile
from collections.abc import Iterator

from scripts.bench import Row, in_subprocess

CASES = [  # the shape, its quantisation, the number of drafts, and other flags of `decode`
    ("27B", "fp8", 0, "--batch 1 32 128 --context 1024"),
    ("27B", "fp8", 3, "--batch 1 8 32 --prefill 100 2048 8192 32768 131072"),
    ("27B", "fp8", 3, "--batch 1 8 --context 32768"),
    ("27B", "fp8", 8, "--batch 1 8 32"),
    *(("27B", "fp8", drafts, f"--context {context}") for drafts, context in [(3, 131_072), (8, 32_768), (8, 131_072)]),
    ("35B-A3B", "fp8", 3, "--batch 1 8 32 --prefill 100 2048 8192"),
    ("35B-A3B", "fp8", 3, "--context 32768"),
    ("0.8B", None, 0, "--batch 1 32"),
]
SMALL_CARDS = [
    *(
        ("27B", quantization, drafts, f"--batch 1 8 --kernels {kernels} --prefill {'' if drafts else 8192}")
        for quantization in ("int4", None)
        for kernels in ("pallas", "portable")
        for drafts in (0, 8)
    ),
    *(("27B", "int4", 0, f"--batch 8 --context 32768 --kv-cache-dtype {dtype}") for dtype in ("auto", "fp8")),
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
    for shape, quantization, drafts, others in SMALL_CARDS if args.small_cards else CASES:
        if shape in args.only:
            flags = f"--shape {shape} --num-speculative-tokens {drafts} {others}".split()
            yield from in_subprocess("decode", *flags, *[f"--quantization={quantization}"] * bool(quantization), *vllm)
    if "27B" in args.only and not args.small_cards:
        yield from startup_times("--shape=27B", "--quantization=fp8")
