"""Asks the L2 cache for weights that a later kernel will read.

Memory is idle while a small kernel runs, and until the next product has its first bytes: about 3 µs each time. A small
kernel gains blocks that fill this pause with requests. They change no result.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from flax import struct
from jax import lax

from jgdn.pallas.hopper.mosaic import pl, plgpu

PIECE = 64, 256  # the rows of one request, and their bytes
PIECES = 400  # about as many as memory delivers in a pause
READERS = 96  # blocks that ask for them
MOST_TOKENS = 512  # with more, the small kernels keep memory busy themselves
LEAST_BYTES = 30e6  # a product that reads less ends no sooner

Grid = dict[str, int]


class Ahead(struct.PyTreeNode):
    pieces: Any  # [n, *PIECE]  a weight's bytes, in their order
    wanted: range = struct.field(pytree_node=False)


def _some(weight: Any, tokens: int, choose: Callable[[range], range]) -> Ahead | None:
    if weight is None or tokens > MOST_TOKENS:
        return None
    values = jax.tree.leaves(weight)[0]
    size = values.size * values.dtype.itemsize
    if size < LEAST_BYTES or size % math.prod(PIECE):
        return None
    pieces = values.reshape(-1, PIECE[0], PIECE[1] // values.dtype.itemsize)
    return Ahead(pieces, choose(range(len(pieces))))


def throughout(weight: Any, tokens: int) -> Ahead | None:
    """Pieces from all over a matrix, so that each block of its product finds some ready and has the rest to ask for."""
    return _some(weight, tokens, lambda pieces: pieces[:: pl.cdiv(len(pieces), PIECES)])


def from_the_start(weight: Any, tokens: int, turn: int) -> Ahead | None:
    """For a stack of matrices that will be read in order. Each turn goes on from the last."""
    return _some(weight, tokens, lambda pieces: pieces[turn * PIECES : (turn + 1) * PIECES])


def with_readers(
    body: Callable[..., None], grid: Grid, ahead: Ahead | None, warpgroups: int = 1
) -> tuple[Callable[..., None], Grid]:
    """A kernel's body and grid, with the further blocks. Its first operand is then `ahead`."""
    if ahead is None:
        return lambda _, *refs: body(*refs), grid
    (first, own), *others = grid.items()
    each = math.prod(size for _, size in others)
    more, wanted = max(1, READERS // each), ahead.wanted

    def read(pieces: Any) -> None:
        reader = lax.axis_index(first) - own
        for name, size in others:
            reader = reader * size + lax.axis_index(name)
        if warpgroups > 1:
            reader += lax.axis_index("warpgroup") * more * each

        @pl.loop(reader, len(wanted), step=more * each * warpgroups)
        def _(i: jax.Array) -> None:
            plgpu.async_prefetch(pieces.at[wanted.start + i * wanted.step])

    def extended(ahead: Ahead, *refs: Any) -> None:
        lax.cond(lax.axis_index(first) < own, lambda: body(*refs), lambda: read(ahead.pieces))

    return extended, grid | {first: own + more}
