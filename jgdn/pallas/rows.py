"""The row tables that tell a kernel what the packed token buffer holds.

Decode rows come first, W tokens each. Prefill rows follow, each starting on a multiple of `BLOCK`, so a block belongs
to at most one of them. Both tables have R entries and a row is live in at most one. A token that no live row owns may
hold anything, NaN included, and its output is unspecified.
"""

import jax
from flax import struct


class DecodeRows(struct.PyTreeNode):
    """Row r owns the tokens from r * width on."""

    slot: jax.Array  # i32[R]  its state slot; -1 for a dead row, which touches nothing
    position: jax.Array  # i32[R]  tokens already cached, so the position of its first token
    count: jax.Array  # i32[R]  live tokens, 0..width; a live row with none still folds in `accepted`
    accepted: jax.Array  # i32[R]  how many of its last step's tokens stand; 0 after a prefill
    width: int = struct.field(pytree_node=False)


class PrefillRows(struct.PyTreeNode):
    """No slot that one row writes is read or written by another."""

    start: jax.Array  # i32[R]  its first token in the buffer, a multiple of BLOCK
    length: jax.Array  # i32[R]  0 for a dead row
    position: jax.Array  # i32[R]  tokens already cached; any number
    source: jax.Array  # i32[R]  the slot that it starts from, often its own; -1 starts from zero
    slot: jax.Array  # i32[R]  the slot that receives its final state
    owner: jax.Array  # i32[T / BLOCK]  the row of each block, or -1
    snapshot: jax.Array  # i32[T / BLOCK]  one more slot that receives the state after this block, or -1
