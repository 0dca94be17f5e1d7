"""Attention for decode rows.

The kernel lays the live rows' pages end to end and gives each block an equal share of them, so one long row and many
unequal ones fill the card alike. A block writes a part for each row that it meets; a second launch merges the parts.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.pallas.hopper import PROCESSORS, flash, overlapping
from jgdn.pallas.hopper.flash import HEAD, PAGE, TILE
from jgdn.pallas.hopper.mosaic import pl, plgpu
from jgdn.pallas.pages import Pages
from jgdn.pallas.rows import DecodeRows


class Tiling(NamedTuple):
    group: int  # query heads on a KV head
    tiles: int  # of queries in a row. A tile holds whole tokens, each with all the heads of its group
    shares: int  # of the pages
    batch: int  # parts whose loads the merge has in flight at once


def tiling(q: jax.Array, pages: Pages, rows: DecodeRows, blocks: int = PROCESSORS, whole_rows: bool = False) -> Tiling:
    """With `whole_rows` a share is one row, whose pages are then added up in the order that a prompt's are."""
    group, row_count = flash.group_size(q, pages), len(rows.slot)
    tiles = -(-rows.width // (TILE // group))
    if whole_rows:
        return Tiling(group, tiles, row_count, 1)
    shares = max(1, blocks // (pages.heads * tiles))
    parts = shares + row_count - 1  # few rows have many parts each, and many rows have few
    return Tiling(group, tiles, shares, min(-(-parts // row_count) + 1, parts, 33))


def attention_decode(
    q: jax.Array,
    pages: Pages,
    tables: jax.Array,
    rows: DecodeRows,
    *,
    blocks: int = PROCESSORS,
    whole_rows: bool = False,
) -> jax.Array:
    """`blocks` is the most that may share the work."""
    how = tiling(q, pages, rows, blocks, whole_rows)
    division = divide(rows, how.shares, whole_rows)
    parts, mass = _attend_shares(q, pages, tables, division, rows.width, how)
    return merge(parts, mass, division, len(q), len(tables), rows.width, how).reshape(q.shape)


class Division(NamedTuple):
    """The lines of the table that divides the work. A place is a page's index among all rows' pages."""

    # For each row:
    position: Any
    length: Any  # 0 if it is dead
    place: Any  # of its first page
    first_part: Any  # what share s finds of row r is part s + r: both only grow along the pages, so no two meet
    part_count: Any
    # For each share:
    first_place: Any
    end_place: Any
    first_row: Any
    end_row: Any

    @classmethod
    def of(cls, table: Any) -> "Division":
        return cls(*(table.at[i] for i in range(len(cls._fields))))


def divide(rows: DecodeRows, shares: int, whole_rows: bool = False) -> jax.Array:
    """i32[fields, max(R, shares)]. Every layer of a step asks for the same table, so XLA computes it once."""
    length = jnp.where((rows.slot >= 0) & (rows.count > 0), rows.position + rows.count, 0)
    size, row, share = lax.div(length + PAGE - 1, PAGE), jnp.arange(len(length)), jnp.arange(shares)
    cost = size + (size > 0)  # a block takes about a page's time to change rows
    place = jnp.where(row < row[:, None], cost, 0).sum(1)
    quota = jnp.maximum(lax.div(cost.sum() + shares - 2, shares), 1)
    if whole_rows:
        return jnp.stack(
            Division(rows.position, length, place, 2 * row, size.clip(max=1), place, place + size, row, row + 1)
        )
    first_share, first_place = lax.div(place, quota), share * quota
    division = Division(
        rows.position,
        length,
        place,
        first_part=first_share + row,
        part_count=jnp.where(size > 0, lax.div(place + size - 1, quota) - first_share + 1, 0),
        first_place=first_place,
        end_place=first_place + quota,
        first_row=(place + size <= first_place[:, None]).sum(1),
        end_row=(place < first_place[:, None] + quota).sum(1),
    )
    return jnp.stack([jnp.pad(line, (0, max(len(row), shares) - len(line))) for line in division])


def _attend_shares(
    q: jax.Array, pages: Pages, tables: jax.Array, division: jax.Array, width: int, how: Tiling
) -> tuple[jax.Array, jax.Array]:
    """Each part's output bf16[parts, Hkv * tiles, lines, d], and the log2 of its softmax's denominator."""
    row_count, kv_heads, (group, tiles, shares, _) = len(tables), pages.heads, how
    tokens = pl.cdiv(width, tiles)
    lines = pl.cdiv(tokens * group, 8) * 8
    last_token = q.shape[0] - 1

    def body(*refs: Any) -> None:
        q, pages, tables, table, parts, mass, ring, staged, tile, loaded = refs
        division, layer, ring = Division.of(table), pages.data.at[pages.layer[0]], ring.with_all_registers()
        share, column = lax.axis_index("share"), lax.axis_index("column")
        kv_head, first_token = lax.div(column, tiles), lax.rem(column, tiles) * tokens

        def each_row(visit: Callable[..., None]) -> jax.Array:
            """Calls `visit(row, first page, end page, step of its page 0)` along this share, and counts the steps."""
            first_place, end_place = division.first_place[share], division.end_place[share]

            def next_row(r: Any, step: Any) -> jax.Array:
                first = jnp.maximum(first_place - division.place[r], 0)
                end = jnp.minimum(end_place - division.place[r], lax.div(division.length[r] + PAGE - 1, PAGE))
                pl.when(first < end)(lambda: visit(r, first, end, step - first))
                return step + jnp.maximum(end - first, 0)

            if row_count == 1:  # one trip to memory fewer before the first page is asked for
                return next_row(0, 0)
            return lax.fori_loop(division.first_row[share], division.end_row[share], next_row, 0)

        def copy_row(r: jax.Array, first: jax.Array, end: jax.Array, step: jax.Array) -> None:
            length = division.length[r]

            @pl.loop(first, end)
            def _(i: jax.Array) -> None:
                ring.load(step + i, layer, tables[r, i], kv_head, length - i * PAGE, once=True)

        def attend_row(r: jax.Array, first: jax.Array, end: jax.Array, step: jax.Array) -> None:
            # The copy engine fills a swizzled tile only in eights of lines, so the groups are packed on the way.
            @pl.loop(0, tokens)
            def _(i: jax.Array) -> None:
                token = jnp.minimum(r * width + first_token + i, last_token)
                heads = q.at[pl.ds((token * kv_heads + kv_head) * group, group)]
                plgpu.copy_gmem_to_smem(heads, staged.at[pl.ds(i * group, group)], loaded)

            lead = division.position[r] + first_token
            plgpu.barrier_wait(loaded)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # the last row's part leaves from the same tile
            layout = plgpu.Layout.SMEM_GMEM_COPY((lines, HEAD), jnp.bfloat16, swizzle=128)
            tile[:lines] = plgpu.load(staged, layout=layout, optimized=False)
            plgpu.commit_smem()

            def fold(i: jax.Array, state: flash.Softmax) -> flash.Softmax:
                return ring.attend(step + i, tile, state, lead - i * PAGE, group)

            state = lax.fori_loop(first, end, fold, flash.Softmax.empty())
            tile[...] = state.output()
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(tile.at[:lines], parts.at[share + r, column])
            mass[share + r, column] = state.peak + jnp.log2(state.total)

        def compute() -> None:
            each_row(attend_row)
            plgpu.wait_smem_to_gmem(0)

        lax.cond(lax.axis_index("thread") == 0, compute, lambda: ring.drain(each_row(copy_row)))

    part_shape = (shares + row_count - 1, kv_heads * tiles)
    return overlapping.kernel(
        body,
        out_type=(
            jax.ShapeDtypeStruct((*part_shape, lines, HEAD), jnp.bfloat16),
            jax.ShapeDtypeStruct((*part_shape, TILE), jnp.float32),
        ),
        scratch_types=(
            flash.Ring.scratch(readers=1, fp8=pages.is_fp8),
            plgpu.SMEM((lines, HEAD), jnp.bfloat16),
            flash.operand(TILE, HEAD),
            plgpu.Barrier(num_arrivals=tokens),
        ),
        grid=(shares, kv_heads * tiles),
        grid_names=("share", "column"),
        num_threads=2,
        thread_name="thread",
        kernel_name="attention_decode",
        compiler_params=flash.compiler_params(),
    )(q.reshape(-1, HEAD), pages, tables, division)


def merge(
    parts: jax.Array,
    mass: jax.Array,
    division: jax.Array,
    total_tokens: int,
    row_count: int,
    width: int,
    how: Tiling,
) -> jax.Array:
    """Average each row's parts by their softmax mass -> bf16[T, Hq, d]."""
    (part_count, columns), (group, tiles, _, batch) = parts.shape[:2], how
    kv_heads, tokens = columns // tiles, pl.cdiv(width, tiles)
    heads = group if batch * group <= 48 else 1
    shape = (batch, heads, HEAD)
    tiling = plgpu.Tiling(((1, 1, HEAD), (64,), (2,)))
    layout = plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)
    by_part, by_head = layout.reduce(2), layout.reduce(0)

    def spread(x: jax.Array, shape: tuple[int, ...], axes: list[int], layout: Any) -> jax.Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, axes), layout)

    def body(parts: Any, mass: Any, table: Any, out: Any) -> None:
        r, i, head = lax.axis_index("row"), lax.axis_index("token"), lax.axis_index("heads") * heads
        column = lax.div(head, group) * tiles + lax.div(i, tokens)
        lines = pl.ds(lax.rem(i, tokens) * group + lax.rem(head, group), heads)
        division = Division.of(table)
        first, count = division.first_part[r], division.part_count[r]

        def add_batch(b: Any, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            old_peak, total, weighted = carry
            begin = first + b * batch
            window = jnp.minimum(begin, part_count - batch) if batch < part_count else 0
            index = plgpu.broadcasted_iota(jnp.int32, shape[:2], 0, layout=by_part) + window
            mine = (index >= begin) & (index < first + count)
            at = (pl.ds(window, batch), column, lines)
            values = plgpu.load(parts.at[at], layout=layout, optimized=False).astype(jnp.float32)
            masses = jnp.where(mine, plgpu.load(mass.at[at], layout=by_part, optimized=False), -jnp.inf)
            peak = jnp.maximum(old_peak, masses.max(axis=0))
            fade, weights = jnp.exp2(old_peak - peak), jnp.exp2(masses - spread(peak, shape[:2], [1], by_part))
            scale = spread(weights, shape, [0, 1], layout)
            added = jnp.where(scale > 0, scale * values, 0).sum(axis=0)  # parts that no share wrote hold anything
            return peak, total * fade + weights.sum(axis=0), weighted * spread(fade, shape[1:], [0], by_head) + added

        start = (
            plgpu.layout_cast(jnp.full(heads, flash.NO_SCORE, jnp.float32), by_part.reduce(0)),
            plgpu.layout_cast(jnp.full(heads, 1e-30, jnp.float32), by_part.reduce(0)),
            plgpu.layout_cast(jnp.zeros(shape[1:], jnp.float32), by_head),
        )
        if batch < part_count:
            _, total, weighted = lax.fori_loop(0, lax.div(count + batch - 1, batch), add_batch, start)
        else:  # the loads need not wait for the division
            _, total, weighted = add_batch(0, start)
        out[r * width + i, pl.ds(head, heads)] = (weighted * spread(1 / total, shape[1:], [0], by_head)).astype(
            out.dtype
        )

    return overlapping.kernel(
        body,
        brief=True,
        out_type=jax.ShapeDtypeStruct((total_tokens, kv_heads * group, HEAD), jnp.bfloat16),
        grid=(row_count, width, kv_heads * group // heads),
        grid_names=("row", "token", "heads"),
        kernel_name="attention_merge",
        compiler_params=flash.compiler_params(),
    )(parts, mass, division)
