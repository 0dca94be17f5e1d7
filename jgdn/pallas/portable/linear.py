"""The linear layers: how each op calls the portable matmul."""

from typing import Any

import jax
import jax.numpy as jnp

from jgdn.common.sizes import GROUP
from jgdn.pallas.activation import Activation
from jgdn.pallas.common.groups import activation_needs
from jgdn.pallas.common.registers import TILE
from jgdn.pallas.common.tilings import MEMORY_BOUND
from jgdn.pallas.grouped import Grouped
from jgdn.pallas.portable.matmul import matmul, matmul_pair
from jgdn.pallas.weights import Dense, TwoBit, Weight


def matmul_needs(a: Any, w: Weight, *_: Any, parts: int = 1) -> dict[str, bool]:
    return activation_needs(a) | {
        f"whole tiles of {TILE} weight rows": w.shape[0] % (parts * TILE) == 0,
        f"quantised weights, or at most {MEMORY_BOUND} tokens": not isinstance(w, Dense) or a.shape[0] <= MEMORY_BOUND,
    }


def swiglu_needs(a: Activation, gate_up: Weight, *, fp8: bool) -> dict[str, bool]:
    return matmul_needs(a, gate_up, parts=2)


def times(a: Activation, w: Weight, **options: Any) -> jax.Array:
    x = w.in_stored_order(a.dense()) if isinstance(w, Grouped) else a.dense()
    return matmul(x, w, length=a.length, **options)


def linear(a: Activation, w: Weight) -> jax.Array:
    return times(a, w)[0]


def output_projection(a: Activation, w: Weight) -> jax.Array:
    return times(a, w, most_split=6)


def delta_projection(a: Activation, qkvz: Weight, ba: Dense) -> tuple[jax.Array, jax.Array]:
    """With few tokens both matmuls share a launch."""
    if a.shape[0] > MEMORY_BOUND or ba.shape[0] < TILE or (isinstance(qkvz, Grouped) and qkvz.order is not None):
        return linear(a, qkvz), a.dense() @ ba.w.T
    return matmul_pair(a.dense(), qkvz, ba)


def swiglu(a: Activation, gate_up: Weight, *, fp8: bool) -> Activation:
    return Activation(times(a, gate_up, gated=True)[0])


def head_logits(hidden: jax.Array, head: Weight) -> jax.Array:
    return times(Activation(hidden), head, dtype=jnp.float32)[0]


def two_bit_matmul(hidden: jax.Array, head: TwoBit) -> jax.Array:
    """A step's bytes hold a piece of each quarter of the columns, so the tokens' columns are put in that order."""
    x = jnp.pad(hidden, ((0, 0), (0, 4 * head.q.shape[1] - hidden.shape[1])))
    x = x.reshape(len(x), 4, -1, GROUP // 2).swapaxes(1, 2).reshape(x.shape)
    return matmul(x, head, dtype=jnp.float32)[0] - 0.5 * x.sum(axis=1, keepdims=True, dtype=jnp.float32) * head.scale
