"""Maps floats to integers that sort the same way."""

import jax
import jax.numpy as jnp


def flip_negative(bits: jax.Array) -> jax.Array:
    """From a float32's bits, as int32, to such an integer, and back."""
    return jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
