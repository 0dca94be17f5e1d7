"""The FP8 products of a 27B layer, beside cuBLAS."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jgdn.model.config import SHAPES
from jgdn.pallas.activation import Activation
from jgdn.pallas.cards import H100
from jgdn.pallas.hopper.groups import with_fp8
from jgdn.pallas.kernels import REFERENCES, Kernels
from jgdn.pallas.linear import linear, output_projection, swiglu
from jgdn.pallas.noise import Noise
from jgdn.pallas.weights import Weight
from scripts.bench.cublas import COPIES, cublas_seconds
from scripts.bench.timing import Row, Timer, abstract_weight, ceilings, checked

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


def _floor(tokens: int, weights: int) -> float:
    return ceilings().floor(bytes_moved=weights, operations=2 * tokens * weights, fp8=True)


def _op(kernels: Kernels, name: str) -> Callable[[Activation, Weight], Any]:
    if name == "gate_up":
        return functools.partial(kernels, swiglu, fp8=True)
    return functools.partial(kernels, linear if name == "qkvz" else output_projection)


def _plain(result: Any) -> jax.Array:
    if isinstance(result, Activation):
        return result.rounded()
    return result.reshape(-1, *result.shape[-2:]).sum(0, dtype=jnp.float32)


def _product(name: str, tokens: int, weights: list[Weight]) -> Row:
    rows, width = MATRICES[name]
    kernel, reference = _op(KERNELS, name), _op(REFERENCES, name)
    a = with_fp8(Activation(Noise()((tokens, width))))

    @jax.jit
    def both(a: Activation, w: Weight) -> tuple[jax.Array, jax.Array]:
        return _plain(kernel(a, w))[-8:], _plain(reference(Activation(a.values[-8:].astype(jnp.float32)), w))

    def chain(_: Any, a: Activation, weights: list[Weight]) -> list[Any]:
        return [kernel(a, w) for w in weights]

    got, want = both(a, weights[0])
    error = checked(got, want, TOLERANCE)
    # Scales of their own keep XLA from merging the calls that share a matrix.
    weights = [
        jax.tree.map(lambda x: x.copy() if x.dtype == jnp.float32 else x, w)
        for w in weights * (8 if tokens < 512 else 1)
    ]
    seconds = Timer(chain, chain(None, a, weights), a, weights, calls=len(weights)).seconds()
    case = f"{name} {rows} × {width}, {tokens} tokens"
    return Row("fp8 product", case, seconds, _floor(tokens, rows * width), error, cublas_seconds(tokens, rows, width))


def run() -> Iterator[Row]:
    layers: list[dict[str, Any]] = [
        {name: _weight(seed, *shape) for name, shape in MATRICES.items()} for seed in range(COPIES)
    ]
    for tokens in (16, 72, 128, 288, 2048):
        for name in MATRICES:
            yield _product(name, tokens, [layer[name] for layer in layers])
