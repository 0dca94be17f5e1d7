"""What every layer needs to know about the tokens of a step."""

import jax
import jax.numpy as jnp
from flax import struct

from jgdn.model.config import ModelConfig
from jgdn.pallas.rows import DecodeRows, PrefillRows
from jgdn.pallas.sizes import BLOCK


class Batch(struct.PyTreeNode):
    decode: DecodeRows
    prefill: PrefillRows | None
    pages: jax.Array  # i32[R, max pages]
    live: jax.Array  # bool[T]
    destination: jax.Array  # i32[T]  page * BLOCK + offset, or -1
    cos: jax.Array  # f32[T, rotated pairs]
    sin: jax.Array

    @classmethod
    def of(
        cls, config: ModelConfig, tokens: int, decode: DecodeRows, prefill: PrefillRows | None, pages: jax.Array
    ) -> "Batch":
        index = jnp.arange(tokens)
        row = jnp.minimum(index // decode.width, len(pages) - 1)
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
        destination = jnp.where(live, pages[row, position // BLOCK] * BLOCK + position % BLOCK, -1)
        frequencies, factor = config.rope_frequencies()
        angles = position[:, None].astype(jnp.float32) * frequencies
        return cls(decode, prefill, pages, live, destination, jnp.cos(angles) * factor, jnp.sin(angles) * factor)
