"""Mixing S residual streams (hyper-connections), which stands where a model of one stream has `add_norm`.

s ← s + inject · y                                  y is the last block's output, and `inject` a gain for each stream
n = each stream's RMSNorm
x = mean over the streams of n · sigmoid(up(silu(down(n) / S)))                          the next block's input
inject ← 2 · sigmoid(W n / S)
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jgdn.pallas.activation import Activation
from jgdn.pallas.linear import matmul
from jgdn.pallas.norm import normalize
from jgdn.pallas.op import ROUNDED, Op


class Streams(NamedTuple):
    values: Any  # [T, S * D]
    inject: Any  # f32[T, S]  how much of the running block's output each stream will take

    @classmethod
    def of(cls, values: jax.Array, count: int) -> "Streams":
        """Streams that take the whole of the next output."""
        return cls(values, jnp.ones((len(values), count), jnp.float32))

    def plus(self, y: jax.Array) -> jax.Array:
        """The values, with a block's split-K partials [splits, T, D] added."""
        added = self.inject[..., None] * y.sum(0, dtype=jnp.float32)[:, None]
        return (self.values + added.reshape(self.values.shape)).astype(self.values.dtype)


class MixWeights(NamedTuple):
    norm: Any  # f32[S * D]
    down: Any  # [rank, S * D]
    up: Any  # [S * D, rank]
    inject: Any = None  # [S, S * D]. The mixer before the output head has none


def norm_each(x: jax.Array, weight: jax.Array, count: int, eps: float) -> jax.Array:
    """f32[T, S, D]: the RMSNorm of each stream of x [T, S * D]."""
    return normalize(x.reshape(len(x), count, -1), eps) * (1 + weight.reshape(count, -1))


def mix_streams_reference(
    y: jax.Array, streams: Streams, weights: MixWeights, *, eps: float, fp8: bool
) -> tuple[Activation, Streams]:
    values, inject, count = streams.plus(y), streams.inject, streams.inject.shape[1]
    normed = norm_each(values, weights.norm, count, eps).astype(values.dtype)
    flat = normed.reshape(values.shape)
    low = jax.nn.silu(matmul(flat, weights.down, jnp.float32) / count).astype(values.dtype)
    gates = jax.nn.sigmoid(matmul(low, weights.up).astype(jnp.float32)).reshape(normed.shape)
    if weights.inject is not None:
        inject = 2 * jax.nn.sigmoid(matmul(flat, weights.inject, jnp.float32) / count)
    return Activation((gates * normed).mean(axis=1).astype(values.dtype)), Streams(values, inject)


mix_streams = Op("mix_streams", mix_streams_reference, (), ROUNDED)
