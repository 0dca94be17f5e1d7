"""Checks each kernel against its reference, then times it beside its roofline floor and its peers. Needs a Hopper GPU.

The peers are those that are installed, of PyTorch (cuBLAS, cuDNN, FlashAttention-2), fla-core and FlashInfer.
"""

import argparse
import importlib
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Iterator

import jax

from jgdn.model.parameter import scale_shape
from jgdn.pallas.weights import FP8, BlockFP8, Dense, Weight
from scripts.bench import Row
from scripts.bench.timing import card, torch_seconds

COPIES = 4  # of each matrix, so that none is still in the L2 cache when its turn comes again


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subjects = [module.name for module in pkgutil.iter_modules(__path__)]
    parser.add_argument("--only", nargs="+", choices=subjects, default=subjects)


def run(args: argparse.Namespace) -> Iterator[Row]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the PyTorch peers need memory too
    if jax.default_backend() != "gpu":
        sys.exit(f"The kernels need a Hopper GPU, and JAX found only: {card()}")
    for subject in args.only:
        yield from importlib.import_module(f"{__name__}.{subject}").run()


def result(kernel: str, case: str, seconds: float, floor: float, error: float, peers: dict[str, float]) -> Row:
    """A row of the table. `error` is relative to the float32 reference, and `peers` has each peer's seconds."""
    row = {"Kernel": kernel, "Case": case, "µs": seconds * 1e6, "Floor": floor * 1e6, "Error": error}
    return row | {"Peers, µs": {name: theirs * 1e6 for name, theirs in peers.items()} or None}


def can_run(peer: str = "torch") -> bool:
    """Whether this package is installed, with a PyTorch that sees the GPU."""
    return all(map(importlib.util.find_spec, ("torch", peer))) and importlib.import_module("torch").cuda.is_available()


def abstract_weight(*shape: int, fp8: bool) -> Weight:
    if not fp8:
        return Dense(jax.ShapeDtypeStruct(shape, "bfloat16"))
    return BlockFP8(jax.ShapeDtypeStruct(shape, FP8), jax.ShapeDtypeStruct(scale_shape(shape), "float32"))


def cublas_seconds(tokens: int, rows: int, width: int) -> dict[str, float]:
    """cuBLAS's bare matmuls. Its FP8 matmul has one scale a tensor, which is less work than block scales."""
    if not can_run():
        return {}
    import torch

    x, *ws = (torch.randn(n, width, dtype=torch.bfloat16, device="cuda") for n in (tokens, *[rows] * COPIES))
    x8, *ws8 = (array.to(torch.float8_e4m3fn) for array in (x, *ws))
    one = torch.ones((), device="cuda")
    calls = {
        "cuBLAS bf16": lambda: [x @ w.T for w in ws],
        "cuBLAS FP8": lambda: [torch._scaled_mm(x8, w.T, one, one, out_dtype=torch.bfloat16) for w in ws8],
    }
    return {name: torch_seconds(call, repeats=3) / COPIES for name, call in calls.items()}
