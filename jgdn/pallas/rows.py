"""The row tables that tell a kernel what the packed token buffer holds.

Decode rows come first, W tokens each. Prefill rows follow, each starting on a multiple of `BLOCK`, so a block belongs
to at most one of them. Both tables have R entries and a row is live in at most one. A token that no live row owns may
hold anything, NaN included, and its output is unspecified.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jgdn.common.sizes import BLOCK
from jgdn.pallas.tree import TreeRows


class DecodeRows(struct.PyTreeNode):
    """Row r owns the tokens from r * width on."""

    slot: jax.Array  # i32[R]  its state slot; -1 for a dead row, which touches nothing
    position: jax.Array  # i32[R]  tokens already cached, so the position of its first token
    count: jax.Array  # i32[R]  live tokens, 0..width; a live row with none may still fold
    pending: jax.Array  # i32[R]  accepted tokens that are not in its recurrent state yet; 0 after a prefill
    fold: jax.Array  # i32[R]  whether this step stores them there
    width: int = struct.field(pytree_node=False)
    tree: TreeRows | None = None  # without one, each row is a chain


class PrefillRows(struct.PyTreeNode):
    """No slot that one row writes is read or written by another."""

    start: jax.Array  # i32[R]  its first token in the buffer, a multiple of BLOCK
    length: jax.Array  # i32[R]  0 for a dead row
    position: jax.Array  # i32[R]  tokens already cached; any number
    source: jax.Array  # i32[R]  the slot that it starts from, often its own; -1 starts from zero
    slot: jax.Array  # i32[R]  the slot that receives its final state
    owner: jax.Array  # i32[T / BLOCK]  the row of each block, or -1
    snapshot: jax.Array  # i32[T / BLOCK]  one more slot that receives the state after this block, or -1

    def shortened(self, length: jax.Array) -> "PrefillRows":
        """With only so many of each row's first tokens."""
        is_kept = jnp.arange(len(self.owner)) * BLOCK < (self.start + length)[self.owner]
        return self.replace(length=length, owner=jnp.where(is_kept, self.owner, -1))


class Runs(NamedTuple):
    """All of a step's rows, cut into runs of neighbouring tokens. Every field is i32[N]."""

    row: jax.Array
    start: jax.Array  # in the buffer
    position: jax.Array  # of its first token
    length: jax.Array  # 0 if it is dead

    @classmethod
    def of(cls, decode: DecodeRows, prefill: PrefillRows | None, size: int) -> "Runs":
        """Of at most `size` tokens, which divides BLOCK."""
        pieces = -(-decode.width // size)
        row, done = np.divmod(np.arange(len(decode.slot) * pieces * size, step=size), pieces * size)
        left = jnp.where(decode.slot >= 0, decode.count, 0)[row] - done
        runs = cls(
            jnp.array(row), jnp.array(row * decode.width + done), decode.position[row] + done, left.clip(0, size)
        )
        if prefill is None:
            return runs
        return cls(*(jnp.concatenate(pair) for pair in zip(runs, cls.of_prefill(prefill, size), strict=True)))

    @classmethod
    def of_prefill(cls, prefill: PrefillRows, size: int) -> "Runs":
        owner, start = jnp.repeat(prefill.owner, BLOCK // size), jnp.arange(0, len(prefill.owner) * BLOCK, size)
        before = start - prefill.start[owner]
        left = jnp.where(owner >= 0, prefill.length[owner] - before, 0)
        return cls(owner, start, prefill.position[owner] + before, left.clip(0, size))

    @classmethod
    def at(cls, table: Any, run: jax.Array) -> "Runs":
        """Within a kernel: one run, from the fields side by side."""
        return cls(*(table[run, field] for field in range(len(cls._fields))))


class Row(NamedTuple):
    block: int  # its first
    length: int
    source: int
    slot: int
    position: int = 0


def prefill_rows(
    blocks: int, rows: Sequence[Row], snapshots: Mapping[int, int] | None = None
) -> tuple[PrefillRows, np.ndarray]:
    """The table for a buffer of `blocks` blocks, and which tokens have a defined output: those that a row owns.

    `snapshots` maps a block to a slot.
    """
    owner = np.full(blocks * BLOCK, -1)
    for index, row in enumerate(rows):
        owner[row.block * BLOCK :][: row.length] = index
    block, length, source, slot, position = jnp.array(rows, jnp.int32).T
    table = PrefillRows(
        start=block * BLOCK,
        length=length,
        position=position,
        source=source,
        slot=slot,
        owner=jnp.array(owner[::BLOCK], jnp.int32),
        snapshot=jnp.array([(snapshots or {}).get(index, -1) for index in range(blocks)], jnp.int32),
    )
    return table, owner >= 0


def example_prefill() -> tuple[PrefillRows, np.ndarray, int]:
    """A little of everything, and the number of slots that it needs."""
    rows = [
        Row(block=1, length=BLOCK + 37, source=0, slot=1, position=70),
        Row(0, 0, -1, -1),
        Row(3, 2, source=-1, slot=2),
    ]
    return *prefill_rows(4, rows, snapshots={1: 3}), 4
