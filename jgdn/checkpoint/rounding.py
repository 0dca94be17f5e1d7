"""Quantising a weight as it loads, by rounding to the nearest level, on the device that holds it."""

import jax
import jax.numpy as jnp
import numpy as np

from jgdn.common.sizes import FP8_MAX
from jgdn.model.config import FP8_BLOCK
from jgdn.pallas.grouped import Grouped, Scheme
from jgdn.pallas.weights import FP8, BlockFP8

_round_in_groups = jax.jit(Grouped.of, static_argnames="code")


def quantize(weights: jax.Array, dtype: np.dtype | Scheme) -> Grouped | BlockFP8:
    """In FP8, each block's largest value becomes e4m3's largest, and the scales are returned on the host."""
    if isinstance(dtype, Scheme):
        return _round_in_groups(weights, dtype.code)
    # The host divides. A GPU does so approximately, and would round ties differently from a conversion on a CPU.
    scales = np.maximum(np.asarray(_block_maxima(weights)), np.float32(1e-20)) / np.float32(FP8_MAX)
    return BlockFP8(_scale_and_round(weights, 1 / scales), scales)


def _blocks(weights: jax.Array) -> jax.Array:
    return weights.reshape(*weights.shape[:-2], -1, FP8_BLOCK, weights.shape[-1] // FP8_BLOCK, FP8_BLOCK)


_block_maxima = jax.jit(lambda w: jnp.abs(_blocks(w)).max(axis=(-3, -1)).astype(jnp.float32))
_scale_and_round = jax.jit(lambda w, factors: (_blocks(w) * factors[..., None, :, None]).astype(FP8).reshape(w.shape))
