"""The FP8 matmuls of a 27B layer, beside cuBLAS."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jgdn.model.config import SHAPES
from jgdn.pallas.activation import Activation
from jgdn.pallas.cards import H100
from jgdn.pallas.common.groups import with_fp8
from jgdn.pallas.kernels import REFERENCES, Kernels
from jgdn.pallas.linear import linear, output_projection, swiglu
from jgdn.pallas.noise import Noise
from jgdn.pallas.weights import Weight
from scripts.bench import Row
from scripts.bench.floors import Work
from scripts.bench.kernels import COPIES, abstract_weight, cublas_seconds, result
from scripts.bench.timing import chain_seconds, checked

KERNELS = Kernels(H100)
CONFIG = SHAPES["27B"]
WIDTH, MLP = CONFIG.hidden_size, CONFIG.intermediate_size
VALUES = CONFIG.linear_num_value_heads * CONFIG.linear_value_head_dim
MATRICES = {
    "qkvz": (CONFIG.conv_channels + VALUES, WIDTH),
    "out": (WIDTH, VALUES),
    "gate_up": (2 * MLP, WIDTH),
    "down": (WIDTH, MLP),
}
TOLERANCE = 6e-2  # rounding an activation to FP8 costs 2.7%; SwiGLU squares it and rounds again


@functools.partial(jax.jit, static_argnums=(1, 2))
def _weight(seed: int, rows: int, width: int) -> Weight:
    return abstract_weight(rows, width, fp8=True).random(Noise(seed))


def _op(kernels: Kernels, name: str) -> Callable[[Activation, Weight], Any]:
    if name == "gate_up":
        return functools.partial(kernels, swiglu, fp8=True)
    return functools.partial(kernels, linear if name == "qkvz" else output_projection)


def _plain(out: Any) -> jax.Array:
    if isinstance(out, Activation):
        return out.rounded()
    return out.reshape(-1, *out.shape[-2:]).sum(0, dtype=jnp.float32)


def _matmul(name: str, tokens: int, weights: list[Weight]) -> Row:
    rows, width = MATRICES[name]
    kernel, reference = _op(KERNELS, name), _op(REFERENCES, name)
    a = with_fp8(Activation(Noise()((tokens, width))))

    @jax.jit
    def both(a: Activation, w: Weight) -> tuple[jax.Array, jax.Array]:
        return _plain(kernel(a, w))[-8:], _plain(reference(Activation(a.values[-8:].astype(jnp.float32)), w))

    def chain(_: Any, a: Activation, weights: list[Weight]) -> list[Any]:
        return [kernel(a, w) for w in weights]

    (got, want), weights = both(a, weights[0]), weights * (8 if tokens < 512 else 1)
    # Scales of their own keep XLA from merging the calls that share a matrix.
    weights = jax.tree.map(lambda x: x.copy() if x.dtype == jnp.float32 else x, weights)
    seconds = chain_seconds(chain, chain(None, a, weights), a, weights) / len(weights)
    floor = Work(rows * width, fp8_operations=2 * tokens * rows * width).floor()
    case = f"{name} {rows} × {width}, {tokens} tokens"
    return result(
        "FP8 matmul", case, seconds, floor, checked(got, want, TOLERANCE), cublas_seconds(tokens, rows, width)
    )


def run() -> Iterator[Row]:
    weights = {name: [_weight(seed, *shape) for seed in range(COPIES)] for name, shape in MATRICES.items()}
    yield from (_matmul(name, tokens, weights[name]) for tokens in (16, 72, 128, 288, 2048) for name in MATRICES)
