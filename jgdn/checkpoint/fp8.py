"""Quantising to block FP8: each 128×128 block is scaled so that its largest value becomes e4m3's largest.

The divisions are done on the host and only a multiplication on the device. A GPU divides approximately, and would
otherwise round ties differently from a conversion that ran on a CPU.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jgdn.checkpoint.tensor import FLOAT32, FP8
from jgdn.common.sizes import FP8_MAX
from jgdn.model.config import FP8_BLOCK


def block_scales(weights: np.ndarray) -> np.ndarray:
    """[rows, columns] -> f32[rows / 128, columns / 128]"""
    # Without their signs, floats are ordered as their bits are, and numpy is far quicker on integers than on bfloat16.
    bits = weights.view(f"u{weights.itemsize}")
    bands = bits.reshape(-1, FP8_BLOCK, bits.shape[1])
    unsigned = np.iinfo(bits.dtype).max >> 1
    columns = np.stack([(band & unsigned).max(axis=0) for band in bands])
    largest = columns.reshape(len(bands), -1, FP8_BLOCK).max(axis=2).view(weights.dtype).astype(FLOAT32)
    return np.maximum(largest, np.float32(1e-20)) / np.float32(FP8_MAX)


def quantize(weights: jax.Array, scales: np.ndarray) -> jax.Array:
    """[..., rows, columns] and its scales -> FP8, on the device that holds the weights."""
    return _scale_and_round(weights, 1 / scales)


@jax.jit
def _scale_and_round(weights: jax.Array, factors: jax.Array) -> jax.Array:
    columns = factors.shape[-1]
    blocks = weights.reshape(-1, FP8_BLOCK, columns, FP8_BLOCK).astype(jnp.float32)
    return (blocks * factors.reshape(-1, 1, columns, 1)).astype(FP8).reshape(weights.shape)
