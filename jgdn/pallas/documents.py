"""Packed documents, for the ops that read whole sequences.

A sequence may hold several. `position` is each token's index in its own, so a 0 starts a new one, and no token sees
past that.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

# Documents that end within a block and on its edge, of fewer tokens than a convolution has taps, and of three blocks.
EXAMPLE = (3, 1, 2, 58, 171, 21), (256,)


def positions(lengths: Sequence[Sequence[int]] = EXAMPLE) -> Array:
    """i32[B, length], from the lengths of each sequence's documents."""
    return jnp.array([np.concatenate([np.arange(n) for n in sequence]) for sequence in lengths], jnp.int32)


def flat_positions(position: Array) -> Array:
    """i32[T]: with the sequences one after another, each of which starts a document."""
    return jnp.minimum(position, jnp.arange(position.shape[1])).ravel()
