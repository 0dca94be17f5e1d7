"""Flash-decoding: paged attention for decode rows, over the KV splits of `common/kv_splits.py`.

Grid: (splits, KV heads × tiles of queries). Warpgroup 1, the producer, loads the split's pages. Warpgroup 0 packs each
row's queries into one tile, attends and stores a part. Shared memory: a `PageRing`, and the queries as they arrive and
as they are packed, with a barrier for their arrival.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.pallas.common import flash, launching
from jgdn.pallas.common.fixed_splits import FixedSchedule
from jgdn.pallas.common.flash import HEAD, PAGE, TILE
from jgdn.pallas.common.kv_splits import Schedule, Tiling, TreeMask, merge, split_pages, tiling
from jgdn.pallas.common.launching import compiler_params
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import iota, swizzled
from jgdn.pallas.hopper import PROCESSORS
from jgdn.pallas.hopper.group_mask import GroupMask, hide_nothing
from jgdn.pallas.hopper.page_ring import PageRing
from jgdn.pallas.pages import Pages
from jgdn.pallas.rows import DecodeRows


def attention_decode(
    q: jax.Array,
    pages: Pages,
    tables: jax.Array,
    rows: DecodeRows,
    groups: GroupMask | None = None,
    out: jax.Array | None = None,
    *,
    blocks: int = PROCESSORS,
) -> jax.Array:
    """`blocks` is the most that may split the work. A dead row keeps what `out` has for it."""
    how = tiling(q, pages, rows, blocks)
    schedule = split_pages(rows, how.splits)
    parts, mass = attend_splits(q, pages, tables, schedule, TreeMask.of(rows, how), rows.width, how, groups)
    return merge(parts, mass, schedule, len(q), len(tables), rows.width, how, out).reshape(q.shape)


def attend_splits(
    q: jax.Array,
    pages: Pages,
    tables: jax.Array,
    schedule: jax.Array,
    tree: TreeMask | None,
    width: int,
    how: Tiling,
    groups: GroupMask | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Each part's output bf16[parts, Hkv * tiles, lines, d], and the log2 of its softmax's denominator."""
    row_count, kv_heads, (group, tiles, splits) = len(tables), pages.heads, how[:3]
    tokens = pl.cdiv(width, tiles)
    lines = pl.cdiv(tokens * group, 8) * 8
    last_token = q.shape[0] - 1

    def body(*refs: Any) -> None:
        q, pages, tables, table, tree, groups, parts, mass, ring, staged, tile, loaded = refs
        schedule: Any = (FixedSchedule if how.fixed else Schedule).of(table)
        layer, ring = pages.data.at[pages.layer[0]], ring.with_all_registers()
        split, column = lax.axis_index("split"), lax.axis_index("column")
        kv_head, first_token = lax.div(column, tiles), lax.rem(column, tiles) * tokens

        def each_row(visit: Callable[..., None]) -> jax.Array:
            """Calls `visit(row, split, first page, end page, step of its page 0)`, and counts the steps."""
            if how.fixed:
                return schedule.each_split(split, how, visit)
            first_place, end_place = schedule.first_place[split], schedule.end_place[split]

            def next_row(r: Any, step: Any) -> jax.Array:
                first = jnp.maximum(first_place - schedule.place[r], 0)
                end = jnp.minimum(end_place - schedule.place[r], lax.div(schedule.length[r] + PAGE - 1, PAGE))
                pl.when(first < end)(lambda: visit(r, split, first, end, step - first))
                return step + jnp.maximum(end - first, 0)

            if row_count == 1:  # one trip to memory fewer before the first page is asked for
                return next_row(0, 0)
            return lax.fori_loop(schedule.first_row[split], schedule.end_row[split], next_row, 0)

        def copy_row(r: jax.Array, _split: jax.Array, first: jax.Array, end: jax.Array, step: jax.Array) -> None:
            length = schedule.length[r]

            @pl.loop(first, end)
            def _(i: jax.Array) -> None:
                ring.load(step + i, layer, tables[r, i], kv_head, length - i * PAGE, once=tiles == 1)

        def token_of_each_line() -> jax.Array:
            return jnp.minimum(first_token + lax.div(iota((TILE,), 0, plgpu.Layout.WGMMA.reduce(1)), group), width - 1)

        def attend_row(r: jax.Array, split: jax.Array, first: jax.Array, end: jax.Array, step: jax.Array) -> None:
            # TMA fills a swizzled tile only in eights of lines, so the groups are packed on the way.
            @pl.loop(0, tokens)
            def _(i: jax.Array) -> None:
                token = jnp.minimum(r * width + first_token + i, last_token)
                heads = q.at[pl.ds((token * kv_heads + kv_head) * group, group)]
                plgpu.copy_gmem_to_smem(heads, staged.at[pl.ds(i * group, group)], loaded)

            mask = tree.for_tile(r, lax.rem(column, tiles)) if tree else (schedule.position[r] + first_token, group)
            query_offset, seen = mask
            plgpu.barrier_wait(loaded)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # the last row's part leaves from the same tile
            layout = plgpu.Layout.SMEM_GMEM_COPY((lines, HEAD), jnp.bfloat16, swizzle=128)
            tile[:lines] = plgpu.load(staged, layout=layout, optimized=False)
            plgpu.commit_smem()

            def add_keys(i: jax.Array, state: flash.Softmax) -> flash.Softmax:
                hide = groups.for_page(r * width + token_of_each_line(), i) if groups else hide_nothing
                return ring.attend(step + i, tile, state, query_offset - i * PAGE, seen, hide)

            state = lax.fori_loop(first, end, add_keys, flash.Softmax.empty())
            tile[...] = state.output()
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(tile.at[:lines], parts.at[how.part(split, r, row_count), column])
            mass[how.part(split, r, row_count), column] = state.mass()

        def consumer() -> None:
            each_row(attend_row)
            plgpu.wait_smem_to_gmem(0)

        lax.cond(lax.axis_index("warpgroup") == 0, consumer, lambda: ring.drain(each_row(copy_row)))

    part_shape = (how.part_count(row_count), kv_heads * tiles)
    return launching.kernel(
        body,
        out_type=(
            jax.ShapeDtypeStruct((*part_shape, lines, HEAD), jnp.bfloat16),
            jax.ShapeDtypeStruct((*part_shape, TILE), jnp.float32),
        ),
        scratch_types=(
            PageRing.scratch(consumers=1, fp8=pages.is_fp8),
            plgpu.SMEM((lines, HEAD), jnp.bfloat16),
            swizzled((TILE, HEAD)),
            plgpu.Barrier(num_arrivals=tokens),
        ),
        grid=(splits, kv_heads * tiles),
        grid_names=("split", "column"),
        num_threads=2,
        thread_name="warpgroup",
        kernel_name="attention_decode",
        compiler_params=compiler_params(),
    )(q.reshape(-1, HEAD), pages, tables, schedule, tree, groups)
