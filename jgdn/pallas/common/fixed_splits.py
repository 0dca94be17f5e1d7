"""KV splits at fixed positions, which give a query the same bits in a prompt, in a chain and in a tree of drafts.

The tensor cores round by where a key lies in its page, and a tree's nodes do not lie at their positions. So they take
only a query's far keys: all but the last NEAR, and never a node. `near_keys.py` adds the others.

Each split has a softmax of its own, whose output is rounded to bfloat16. Those parts are merged one after another: by
`near_keys.py` for decode rows, whose splits run side by side, and by the block that computes them for a prompt. A
hidden key, or a split in which a query sees none, changes no bit.

Each split is two pages longer than the last. A long row then has enough to fill a card, and a prompt few to merge.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jgdn.common.sizes import BLOCK, MAX_ACCEPTED
from jgdn.pallas.common import kv_splits, mma
from jgdn.pallas.common.flash import HEAD, NO_SCORE, PAGE, TILE, Softmax
from jgdn.pallas.common.kv_splits import Tiling, TreeMask
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import f32, load, spread
from jgdn.pallas.common.rounding import fma
from jgdn.pallas.pages import Pages
from jgdn.pallas.rows import DecodeRows
from jgdn.pallas.tree import chain, depths

NEAR = MAX_ACCEPTED  # the longest path through a tree
FIRST_PAGES = 8  # of the first split. It is even, so every split starts at the first of a ring's two stages


def first_page(split: Any) -> Any:
    return split * (split + FIRST_PAGES - 1)


def split_count(pages: int) -> int:
    """Of a row of so many pages."""
    return next(split for split in range(pages + 1) if first_page(split) >= pages)


def tiling(q: jax.Array, pages: Pages, tables: jax.Array, rows: DecodeRows, blocks: int) -> Tiling:
    return kv_splits.tiling(q, pages, rows, blocks)._replace(fixed=split_count(tables.shape[1]))


def far_mask(rows: DecodeRows, how: Tiling) -> TreeMask:
    """A token of depth d sees what it would see at node d of a chain that lay NEAR earlier."""
    ancestors = rows.tree.ancestors if rows.tree else jnp.tile(chain(rows.width), (len(rows.slot), 1))
    visible = (2 << jnp.minimum(depths(ancestors), NEAR - 1)) - 1
    return TreeMask.tiled(rows.position - NEAR, visible, how)


class FixedSchedule(NamedTuple):
    """The table that says which splits each block takes. Split s of row r is item r * S + s, and part s * R + r."""

    length: Any  # of each row's far keys; 0 if it is dead
    part_count: Any  # of each row
    item_count: Any  # of each block
    items: Any  # each block's first, then each block's second, and so on

    @classmethod
    def of(cls, table: Any) -> "FixedSchedule":
        return cls(*(table.at[i] for i in range(len(cls._fields))))

    def each_split(self, block: Any, how: Tiling, visit: Callable[..., None]) -> jax.Array:
        """Calls `visit(row, split, first page, end page, step of its page 0)` for the block's, and counts the steps."""

        def next_split(turn: Any, step: Any) -> jax.Array:
            item = self.items[turn * how.splits + block]
            r, split = lax.div(item, how.fixed), lax.rem(item, how.fixed)
            first, end = first_page(split), jnp.minimum(first_page(split + 1), lax.div(self.length[r] + PAGE - 1, PAGE))
            visit(r, split, first, end, step - first)
            return step + end - first

        return lax.fori_loop(0, self.item_count[block], next_split, 0)


def share_splits(rows: DecodeRows, how: Tiling) -> jax.Array:
    """i32[fields, at least R × S]. The splits are dealt to the blocks from the longest down, back and forth, so a block
    that got a longer one in one round gets a shorter one in the next."""
    is_live = (rows.slot >= 0) & (rows.count > 0)
    length = jnp.where(is_live, rows.position + jnp.minimum(rows.count - NEAR, 0), 0).clip(0)
    size, starts = lax.div(length + PAGE - 1, PAGE)[:, None], first_page(np.arange(how.fixed))
    pages = jnp.clip(size - starts, 0, np.diff(starts, append=first_page(how.fixed)))
    turn, block = np.indices((pl.cdiv(pages.size, how.splits), how.splits))
    rank = turn * how.splits + np.where(turn % 2, how.splits - 1 - block, block)
    items = jnp.argsort(-pages.ravel())[rank.ravel().clip(max=pages.size - 1)]
    lines = FixedSchedule(length, (pages > 0).sum(1), (rank < (pages > 0).sum()).sum(0), items)
    return jnp.stack([jnp.pad(line, (0, rank.size - len(line))) for line in lines])


class Tally(NamedTuple):
    """Of the parts merged so far, for each query: the highest of their peaks, and the sum of their weights."""

    peak: Any
    total: Any

    @classmethod
    def empty(cls, queries: int, layout: Any) -> "Tally":
        return cls(*(plgpu.layout_cast(jnp.full(queries, x, jnp.float32), layout.reduce(1)) for x in (NO_SCORE, 0)))

    def add(self, part: "Tally", layout: Any) -> tuple["Tally", Callable[[jax.Array, jax.Array], jax.Array]]:
        """With one more part, and a function that adds its values to the others' sum, both in this layout."""
        peak = jnp.maximum(self.peak, part.peak)
        fade, weight = jnp.exp2(self.peak - peak), jnp.exp2(part.peak - peak)

        def add_values(weighted: jax.Array, values: jax.Array) -> jax.Array:
            old, new = (spread(x, values.shape, 0, layout) for x in (fade, weight))
            return fma(weighted, old, new * f32(values), layout)

        return Tally(peak, fma(self.total, fade, weight * part.total, layout.reduce(1))), add_values


class Merged(NamedTuple):
    """The merged splits of a step's prompt tokens. Nothing is written for a block that has no far keys."""

    tally: Any  # f32[2, Hq, T]
    weighted: Any  # f32[T, Hq * HEAD]

    @classmethod
    def like(cls, q: jax.Array) -> "Merged":
        return cls(*(jax.ShapeDtypeStruct(x, jnp.float32) for x in ((2, q.shape[1] // HEAD, len(q)), q.shape)))

    def fill(self, block: Any, head: Any, wanted: Any, pages: Any, attend: Callable[[Any, Any], Softmax]) -> None:
        """Merges `attend(first page, end page)` of each split of so many pages. The sum has no room on the chip."""
        tokens, layout, half = pl.ds(block * BLOCK, BLOCK), plgpu.Layout.WGMMA, HEAD // 2

        def next_split(carry: tuple[Any, Tally]) -> tuple[Any, Tally]:
            split, tally = carry
            part = attend(first_page(split), jnp.minimum(first_page(split + 1), pages))
            values, (tally, add_values) = part.output(), tally.add(Tally(part.mass(), 1.0), layout)

            @pl.when(wanted)
            def _() -> None:
                for column in (0, half):
                    own = self.weighted.at[tokens, pl.ds(head * HEAD + column, half)]
                    weighted = lax.cond(split > 0, lambda own=own: load(own, layout), lambda: mma.zeros(TILE, half))
                    own[...] = add_values(weighted, mma.columns(values, column, half))
                self.tally[0, head, tokens], self.tally[1, head, tokens] = tally

            return split + 1, tally

        lax.while_loop(lambda carry: first_page(carry[0]) < pages, next_split, (0, Tally.empty(TILE, layout)))
