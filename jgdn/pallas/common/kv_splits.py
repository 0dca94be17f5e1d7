"""Flash-decoding's KV splits: how the pages are divided among blocks, and the kernel that merges the results.

The live rows' pages are laid end to end and cut into equal splits, so one long row and many unequal ones fill the card
alike. A split writes a part, its own softmax's output, for each row that it meets.

The merge's grid: (rows, tokens of a row, runs of heads). One warpgroup, with no shared memory of its own.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jgdn.pallas.common import flash, launching
from jgdn.pallas.common.flash import HEAD, PAGE, TILE
from jgdn.pallas.common.launching import compiler_params
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import load, spread
from jgdn.pallas.pages import Pages
from jgdn.pallas.rows import DecodeRows

MOST_AT_ONCE = 66  # parts that the merge loads together: all those of one row with two KV heads on Hopper


class Tiling(NamedTuple):
    group: int  # query heads on a KV head
    tiles: int  # of queries in a row. A tile holds whole tokens, each with all the heads of its group
    splits: int  # of the pages
    batch: int  # parts whose loads the merge has in flight at once
    fixed: int = 0  # with `fixed_splits.py`, the most that a row has. `splits` then counts the blocks that share them

    def part_count(self, row_count: int) -> int:
        return self.fixed * row_count or self.splits + row_count - 1

    def part(self, split: Any, row: Any, row_count: int) -> Any:
        return split * row_count + row if self.fixed else split + row


def tiling(q: jax.Array, pages: Pages, rows: DecodeRows, blocks: int) -> Tiling:
    group, row_count = flash.group_size(q, pages), len(rows.slot)
    tiles = -(-rows.width // (TILE // group))
    splits = max(1, blocks // (pages.heads * tiles))
    parts = splits + row_count - 1  # few rows have many parts each, and many rows have few
    return Tiling(group, tiles, splits, min(-(-parts // row_count) + 1, parts, MOST_AT_ONCE))


class TreeMask(NamedTuple):
    """A tree's mask of ancestors, laid out for the tiles of queries."""

    root: Any  # i32[R]
    visible: Any  # i32[R, tiles, TILE]

    @classmethod
    def of(cls, rows: DecodeRows, how: Tiling) -> "TreeMask | None":
        return cls.tiled(rows.tree.root, rows.tree.visible(rows.position), how) if rows.tree else None

    @classmethod
    def tiled(cls, root: jax.Array, visible: jax.Array, how: Tiling) -> "TreeMask":
        """From the nodes that each token sees, i32[R, W]."""
        width = visible.shape[1]
        tokens = pl.cdiv(width, how.tiles)
        token = np.minimum(np.arange(how.tiles)[:, None] * tokens + np.arange(TILE) // how.group, width - 1)
        return cls(root, visible[:, token])

    def for_tile(self, row: Any, tile: Any) -> tuple[jax.Array, flash.Lines]:
        """Within a kernel: the last position that all of a tile's queries see, and the nodes that each sees."""
        return self.root[row], load(self.visible.at[row, tile], plgpu.Layout.WGMMA.reduce(1))


class Schedule(NamedTuple):
    """The table that says which pages each split takes. A place is a page's index among all rows' pages."""

    # For each row:
    position: Any
    length: Any  # 0 if it is dead
    place: Any  # of its first page
    first_part: Any  # what split s finds of row r is part s + r: both only grow along the pages, so no two meet
    part_count: Any
    # For each split:
    first_place: Any
    end_place: Any
    first_row: Any
    end_row: Any

    @classmethod
    def of(cls, table: Any) -> "Schedule":
        return cls(*(table.at[i] for i in range(len(cls._fields))))


def split_pages(rows: DecodeRows, splits: int) -> jax.Array:
    """i32[fields, max(R, splits)]. Every layer of a step asks for the same table, so XLA computes it once."""
    length = jnp.where((rows.slot >= 0) & (rows.count > 0), rows.position + rows.count, 0)
    size, row, split = lax.div(length + PAGE - 1, PAGE), jnp.arange(len(length)), jnp.arange(splits)
    cost = size + (size > 0)  # a block takes about a page's time to change rows
    place = jnp.where(row < row[:, None], cost, 0).sum(1)
    quota = jnp.maximum(lax.div(cost.sum() + splits - 2, splits), 1)
    first_split, first_place = lax.div(place, quota), split * quota
    schedule = Schedule(
        rows.position,
        length,
        place,
        first_part=first_split + row,
        part_count=jnp.where(size > 0, lax.div(place + size - 1, quota) - first_split + 1, 0),
        first_place=first_place,
        end_place=first_place + quota,
        first_row=(place + size <= first_place[:, None]).sum(1),
        end_row=(place < first_place[:, None] + quota).sum(1),
    )
    return jnp.stack([jnp.pad(line, (0, max(len(row), splits) - len(line))) for line in schedule])


def merge(
    parts: jax.Array,
    mass: jax.Array,
    schedule: jax.Array,
    total_tokens: int,
    row_count: int,
    width: int,
    how: Tiling,
    into: jax.Array | None = None,
) -> jax.Array:
    """Average each row's parts by their softmax mass -> bf16[T, Hq, d]. A dead row keeps what `into` has for it."""
    (part_count, columns), (group, tiles, _, batch, _) = parts.shape[:2], how
    kv_heads, tokens = columns // tiles, pl.cdiv(width, tiles)
    heads = group if batch * group <= 48 else 1
    shape = (batch, heads, HEAD)
    tiling = plgpu.Tiling(((1, 1, HEAD), (64,), (2,)))
    layout = plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)
    by_part, by_head = layout.reduce(2), layout.reduce(0)

    def body(parts: Any, mass: Any, table: Any, out: Any) -> None:
        r, i, head = lax.axis_index("row"), lax.axis_index("token"), lax.axis_index("heads") * heads
        column = lax.div(head, group) * tiles + lax.div(i, tokens)
        lines = pl.ds(lax.rem(i, tokens) * group + lax.rem(head, group), heads)
        schedule = Schedule.of(table)
        first, count = schedule.first_part[r], schedule.part_count[r]

        def add_batch(b: Any, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            old_peak, total, weighted = carry
            begin = first + b * batch
            window = jnp.minimum(begin, part_count - batch) if batch < part_count else 0
            index = plgpu.broadcasted_iota(jnp.int32, shape[:2], 0, layout=by_part) + window
            mine = (index >= begin) & (index < first + count)
            at = (pl.ds(window, batch), column, lines)
            values = load(parts.at[at], layout).astype(jnp.float32)
            masses = jnp.where(mine, load(mass.at[at], by_part), -jnp.inf)
            peak = jnp.maximum(old_peak, masses.max(axis=0))
            fade, weights = jnp.exp2(old_peak - peak), jnp.exp2(masses - spread(peak, shape[:2], 1, by_part))
            scale = plgpu.layout_cast(lax.broadcast_in_dim(weights, shape, [0, 1]), layout)
            added = jnp.where(scale > 0, scale * values, 0).sum(axis=0)  # parts that no split wrote hold anything
            return peak, total * fade + weights.sum(axis=0), weighted * spread(fade, shape[1:], 0, by_head) + added

        start = (
            plgpu.layout_cast(jnp.full(heads, flash.NO_SCORE, jnp.float32), by_part.reduce(0)),
            plgpu.layout_cast(jnp.full(heads, 1e-30, jnp.float32), by_part.reduce(0)),
            plgpu.layout_cast(jnp.zeros(shape[1:], jnp.float32), by_head),
        )
        if batch < part_count:
            _, total, weighted = lax.fori_loop(0, lax.div(count + batch - 1, batch), add_batch, start)
        else:  # the loads need not wait for the schedule
            _, total, weighted = add_batch(0, start)
        o = (weighted * spread(1 / total, shape[1:], 0, by_head)).astype(out.dtype)
        pl.when(into is None or count > 0)(partial(jax.ref.set, out, (r * width + i, pl.ds(head, heads)), o))

    kernel = partial(
        launching.kernel,
        body,
        brief=True,
        grid=(row_count, width, kv_heads * group // heads),
        grid_names=("row", "token", "heads"),
        kernel_name="attention_merge",
        compiler_params=compiler_params(),
    )
    out_type = jax.ShapeDtypeStruct((total_tokens, kv_heads * group, HEAD), jnp.bfloat16)
    if into is None:
        return kernel(out_type=out_type)(parts, mass, schedule)
    kernel()(parts, mass, schedule, result := jax.new_ref(into.reshape(out_type.shape)))
    return jax.freeze(result)
