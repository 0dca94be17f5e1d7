"""Prefetches experts' weights into the L2 cache while the routing kernels run. Only Hopper asks for it.

Memory is idle during those, about 3 µs each. They gain blocks that fill the pause with requests, and change no result.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from flax import struct
from jax import lax

from jgdn.pallas.common.mosaic import pl, plgpu

PIECE = 64, 256  # the rows of one request, and their bytes
PIECES = 400  # about as many as memory delivers in a pause
READERS = 96  # blocks that ask for them
LEAST_BYTES = 30e6  # a matmul that reads less ends no sooner

Grid = dict[str, int]


class Prefetch(struct.PyTreeNode):
    pieces: Any  # [n, *PIECE]  a weight's bytes, in their order
    wanted: range = struct.field(pytree_node=False)


def _pieces(weight: Any, least_bytes: float = 0) -> Any:
    values = jax.tree.leaves(weight)[0]
    size = values.size * values.dtype.itemsize
    if size < least_bytes or size % math.prod(PIECE):
        return None
    return values.reshape(-1, PIECE[0], PIECE[1] // values.dtype.itemsize)


def from_the_start(weight: Any, turn: int) -> Prefetch | None:
    """For a stack of matrices that will be read in order. Each turn goes on from the last."""
    if (pieces := _pieces(weight, LEAST_BYTES)) is None:
        return None
    return Prefetch(pieces, range(len(pieces))[turn * PIECES : (turn + 1) * PIECES])


def whole(weight: Any) -> Prefetch | None:
    """For one small matrix."""
    pieces = _pieces(weight)
    return None if pieces is None else Prefetch(pieces, range(len(pieces)))


def with_readers(body: Callable[..., None], grid: Grid, prefetch: Prefetch | None) -> tuple[Callable[..., None], Grid]:
    """A kernel's body and grid, with the further blocks. Its first operand is then `prefetch`."""
    if prefetch is None:
        return lambda _, *refs: body(*refs), grid
    (first, own), *others = grid.items()
    each = math.prod(size for _, size in others)
    more, wanted = max(1, READERS // each), prefetch.wanted

    def read(pieces: Any) -> None:
        reader = lax.axis_index(first) - own
        for name, size in others:
            reader = reader * size + lax.axis_index(name)
        pl.loop(wanted.start + reader, wanted.stop, step=more * each)(lambda i: plgpu.async_prefetch(pieces.at[i]))

    def extended(prefetch: Prefetch, *refs: Any) -> None:
        lax.cond(lax.axis_index(first) < own, lambda: body(*refs), lambda: read(prefetch.pieces))

    return extended, grid | {first: own + more}
