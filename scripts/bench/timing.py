"""Timing a chain of kernel calls, checking its answer, and the GPU's roofline."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Ceilings(NamedTuple):
    bandwidth: float  # bytes a second of a copy, reads and writes both counted
    flops: float  # operations a second of a bf16 matmul
    fp8_flops: float


H100 = Ceilings(3.0e12, 798e12, 1460e12)  # the best that a copy and cuBLAS have reached on this kind of card
BUDGET = 0.1  # seconds for which a kernel is timed


def chain_seconds(chain: Callable[..., Any], state: Any, *inputs: Any) -> float:
    """Times `chain(state, *inputs) -> state`, which is compiled here with its state donated, as a real step is.

    It should make enough kernel calls to outlast its own dispatch (some 300 µs) and to overflow the L2 cache. Every
    call must feed the state, or XLA drops it.
    """
    compiled = jax.jit(chain, donate_argnums=0, keep_unused=True).lower(state, *inputs).compile()

    def launch() -> None:
        nonlocal state
        state = compiled(state, *inputs)

    return steady_seconds(launch, lambda: jax.block_until_ready(state))


def torch_seconds(call: Callable[[], Any], repeats: int = 10) -> float:
    """Times a PyTorch peer, replayed as a CUDA graph so that it is not charged for Python."""
    import torch

    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            call()
    return steady_seconds(graph.replay, torch.cuda.synchronize) / repeats


def steady_seconds(launch: Callable[[], Any], wait: Callable[[], Any]) -> float:
    """The median of five batches launched back to back, after a rest.

    At its power limit a card slows by a tenth within milliseconds, so kernels and peers must run for equally long.
    """

    def batch(launches: int) -> float:
        start = time.perf_counter()
        for _ in range(launches):
            launch()
        wait()
        return (time.perf_counter() - start) / launches

    batch(2)  # loads the kernels and records the CUDA graph
    time.sleep(BUDGET)
    launches = max(1, round(BUDGET / 5 / batch(2)))
    return statistics.median(batch(launches) for _ in range(5))


@functools.cache
def ceilings() -> Ceilings:
    """The device's peak rates. All but an H100's are measured, on random data: zeros draw less power and go faster."""
    if card() == "NVIDIA H100 80GB HBM3":
        return H100
    n = 8192 if jax.default_backend() == "gpu" else 256
    matrix = jax.random.normal(jax.random.key(0), (n, n), jnp.bfloat16) * n**-0.5
    large = jnp.tile(matrix, (8, 1))
    copies = chain_seconds(lambda _, source: jnp.copy(source), large + 0, large), chain_seconds(jnp.negative, large + 0)
    bandwidth = 2 * large.nbytes / min(copies)
    # Each result is made from the same factors: a matmul fed back into itself would drift to zero or infinity.
    flops = 2 * n**3 / chain_seconds(lambda _, w: w @ w.T, matrix + 0, matrix)
    return Ceilings(bandwidth, flops, 2 * flops)


def relative_error(got: Any, want: Any) -> float:
    """The worst relative L2 error among the leaves of two matching pytrees; NaN if any leaf holds one."""
    pairs = zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)
    floats = ((np.asarray(a, np.float32), np.asarray(b, np.float32)) for a, b in pairs)
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in floats]))


def checked(got: Any, want: Any, tolerance: float = 2e-2) -> float:
    """The relative error, or an exception: a wrong answer is not worth timing."""
    error = relative_error(got, want)
    assert error < tolerance, f"relative error {error:.3g} is over {tolerance}"
    return error


def card() -> str:
    return str(jax.devices()[0].device_kind)
