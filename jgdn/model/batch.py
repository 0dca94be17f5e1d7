"""What every layer needs to know about its tokens, which it sees as one buffer [T, D]."""

import jax
import jax.numpy as jnp
from flax import struct

from jgdn.model.config import ModelConfig
from jgdn.pallas.rows import DecodeRows, PrefillRows
from jgdn.pallas.sizes import BLOCK


def _rotation(config: ModelConfig, position: jax.Array) -> tuple[jax.Array, jax.Array]:
    frequencies, factor = config.rope_frequencies()
    angles = position[:, None].astype(jnp.float32) * frequencies
    return jnp.cos(angles) * factor, jnp.sin(angles) * factor


class Sequences(struct.PyTreeNode):
    """Whole sequences of one length, a multiple of BLOCK, one after another. Any padding is at their ends."""

    count: int = struct.field(pytree_node=False)
    cos: jax.Array  # f32[T, rotated pairs]
    sin: jax.Array

    @classmethod
    def of(cls, config: ModelConfig, count: int, length: int, first_position: int = 0) -> "Sequences":
        return cls(count, *_rotation(config, jnp.tile(jnp.arange(length) + first_position, count)))

    def apart(self, x: jax.Array) -> jax.Array:
        """[T, ...] -> [B, length, ...]"""
        return x.reshape(self.count, -1, *x.shape[1:])


class Batch(struct.PyTreeNode):
    """One step of the engine."""

    decode: DecodeRows
    prefill: PrefillRows | None
    tables: jax.Array  # i32[R, max pages]  each row's pages
    live: jax.Array  # bool[T]
    destination: jax.Array  # i32[T]  page * BLOCK + offset, or -1
    cos: jax.Array  # f32[T, rotated pairs]
    sin: jax.Array

    @classmethod
    def of(
        cls, config: ModelConfig, tokens: int, decode: DecodeRows, prefill: PrefillRows | None, tables: jax.Array
    ) -> "Batch":
        index = jnp.arange(tokens)
        row = jnp.minimum(index // decode.width, len(tables) - 1)
        offset = index - row * decode.width
        live = (decode.slot[row] >= 0) & (offset < decode.count[row])
        position = decode.position[row] + offset
        if prefill is not None:
            owner = prefill.owner[index // BLOCK]
            offset = index - prefill.start[owner]
            row = jnp.where(owner >= 0, owner, row)
            live = jnp.where(owner >= 0, offset < prefill.length[owner], live)
            position = jnp.where(owner >= 0, prefill.position[owner] + offset, position)
        position = jnp.where(live, position, 0)
        destination = jnp.where(live, tables[row, position // BLOCK] * BLOCK + position % BLOCK, -1)
        return cls(decode, prefill, tables, live, destination, *_rotation(config, position))
