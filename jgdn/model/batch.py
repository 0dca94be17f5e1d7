"""The positions and rows of a batch's tokens, which each layer sees as one packed buffer [T, D]."""

import jax
import jax.numpy as jnp
from flax import struct

from jgdn.common.sizes import BLOCK
from jgdn.model.config import ModelConfig
from jgdn.model.image_positions import rotary_parts
from jgdn.pallas.recent import Places
from jgdn.pallas.rows import DecodeRows, PrefillRows
from jgdn.pallas.tree import depths


def _rotation(config: ModelConfig, position: jax.Array, shift: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """RoPE's cos and sin. `shift` is i32[T, 3] as in `image_positions`, or i32[T, 1] where all tokens are text."""
    frequencies, factor = config.rope_frequencies()
    turns = position[:, None] if shift is None else position[:, None] + shift
    if config.vision and turns.shape[1] > 1:
        turns = turns[:, rotary_parts(len(frequencies), config.vision.mrope_section)]
    angles = turns.astype(jnp.float32) * frequencies
    return jnp.cos(angles) * factor, jnp.sin(angles) * factor


class Sequences(struct.PyTreeNode):
    """Whole sequences of one length, a multiple of BLOCK, one after another. Each holds one or more documents."""

    count: int = struct.field(pytree_node=False)
    position: jax.Array  # i32[B, length]  of each token in its document. No token sees past a 0
    cos: jax.Array  # f32[T, rotated pairs]
    sin: jax.Array
    ids: jax.Array | None = None  # i32[T]  for the layers that read the tokens themselves

    @classmethod
    def of(
        cls, config: ModelConfig, position: jax.Array, ahead: int = 0, shift: jax.Array | None = None
    ) -> "Sequences":
        """`ahead` is added to the rotary positions, for the MTP head's later drafts."""
        return cls(len(position), position, *_rotation(config, position.ravel() + ahead, shift))

    def unflatten(self, x: jax.Array) -> jax.Array:
        """[T, ...] -> [B, length, ...]"""
        return x.reshape(self.count, -1, *x.shape[1:])


class ForwardBatch(struct.PyTreeNode):
    """One step of the engine."""

    decode: DecodeRows
    prefill: PrefillRows | None
    tables: jax.Array  # i32[R, max pages]  each row's pages
    live: jax.Array  # bool[T]
    row: jax.Array  # i32[T]  of each live token
    position: jax.Array  # i32[T]
    destination: jax.Array  # i32[T]  page * BLOCK + offset, or -1
    cos: jax.Array  # f32[T, rotated pairs]
    sin: jax.Array
    image_rows: jax.Array | None = None  # [N, D]  the embedding of the token whose id is -1 - n
    ids: jax.Array | None = None  # i32[T]  for the layers that read the tokens themselves

    @property
    def places(self) -> Places:
        return Places.of(self.decode, self.prefill, self.row, self.position, self.live)

    def alone(self, token: jax.Array) -> tuple[DecodeRows, jax.Array]:
        """Row r's `token[r]` as a decode row of one, and whether each is live. Entries past the last row are not."""
        live, rows = self.live[token] & (self.row[token] == jnp.arange(len(token))), len(self.tables)
        count = live[:rows].astype(jnp.int32)
        return DecodeRows(count - 1, self.position[token[:rows]], count, 0 * count, 0 * count, 1), live

    @classmethod
    def of(
        cls,
        config: ModelConfig,
        tokens: int,
        decode: DecodeRows,
        prefill: PrefillRows | None,
        tables: jax.Array,
        row_shift: jax.Array | None = None,  # i32[R]  of each decode row's rotary positions
        prompt_shift: jax.Array | None = None,  # i32[T, 3]  and of each prompt token's
    ) -> "ForwardBatch":
        index = jnp.arange(tokens)
        row = jnp.minimum(index // decode.width, len(tables) - 1)
        offset = index - row * decode.width
        live = (decode.slot[row] >= 0) & (offset < decode.count[row])
        place = position = decode.position[row] + offset  # where it is cached
        if decode.tree:
            position = decode.tree.root[row] + depths(decode.tree.ancestors)[row, offset]
        shift = None if row_shift is None else row_shift[row, None]
        if prefill is not None:
            owner = prefill.owner[index // BLOCK]
            offset = index - prefill.start[owner]
            row = jnp.where(owner >= 0, owner, row)
            live = jnp.where(owner >= 0, offset < prefill.length[owner], live)
            place, position = (jnp.where(owner >= 0, prefill.position[owner] + offset, x) for x in (place, position))
            if shift is not None and prompt_shift is not None:
                shift = jnp.where(owner[:, None] >= 0, prompt_shift, shift)
        place, position = jnp.where(live, place, 0), jnp.where(live, position, 0)
        destination = jnp.where(live, tables[row, place // BLOCK] * BLOCK + place % BLOCK, -1)
        return cls(decode, prefill, tables, live, row, position, destination, *_rotation(config, position, shift))
