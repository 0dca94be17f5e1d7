"""`Numerics`: the choices that decide in which order the model adds. An engine picks one at start-up."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jgdn.common.table import Bucket
from jgdn.model.config import ModelConfig
from jgdn.pallas.op import Op


def _all_reduce(partial_sums: jax.Array, axis: str) -> jax.Array:
    return jax.lax.psum(partial_sums.sum(axis=0, keepdims=True), axis)


@dataclass(frozen=True, eq=False, repr=False)
class Numerics:
    """The defaults add in whichever order is fastest. `deterministic.py` has the other choice."""

    name: str
    same_bits: bool = False  # whether a token must get the same bits in any kind of row
    ops: Mapping[str, Op] = field(default_factory=dict)  # each replaces the op of that name
    mixers: Mapping[str, Any] = field(default_factory=dict)  # each replaces the `Mixer` of that layer type
    all_reduce: Callable[[jax.Array, str], jax.Array] = _all_reduce  # [splits, T, D] on each device -> [1, T, D]
    sum_probabilities: Callable[[jax.Array], jax.Array] = field(default=partial(jnp.sum, axis=-1))  # for top-p
    # Further bytes that a step needs, from one device's config, its bucket and the most tokens in a request.
    workspace: Callable[[ModelConfig, Bucket, int], int] = field(default=lambda *_: 0)
    xla_options: Mapping[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return self.name


FAST = Numerics("fast")


def order_free_sum(values: jax.Array) -> jax.Array:
    """Sums values from 0 to 1 along the last axis. Each is cut into three integers, whose sums no order can change."""
    base, sums = 2.0 ** (30 - values.shape[-1].bit_length()), []
    for _ in range(3):
        digit = jnp.floor(values * base)
        values = values * base - digit
        sums.append(digit.astype(jnp.int32).sum(axis=-1).astype(jnp.float32))
    return (sums[0] + (sums[1] + sums[2] / base) / base) / base
