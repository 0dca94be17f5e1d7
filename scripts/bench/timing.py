"""What the benchmarks share: the card's ceilings, a timer, the error measure, and the table they fill."""

import functools
import json
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgdn.checkpoint.layout import scale_shape
from jgdn.pallas.weights import FP8, BlockFP8, Dense, Weight


@dataclass(frozen=True)
class Row:
    """One case of one kernel. Times are seconds a call."""

    name: str
    case: str
    seconds: float
    floor: float
    error: float  # against the float32 reference
    peers: dict[str, float | None] = field(default_factory=dict)  # None for a peer that could not be run


@dataclass(frozen=True)
class Ceilings:
    bandwidth: float  # bytes a second of a copy, reads and writes both counted
    flops: float  # operations a second of a bf16 product
    fp8_flops: float

    def floor(self, bytes_moved: float = 0, operations: float = 0, *, fp8: bool = False) -> float:
        """The least time that the work can take, in seconds."""
        return max(bytes_moved / self.bandwidth, operations / (self.fp8_flops if fp8 else self.flops))


H100 = Ceilings(3.0e12, 798e12, 1460e12)  # the best that a copy and cuBLAS have reached on this kind of card
BUDGET = 0.1  # seconds for which a kernel is timed


def abstract_weight(*shape: int, fp8: bool) -> Weight:
    if not fp8:
        return Dense(jax.ShapeDtypeStruct(shape, jnp.bfloat16))
    return BlockFP8(jax.ShapeDtypeStruct(shape, FP8), jax.ShapeDtypeStruct(scale_shape(shape), jnp.float32))


class Timer:
    """Times `chain(state, *inputs) -> state`, a function that makes `calls` calls of the work in hand.

    The chain is compiled here and its state is donated, as in a real step. It should be long enough to outlast its own
    dispatch (some 300 µs) and to overflow the L2 cache, and every call must feed the state, or XLA drops it.
    """

    def __init__(self, chain: Callable[..., Any], state: Any, *inputs: Any, calls: int = 1) -> None:
        self.state, self._inputs, self._calls = state, inputs, calls
        self._chain = jax.jit(chain, donate_argnums=0, keep_unused=True).lower(state, *inputs).compile()

    def seconds(self) -> float:
        """Of a call."""

        def launch() -> None:
            self.state = self._chain(self.state, *self._inputs)

        return _steady_seconds(launch, lambda: jax.block_until_ready(self.state)) / self._calls


def torch_seconds(call: Callable[[], Any], repeats: int = 10) -> float:
    """Time a PyTorch peer, replayed as a CUDA graph so that it is not charged for Python."""
    import torch

    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            call()
    return _steady_seconds(graph.replay, torch.cuda.synchronize) / repeats


def _steady_seconds(launch: Callable[[], Any], wait: Callable[[], Any]) -> float:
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
    """An H100's are known. Any other device's are measured, on random data: zeros draw less power, and go faster."""
    if card() == "NVIDIA H100 80GB HBM3":
        return H100
    n, planes = (8192, 8) if jax.default_backend() == "gpu" else (256, 8)
    matrix = jax.random.normal(jax.random.key(0), (n, n), jnp.bfloat16) * n**-0.5
    large = jnp.tile(matrix, (planes, 1))
    copies = Timer(lambda _, source: jnp.copy(source), large + 0, large), Timer(jnp.negative, large + 0)
    bandwidth = 2 * large.nbytes / min(copy.seconds() for copy in copies)
    # Each result is made from the same factors: a product fed back into itself would drift to zero or infinity.
    product = Timer(lambda _, w: w @ w.T, matrix + 0, matrix)
    flops = 2 * n**3 / product.seconds()
    return Ceilings(bandwidth, flops, 2 * flops)


def relative_error(got: Any, want: Any) -> float:
    """The worst relative L2 error among the leaves of two matching pytrees; NaN if any leaf holds one."""
    pairs = zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)
    floats = ((np.asarray(a, np.float32), np.asarray(b, np.float32)) for a, b in pairs)
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in floats]))


def checked(got: Any, want: Any, tolerance: float = 2e-2) -> float:
    """The relative error, or an exception: a wrong answer is not worth timing."""
    error = relative_error(got, want)
    if not error < tolerance:
        raise AssertionError(f"relative error {error:.3g} is over {tolerance}")
    return error


def card() -> str:
    return str(jax.devices()[0].device_kind)


def print_table(rows: Iterable[Row]) -> list[Row]:
    """Prints each row as it is measured, and returns them all."""
    print(f"{'kernel':<20}{'case':<40}{'µs':>10}{'floor':>10}{'× floor':>9}{'error':>9}  peers: µs (× the kernel)")
    done = []
    for row in rows:
        peers = ", ".join(
            f"{name} not run" if seconds is None else f"{name} {seconds * 1e6:.1f} ({seconds / row.seconds:.2f}×)"
            for name, seconds in row.peers.items()
        )
        times = f"{row.seconds * 1e6:>10.1f}{row.floor * 1e6:>10.1f}{row.seconds / row.floor:>9.2f}"
        print(f"{row.name:<20}{row.case:<40}{times}{row.error:>9.1e}  {peers}", flush=True)
        done.append(row)
    return done


def write_json(path: str | Path, rows: Iterable[Any]) -> None:
    """Writes dataclass rows, with the card and the ceilings that they were measured against."""
    report = {"card": card(), "jax": jax.__version__, "ceilings": asdict(ceilings()), "rows": [asdict(r) for r in rows]}
    Path(path).write_text(json.dumps(report, indent=1) + "\n")
