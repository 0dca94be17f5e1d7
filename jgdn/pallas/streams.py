"""Mixing S residual streams (hyper-connections), which stands where a model of one stream has `add_norm`.

s ← s + inject · y                                  y is the last block's output, and `inject` a gain for each stream
n = each stream's RMSNorm
x = mean over the streams of n · sigmoid(up(silu(down(n) / S)))                          the next block's input
inject ← 2 · sigmoid(W n / S)
"""

from typing import Any

import jax
import jax.numpy as jnp

from jgdn.pallas import portable
from jgdn.pallas.activation import Activation
from jgdn.pallas.common import streams as common
from jgdn.pallas.hopper import CARDS
from jgdn.pallas.hopper import streams as hopper
from jgdn.pallas.linear import matmul
from jgdn.pallas.noise import Noise
from jgdn.pallas.norm import normalize
from jgdn.pallas.op import ROUNDED, Candidate, Example, Op
from jgdn.pallas.stream_state import MixWeights, Streams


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


def _example(noise: Noise, y: Any, streams: Streams, weights: MixWeights) -> Example:
    """The weights are of the size at which no gate saturates."""
    count, matrices = streams.inject.shape[1], weights._replace(norm=None)
    matrices = jax.tree.map(lambda w: noise.like(w, count * w.shape[1] ** -0.5 / 2), matrices)
    streams = Streams(noise.like(streams.values), 1 + noise.like(streams.inject, 0.5))
    return Example((noise.like(y, 0.5), streams, matrices._replace(norm=noise.like(weights.norm, 0.3))))


mix_streams = Op(
    "mix_streams",
    mix_streams_reference,
    (
        Candidate(hopper.mix_streams, CARDS, common.mix_streams_needs),
        Candidate(common.mix_streams, portable.CARDS, common.mix_streams_needs),
    ),
    ROUNDED,
    _example,
)
