"""Paged attention: FlashAttention-2 for prefill, and flash-decoding over the KV splits of `common/kv_splits.py`.

Grids: (blocks of 64 tokens, query heads), and (splits, KV heads × tiles of queries). One warpgroup holds 64 queries.
Shared memory: those, and two stages of half a page each, filled by `cp.async`. Mosaic GPU places the barriers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.sizes import BLOCK
from jgdn.pallas.cards import processors
from jgdn.pallas.common import flash, launching, mma
from jgdn.pallas.common.dequantise import widen_lines
from jgdn.pallas.common.fixed_splits import NEAR, FixedSchedule, Merged
from jgdn.pallas.common.flash import HEAD, PAGE, TILE, Lines, Softmax
from jgdn.pallas.common.kv_splits import Schedule, Tiling, TreeMask, merge, split_pages, tiling
from jgdn.pallas.common.launching import compiler_params
from jgdn.pallas.common.mosaic import pl
from jgdn.pallas.common.registers import copy_tiles
from jgdn.pallas.pages import Pages
from jgdn.pallas.portable.pipeline import Copy, pipeline, start
from jgdn.pallas.rows import DecodeRows, PrefillRows

KEYS = PAGE // 2
LineOf = Callable[[Any, int], Any]


class _Shared(NamedTuple):
    """96 KiB in either type."""

    q: Any  # bf16[TILE, HEAD]
    ring: Any  # [2 stages, 2, KEYS, HEAD]  keys and values as they are stored
    wide: Any  # bf16[2, KEYS, HEAD]  if that is FP8

    @classmethod
    def scratch(cls, pages: Pages) -> "_Shared":
        wide = copy_tiles(2, KEYS, HEAD) if pages.is_fp8 else None
        return cls(copy_tiles(TILE, HEAD), copy_tiles(2, 2, KEYS, HEAD, dtype=pages.data.dtype), wide)

    def attend(
        self, q: Any, pool: Any, line_of: LineOf, keys: tuple[Any, Any], query_offset: Any, lines: Lines = 1
    ) -> Softmax:
        """Attends to the positions in `keys`. The mask is as for `Softmax.tally`."""
        first, end = keys

        def copies(step: Any, stage: Any) -> list[Copy]:
            at = first + step * KEYS
            return [(pool.at[pl.ds(line_of(at, part), KEYS)], self.ring.at[stage, part]) for part in range(2)]

        def add_keys(step: Any, stage: Any, state: Softmax) -> Softmax:
            at, held = first + step * KEYS, self.ring.at[stage]
            if self.wide is None:
                pl.when(end - at < KEYS)(lambda: flash.clear_tail(held.at[1], end - at))
            else:
                for part in range(2):
                    widen_lines(held.at[part], self.wide.at[part])
                held = self.wide
            state, weights = state.weigh(mma.times(self.q, held.at[0], transposed=True), query_offset - at, lines)
            return state._replace(weighted=mma.plus_matmul(state.weighted, mma.as_left(weights), held.at[1]))

        start([(q, self.q)])
        return pipeline(lax.div(end - first + KEYS - 1, KEYS), 2, copies, add_keys, Softmax.empty(), copies_a_step=2)


def _lines(pages: Pages, layer: Any, table: Any, head: Any) -> LineOf:
    """Where a position's key (0) or value (1) is, in the pool seen as one matrix. It is a multiple of KEYS."""

    def line_of(position: Any, part: int) -> Any:
        page = layer[0] * pages.data.shape[1] + table[lax.div(position, PAGE)]
        return (((page * 2 + part) * pages.heads + head) * 2 + lax.rem(lax.div(position, KEYS), 2)) * KEYS

    return line_of


def attention_prefill(q: jax.Array, pages: Pages, tables: jax.Array, rows: PrefillRows, out: jax.Array) -> jax.Array:
    _prefill(q, pages, tables, rows, result := jax.new_ref(out))
    return jax.freeze(result)


def far_prefill(q: jax.Array, pages: Pages, tables: jax.Array, rows: PrefillRows) -> Merged:
    """Only the far keys, over the splits of `common/fixed_splits.py`."""
    return _prefill(q, pages, tables, rows.replace(position=rows.position - NEAR), out_type=[Merged.like(q)])[0]


def _prefill(q: jax.Array, pages: Pages, tables: jax.Array, rows: PrefillRows, *result: Any, out_type: Any = ()) -> Any:
    group, blocks = flash.group_size(q, pages), len(q) // BLOCK

    def body(q: Any, pool: Any, layer: Any, tables: Any, rows: PrefillRows, out: Any, shared: _Shared) -> None:
        block, head = blocks - 1 - lax.axis_index("block"), lax.axis_index("head")  # the longest go first
        row, mine = rows.owner[block], (pl.ds(block * BLOCK, BLOCK), pl.ds(head * HEAD, HEAD))

        @pl.when(row >= 0)
        def _() -> None:
            first = rows.position[row] + block * BLOCK - rows.start[row]
            end = jnp.minimum(first + BLOCK, rows.position[row] + rows.length[row])
            line_of = _lines(pages, layer, tables.at[row], lax.div(head, group))

            def attend_split(page: Any, end_page: Any) -> Softmax:
                return shared.attend(q.at[mine], pool, line_of, (page * PAGE, jnp.minimum(end_page * PAGE, end)), first)

            if isinstance(out, Merged):
                out.fill(block, head, True, lax.div(end + PAGE - 1, PAGE), attend_split)
            else:
                out[mine] = shared.attend(q.at[mine], pool, line_of, (0, end), first).output()

    return launching.kernel(
        body,
        out_type=out_type,
        scratch_types=(_Shared.scratch(pages),),
        grid=(blocks, pages.heads * group),
        grid_names=("block", "head"),
        kernel_name="portable_attention_prefill",
        compiler_params=compiler_params(),
    )(q, pages.data.reshape(-1, HEAD), pages.layer, tables, rows, *result)


def attention_decode(q: jax.Array, pages: Pages, tables: jax.Array, rows: DecodeRows) -> jax.Array:
    how = tiling(q, pages, rows, processors())
    schedule = split_pages(rows, how.splits)
    parts, mass = attend_splits(q, pages, tables, schedule, TreeMask.of(rows, how), rows.width, how)
    return merge(parts, mass, schedule, len(q), len(tables), rows.width, how).reshape(q.shape)


def attend_splits(
    q: jax.Array, pages: Pages, tables: jax.Array, schedule: jax.Array, tree: TreeMask | None, width: int, how: Tiling
) -> tuple[jax.Array, jax.Array]:
    """Each part's output bf16[parts, Hkv * tiles, TILE, d], and the log2 of its softmax's denominator."""
    row_count, tokens, columns = len(tables), pl.cdiv(width, how.tiles), pages.heads * how.tiles
    # A tile holds whole tokens, each with all the query heads of one KV head.
    tiled = q[: row_count * width].reshape(row_count, width, pages.heads, -1, HEAD).swapaxes(1, 2)
    tiled = jnp.pad(tiled, [(0, 0), (0, 0), (0, how.tiles * tokens - width), (0, 0), (0, 0)])
    tiled = jnp.pad(tiled.reshape(-1, tokens * how.group, HEAD), [(0, 0), (0, TILE - tokens * how.group), (0, 0)])

    def body(*refs: Any) -> None:
        q, pool, layer, tables, table, tree, parts, mass, shared = refs
        split, column = lax.axis_index("split"), lax.axis_index("column")
        schedule: Any = (FixedSchedule if how.fixed else Schedule).of(table)

        def attend(r: Any, split: Any, first: Any, end: Any) -> None:
            line_of = _lines(pages, layer, tables.at[r], lax.div(column, how.tiles))
            tile, own = lax.rem(column, how.tiles), q.at[pl.ds((r * columns + column) * TILE, TILE)]
            mask = tree.for_tile(r, tile) if tree else (schedule.position[r] + tile * tokens, how.group)
            state = shared.attend(own, pool, line_of, (first, end), *mask)
            parts[how.part(split, r, row_count), column] = state.output()
            mass[how.part(split, r, row_count), column] = state.mass()

        def attend_pages(r: Any, split: Any, first: Any, end: Any, _: Any) -> None:
            attend(r, split, first * PAGE, jnp.minimum(end * PAGE, schedule.length[r]))

        def attend_row(r: jax.Array) -> None:
            first = jnp.maximum(schedule.first_place[split] - schedule.place[r], 0) * PAGE
            end = jnp.minimum((schedule.end_place[split] - schedule.place[r]) * PAGE, schedule.length[r])
            pl.when(first < end)(lambda: attend(r, split, first, end))

        if how.fixed:
            schedule.each_split(split, how, attend_pages)
        else:
            pl.loop(schedule.first_row[split], schedule.end_row[split])(attend_row)

    shape = (how.part_count(row_count), columns, TILE)
    return launching.kernel(
        body,
        out_type=(jax.ShapeDtypeStruct((*shape, HEAD), jnp.bfloat16), jax.ShapeDtypeStruct(shape, jnp.float32)),
        scratch_types=(_Shared.scratch(pages),),
        grid=(how.splits, columns),
        grid_names=("split", "column"),
        kernel_name="portable_attention_decode",
        compiler_params=compiler_params(),
    )(tiled.reshape(-1, HEAD), pages.data.reshape(-1, HEAD), pages.layer, tables, schedule, tree)
