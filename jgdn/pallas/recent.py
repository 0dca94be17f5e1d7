"""A slot's recent tokens: a ring buffer for work in which a token reads the few before it.

A ring [L, S, N, C] holds a row of C values for each token, at its position modulo N. Rejected drafts are simply
overwritten. A prefill row always continues from its own slot.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax

from jgdn.common.sizes import BLOCK
from jgdn.pallas.rows import DecodeRows, PrefillRows


def empty_ring(layers: int, slots: int, width: int, history: int, channels: int, dtype: Any) -> jax.Array:
    """For `history` tokens, at most BLOCK. It also has room for a whole block, which a snapshot writes, and drafts."""
    return jnp.zeros((layers, slots, history + BLOCK - 1 + 2 * width, channels), dtype)


def earlier_in_document(x: jax.Array, distances: Sequence[int], position: jax.Array, fill: Any = 0) -> jax.Array:
    """`Places.earlier` for whole sequences, which need no ring. `position` is each token's in its document."""
    rolled = jnp.stack([jnp.roll(x, distance, axis=0) for distance in distances], axis=1)
    return jnp.where(position.reshape(-1, 1, 1) >= jnp.array(distances)[:, None], rolled, fill)


class Places(struct.PyTreeNode):
    """Where each token of a step's buffer stands in its request. Every array is i32[T]."""

    position: jax.Array
    slot: jax.Array  # -1 for a token that is not live
    before: jax.Array  # the tokens of its row that precede it in the buffer
    after: jax.Array  # and that follow it
    snapshot: jax.Array  # the slot that receives the state after its block, or -1
    # Without a prefill, no row overwrites what it reads in a ring.
    only_decodes: bool = struct.field(pytree_node=False, default=False)

    @classmethod
    def of(
        cls, decode: DecodeRows, prefill: PrefillRows | None, row: jax.Array, position: jax.Array, live: jax.Array
    ) -> "Places":
        slot, first, count = decode.slot[row], decode.position[row], decode.count[row]
        snapshot = jnp.full_like(slot, -1)
        if prefill is not None:
            prefills, snapshot = jnp.repeat(prefill.owner >= 0, BLOCK), jnp.repeat(prefill.snapshot, BLOCK)
            slot = jnp.where(prefills, prefill.slot[row], slot)
            first = jnp.where(prefills, prefill.position[row], first)
            count = jnp.where(prefills, prefill.length[row], count)
        before = position - first
        slot, snapshot = jnp.where(live, slot, -1), jnp.where(live, snapshot, -1)
        return cls(position, slot, before, count - 1 - before, snapshot, only_decodes=prefill is None)

    def earlier(
        self, x: jax.Array, distances: Sequence[int], ring: jax.Array, layer: jax.Array, fill: Any = 0
    ) -> tuple[jax.Array, jax.Array]:
        """[T, distances, C]: for each token, x [T, C] of the tokens so far before it, or `fill` where there are none.

        One distance is 0. Also the ring, with each row's last tokens in its slot, and a block's in its snapshot's.
        """
        (slots, length), wanted = ring.shape[1:3], self.position[:, None] - jnp.array(distances)
        stored = jnp.where(wanted[..., None] >= 0, ring[layer[0], self.slot[:, None], wanted % length], fill)
        found = lax.optimization_barrier(earlier_in_document(x, distances, self.before, stored))
        x = found[
            :, distances.index(0)
        ]  # unless the write depends on the read, XLA copies every slot's ring to be safe
        own = jnp.where((self.slot >= 0) & (self.after < length), self.slot, slots)
        snapshot = jnp.where(self.snapshot >= 0, self.snapshot, slots)  # a ring holds more than a block
        return found, ring.at[layer[0], jnp.stack([own, snapshot]), self.position % length].set(x, mode="drop")
