"""Flash attention over pages. A block of one warpgroup holds 64 queries, and takes half a page at a step.

Decode rows are shared out among the blocks, and their parts merged, as on Hopper.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.sizes import BLOCK
from jgdn.pallas.cards import processors
from jgdn.pallas.hopper import flash, overlapping
from jgdn.pallas.hopper.attention_decode import Division, divide, merge, tiling
from jgdn.pallas.hopper.flash import HEAD, PAGE, TILE, Softmax
from jgdn.pallas.hopper.mosaic import pl
from jgdn.pallas.pages import Pages
from jgdn.pallas.portable import mma
from jgdn.pallas.portable.fp8_pages import widen_lines
from jgdn.pallas.portable.pipeline import Copy, compiler_params, pipeline, start, tiles
from jgdn.pallas.rows import DecodeRows, PrefillRows

KEYS = PAGE // 2


class _Shared(NamedTuple):
    """96 KiB in either type."""

    q: Any  # bf16[TILE, HEAD]
    ring: Any  # [2 stages, 2, KEYS, HEAD]  keys and values as they are stored
    wide: Any  # bf16[2, KEYS, HEAD]  if that is FP8

    @classmethod
    def scratch(cls, pages: Pages) -> "_Shared":
        wide = tiles(2, KEYS, HEAD) if pages.is_fp8 else None
        return cls(tiles(TILE, HEAD), tiles(2, 2, KEYS, HEAD, dtype=pages.data.dtype), wide)

    def attend(
        self, q: Any, pool: Any, line_of: Callable[[Any, int], Any], keys: tuple[Any, Any], lead: Any, group: int = 1
    ) -> Softmax:
        """Over the positions in the range `keys`, of which line i of `q` sees those up to `lead + i // group`."""
        first, end = keys

        def copies(step: Any, stage: Any) -> list[Copy]:
            at = first + step * KEYS
            return [(pool.at[pl.ds(line_of(at, part), KEYS)], self.ring.at[stage, part]) for part in range(2)]

        def fold(step: Any, stage: Any, state: Softmax) -> Softmax:
            at, held = first + step * KEYS, self.ring.at[stage]
            if self.wide is None:
                pl.when(end - at < KEYS)(lambda: flash.clear_tail(held.at[1], end - at))
            else:
                for part in range(2):
                    widen_lines(held.at[part], self.wide.at[part])
                held = self.wide
            state, weights = state.weigh(mma.times(self.q, held.at[0], transposed=True), lead - at, group)
            return state._replace(weighted=mma.plus_product(state.weighted, mma.as_left(weights), held.at[1]))

        start([(q, self.q)])
        return pipeline(lax.div(end - first + KEYS - 1, KEYS), 2, copies, fold, Softmax.empty(), copies_a_step=2)


def _lines(pages: Pages, layer: Any, table: Any, head: Any) -> Callable[[Any, int], Any]:
    """Where a position's key (0) or value (1) is, in the pool seen as one matrix. It is a multiple of KEYS."""

    def line_of(position: Any, part: int) -> Any:
        page = layer[0] * pages.data.shape[1] + table[lax.div(position, PAGE)]
        return (((page * 2 + part) * pages.heads + head) * 2 + lax.rem(lax.div(position, KEYS), 2)) * KEYS

    return line_of


def attention_prefill(q: jax.Array, pages: Pages, tables: jax.Array, rows: PrefillRows, out: jax.Array) -> jax.Array:
    """A block of the grid takes 64 tokens of one query head."""
    group, blocks = flash.group_size(q, pages), len(q) // BLOCK

    def body(q: Any, pool: Any, layer: Any, tables: Any, rows: PrefillRows, out: Any, shared: _Shared) -> None:
        block, head = blocks - 1 - lax.axis_index("block"), lax.axis_index("head")  # the longest go first
        row, mine = rows.owner[block], (pl.ds(block * BLOCK, BLOCK), pl.ds(head * HEAD, HEAD))

        @pl.when(row >= 0)
        def _() -> None:
            first = rows.position[row] + block * BLOCK - rows.start[row]
            end = jnp.minimum(first + BLOCK, rows.position[row] + rows.length[row])
            line_of = _lines(pages, layer, tables.at[row], lax.div(head, group))
            out[mine] = shared.attend(q.at[mine], pool, line_of, (0, end), first).output()

    result = jax.new_ref(out)
    overlapping.kernel(
        body,
        scratch_types=(_Shared.scratch(pages),),
        grid=(blocks, pages.heads * group),
        grid_names=("block", "head"),
        kernel_name="portable_attention_prefill",
        compiler_params=compiler_params(),
    )(q, pages.data.reshape(-1, HEAD), pages.layer, tables, rows, result)
    return jax.freeze(result)


def attention_decode(
    q: jax.Array, pages: Pages, tables: jax.Array, rows: DecodeRows, *, whole_rows: bool = False
) -> jax.Array:
    how, row_count = tiling(q, pages, rows, processors(), whole_rows), len(tables)
    tokens, columns = pl.cdiv(rows.width, how.tiles), pages.heads * how.tiles
    division = divide(rows, how.shares, whole_rows)
    # A tile holds whole tokens, each with all the query heads of one KV head.
    tiled = q[: row_count * rows.width].reshape(row_count, rows.width, pages.heads, -1, HEAD).swapaxes(1, 2)
    tiled = jnp.pad(tiled, [(0, 0), (0, 0), (0, how.tiles * tokens - rows.width), (0, 0), (0, 0)])
    tiled = jnp.pad(tiled.reshape(-1, tokens * how.group, HEAD), [(0, 0), (0, TILE - tokens * how.group), (0, 0)])

    def body(q: Any, pool: Any, layer: Any, tables: Any, table: Any, parts: Any, mass: Any, shared: _Shared) -> None:
        share, column, division = lax.axis_index("share"), lax.axis_index("column"), Division.of(table)

        @pl.loop(division.first_row[share], division.end_row[share])
        def _(r: jax.Array) -> None:
            first = jnp.maximum(division.first_place[share] - division.place[r], 0) * PAGE
            end = jnp.minimum((division.end_place[share] - division.place[r]) * PAGE, division.length[r])

            @pl.when(first < end)
            def _() -> None:
                line_of = _lines(pages, layer, tables.at[r], lax.div(column, how.tiles))
                lead, own = division.position[r] + lax.rem(column, how.tiles) * tokens, r * columns + column
                state = shared.attend(q.at[pl.ds(own * TILE, TILE)], pool, line_of, (first, end), lead, how.group)
                parts[share + r, column] = state.output()
                mass[share + r, column] = state.peak + jnp.log2(state.total)

    shape = (how.shares + row_count - 1, columns, TILE)
    parts, mass = overlapping.kernel(
        body,
        out_type=(jax.ShapeDtypeStruct((*shape, HEAD), jnp.bfloat16), jax.ShapeDtypeStruct(shape, jnp.float32)),
        scratch_types=(_Shared.scratch(pages),),
        grid=(how.shares, columns),
        grid_names=("share", "column"),
        kernel_name="portable_attention_decode",
        compiler_params=compiler_params(),
    )(tiled.reshape(-1, HEAD), pages.data.reshape(-1, HEAD), pages.layer, tables, division)
    return merge(parts, mass, division, len(q), row_count, rows.width, how).reshape(q.shape)
