"""Random numbers from a hash, which compile in a moment and are the same on any device."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


@jax.jit  # so that a start traces it once for each shape
def mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: a bijection of uint32 in which every input bit reaches every output bit."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def signed_unit(bits: jax.Array) -> jax.Array:
    """From -1 to 1."""
    return lax.bitcast_convert_type(bits, jnp.int32).astype(jnp.float32) * 2.0**-31


class Noise:
    """Gives another array at each call: uniform, with a mean of 0 and a deviation of `size`."""

    def __init__(self, seed: Any = 0) -> None:
        self._seed = seed << 16

    def __call__(self, shape: tuple[int, ...], dtype: Any = jnp.bfloat16, size: float = 1.0) -> jax.Array:
        return (signed_unit(self.bits(shape)) * (size * math.sqrt(3))).astype(dtype)

    def bits(self, shape: tuple[int, ...]) -> jax.Array:
        self._seed += 1
        return mix(lax.iota(jnp.uint32, math.prod(shape)) + mix(jnp.uint32(self._seed))).reshape(shape)

    def like(self, x: Any, size: float = 1.0) -> jax.Array:
        return self(x.shape, x.dtype, size)
