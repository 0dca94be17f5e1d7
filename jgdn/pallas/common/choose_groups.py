"""The index's scores, and each query's best groups by radix select.

The scores' grid: (splits of the keys, runs of 8 queries). One warpgroup, with no shared memory: it keeps the queries in
registers, and the keys go straight to the tensor cores.

The choice's grid: (runs, their queries). One warpgroup. Three passes over a query's scores each count them into a
histogram in shared memory, and so find 10 or 11 more bits of the last score that is chosen. A fourth gives the chosen
groups their places by a prefix sum, which keeps them in order.

The two take turns, on as many runs at a time as have room for their scores. A token's bits depend on no other.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.sizes import BLOCK, round_up
from jgdn.pallas.common import direct, launching
from jgdn.pallas.common.direct import TOKENS
from jgdn.pallas.common.groups import Ref
from jgdn.pallas.common.indexed import add_into, gather, scatter, sums_before, thread_runs
from jgdn.pallas.common.mma import synchronise
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import THREADS, TILE, WARPS, column_layout, iota, load, store_transposed
from jgdn.pallas.pages import IndexedPages
from jgdn.pallas.rows import DecodeRows, PrefillRows, Runs

SCORE_BYTES = 2**28  # that are kept at a time
KEYS = 2 * TILE  # that a block scores in a step
BLOCKS = 1024  # that the splits of the keys aim at
BINS = 2048  # of the histogram, and the scores in a step of the last pass
COUNTED = 4096  # scores in a step of the other passes
WORST = 2**31 - 1


def choose_groups_needs(queries: jax.Array, pages: IndexedPages, *_: Any, count: int) -> dict[str, bool]:
    heads, width = queries.shape[1:]
    return {
        "bfloat16": queries.dtype == pages.index.dtype == jnp.bfloat16,
        f"index heads of a multiple of {direct.DEPTH}, and 1024 in all": width % direct.DEPTH == 0
        and heads * width <= 1024,
        f"a choice of a multiple of {THREADS} groups": count % THREADS == 0,
    }


def choose_groups(
    queries: jax.Array,
    pages: IndexedPages,
    tables: jax.Array,
    decode: DecodeRows,
    prefill: PrefillRows | None,
    *,
    count: int,
) -> jax.Array:
    runs, groups = Runs.of(decode, prefill, TOKENS), _padded_groups(pages, tables)
    turns = pl.cdiv(len(runs.row), max(1, SCORE_BYTES // (4 * TOKENS * groups)))
    at_once = pl.cdiv(len(runs.row), turns)
    table = jnp.pad(jnp.stack(runs, axis=1), ((0, turns * at_once - len(runs.row)), (0, 0)))
    chosen, pages = lax.empty((len(queries), count), jnp.int32), pages.replace(data=None, recent=None)
    for own in jnp.split(table, turns):
        chosen = _take_turn(queries, pages, tables, own, chosen)
    return chosen


def _padded_groups(pages: IndexedPages, tables: jax.Array) -> int:
    return round_up(tables.shape[1] * pages.index.shape[2], COUNTED)


@jax.jit
def _take_turn(
    queries: jax.Array, pages: IndexedPages, tables: jax.Array, runs: jax.Array, chosen: jax.Array
) -> jax.Array:
    _choose(runs, _score(queries, pages, tables, runs, chosen), result := jax.new_ref(chosen), pages.group_size)
    return jax.freeze(result)


def _run(runs: Ref) -> Runs:
    return Runs(*(runs[lax.axis_index("run"), field] for field in range(len(Runs._fields))))


def _score(queries: jax.Array, pages: IndexedPages, tables: jax.Array, runs: jax.Array, chosen: jax.Array) -> jax.Array:
    """f32[runs, TOKENS, groups]. It takes the last turn's `chosen`, or XLA might keep every turn's scores at once."""
    (_, heads, width), (_, page_count, in_page, _), count = queries.shape, pages.index.shape, chosen.shape[1]
    out_type = jax.ShapeDtypeStruct((len(runs), TOKENS, _padded_groups(pages, tables)), jnp.float32)
    splits = min(pl.cdiv(BLOCKS, len(runs)), out_type.shape[2] // KEYS)

    def body(queries: Ref, index: Ref, layer: Ref, tables: Ref, runs: Ref, _chosen: Ref, scores: Ref) -> None:
        run, first, left, right = (
            _run(runs),
            lax.axis_index("split") * KEYS,
            direct.left_layout(),
            direct.right_layout(),
        )
        complete = lax.div(run.position + run.length, BLOCK // in_page)

        @pl.when((run.length > 0) & (complete > jnp.maximum(count, first)))
        def _() -> None:
            tokens = run.start + jnp.minimum(iota((TOKENS,), 0, right.reduce(1)), run.length - 1)
            own, first_page = (
                [gather(queries, tokens * heads + head, right) for head in range(heads)],
                layer[0] * page_count,
            )

            @pl.loop(first, complete, step=splits * KEYS)
            def _(start: jax.Array) -> None:
                group = jnp.minimum(start + iota((KEYS,), 0, left.reduce(1)), complete - 1)
                page = first_page + gather(tables.at[run.row], lax.div(group, in_page), left.reduce(1))
                keys = gather(index, page * in_page + lax.rem(group, in_page), left)
                total = functools.reduce(lax.add, [jnp.maximum(direct.times_transposed(keys, q), 0) for q in own])
                store_transposed(scores.at[lax.axis_index("run"), :, pl.ds(start, KEYS)], total)

    kernel = launching.launch("index_scores", body, {"split": splits, "run": len(runs)}, out_type)
    return kernel(queries.reshape(-1, width), pages.index.reshape(-1, width), pages.layer, tables, runs, chosen)


def _choose(runs: jax.Array, scores: jax.Array, chosen: Ref, group_size: int) -> None:
    count, layout = chosen.shape[1], thread_runs(BINS // THREADS)

    def choose(scores: Ref, complete: jax.Array, histogram: Ref, found: Ref, totals: Ref) -> None:
        def ranks(start: jax.Array, length: int, layout: Any) -> jax.Array:
            """Integers that are least for the best scores. No score is negative, so their bits sort as they do."""
            bits = lax.bitcast_convert_type(load(scores.at[pl.ds(start, length)], layout), jnp.int32)
            return jnp.where(iota((length,), 0, layout) < complete - start, (bits & WORST) ^ WORST, WORST)

        def narrow(step: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            """All ranks below `floor` are chosen, and `wanted` more."""
            (floor, wanted), shift, bins, apart = (
                carry,
                20 - 10 * step,
                iota((BINS,), 0, layout),
                column_layout(4).reduce(0),
            )
            histogram[...] = 0 * bins
            synchronise()

            @pl.loop(0, complete, step=COUNTED)
            def _(start: jax.Array) -> None:
                add_into(histogram, (ranks(start, COUNTED, apart) - floor) >> shift, 1, apart)

            synchronise()
            before, _ = sums_before(load(histogram, layout), totals)
            last = jnp.where(before < wanted, before * BINS + bins, 0).max()
            return floor + (lax.rem(last, BINS) << shift), wanted - lax.div(last, BINS)

        edge, ties = lax.fori_loop(0, 3, narrow, (jnp.int32(0), jnp.int32(count)))

        def place(step: jax.Array, seen: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            """One sum counts both the better groups, in its lower half, and those that tie at the edge."""
            rank = ranks(step * BINS, BINS, layout)
            before, total = sums_before(jnp.where(rank < edge, 1, jnp.where(rank == edge, 1 << 16, 0 * rank)), totals)
            better, tied = seen[0] + (before & 0xFFFF), seen[1] + (before >> 16)
            is_chosen = (rank < edge) | ((rank == edge) & (tied < ties))
            places = jnp.where(is_chosen, better + jnp.minimum(tied, ties), -1)
            scatter(found, places, step * BINS + iota((BINS,), 0, layout), layout)
            return seen[0] + (total & 0xFFFF), seen[1] + (total >> 16)

        lax.fori_loop(0, lax.div(complete + BINS - 1, BINS), place, (jnp.int32(0), jnp.int32(0)))
        synchronise()

    def body(runs: Ref, scores: Ref, chosen: Ref, histogram: Ref, found: Ref, totals: Ref) -> None:
        run, query = _run(runs), lax.axis_index("query")
        complete = lax.div(run.position + query + 1, group_size)

        @pl.when((query < run.length) & (complete > count))
        def _() -> None:
            choose(scores.at[lax.axis_index("run"), query], complete, histogram, found, totals)
            chosen[run.start + query] = load(found, column_layout().reduce(0))

    launching.kernel(
        body,
        brief=True,
        scratch_types=[plgpu.SMEM((length,), jnp.int32) for length in (BINS, count, WARPS)],
        grid=(len(runs), TOKENS),
        grid_names=("run", "query"),
        kernel_name="choose_groups",
        compiler_params=launching.compiler_params(unsafe_no_auto_barriers=True),
    )(runs, scores, chosen)
