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


def token_bits(keys: tuple[jax.Array, jax.Array], ids: jax.Array) -> jax.Array:
    """The random u32 of each token id, under two keys that broadcast against the ids."""
    return mix(mix(ids.astype(jnp.uint32) + keys[0]) ^ keys[1])


def gumbel_of(bits: jax.Array) -> jax.Array:
    """Small uniforms make the large noise, and float32 resolves those finely: rare tokens keep their true odds."""
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -jnp.log(-jnp.log1p(-uniform))


def rough_gumbel_of(bits: jax.Array) -> jax.Array:
    """Within 0.15 of `gumbel_of` but for the lowest twentieth, and with no logarithm to compute: a float's bits, read
    as an integer, are nearly one."""
    uniform = (bits.astype(jnp.float32) + 0.5) * 2.0**-32
    log2 = lax.bitcast_convert_type(uniform, jnp.int32).astype(jnp.float32) * 2.0**-23 - 126.94
    return -(math.log(2) * log2 + 0.5 * uniform + 0.7 * uniform**4)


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
