"""Row tables for the prefill kernels' start-up checks, tests and benchmarks."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jgdn.pallas.rows import PrefillRows
from jgdn.pallas.sizes import BLOCK


class Row(NamedTuple):
    block: int  # its first
    length: int
    source: int
    slot: int


def prefill_case(
    blocks: int, rows: Sequence[Row], snapshots: Mapping[int, int] | None = None
) -> tuple[PrefillRows, np.ndarray]:
    """The table for a buffer of `blocks` blocks, and which tokens have a defined output: all but a row's padding.

    `snapshots` maps a block to a slot.
    """
    owner = np.full(blocks * BLOCK, -1)
    for index, row in enumerate(rows):
        owner[row.block * BLOCK :][: row.length] = index
    block, length, source, slot = jnp.array(rows, jnp.int32).T
    table = PrefillRows(
        start=block * BLOCK,
        length=length,
        position=jnp.zeros_like(length),
        source=source,
        slot=slot,
        owner=jnp.array(owner[::BLOCK], jnp.int32),
        snapshot=jnp.array([(snapshots or {}).get(index, -1) for index in range(blocks)], jnp.int32),
    )
    return table, (owner >= 0) | (owner[::BLOCK] < 0).repeat(BLOCK)


def check_case() -> tuple[PrefillRows, np.ndarray, int]:
    """A little of everything, and the number of slots that it needs."""
    rows = [Row(block=1, length=BLOCK + 37, source=0, slot=1), Row(0, 0, -1, -1), Row(3, 2, source=-1, slot=2)]
    return *prefill_case(4, rows, snapshots={1: 3}), 4
