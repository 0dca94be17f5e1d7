"""Several residual streams, and the weights that mix them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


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
