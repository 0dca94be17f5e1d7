"""Each query's best groups, by radix select down a pyramid of maxima.

The best groups lie under the best maxima, ties included. So each level of the pyramid chooses only among the children
of those that the level above chose, which fit in registers. The kernel that scores stores the first maxima.

Grid: (runs, their queries). One warpgroup. Shared memory: the choice so far, and a histogram for each byte of the last
score that is chosen, with a barrier after each is counted. A prefix sum gives the chosen their places, in order.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jgdn.common.sizes import round_up
from jgdn.jax_internals import from_registers
from jgdn.pallas.common import launching
from jgdn.pallas.common.groups import Ref
from jgdn.pallas.common.indexed import count_into, gather, lane_runs, scatter, sums_before, sums_in_warp, thread_rows
from jgdn.pallas.common.mma import synchronise
from jgdn.pallas.common.mosaic import arith, inline, ir, mgpu, pl, plgpu, vector
from jgdn.pallas.common.registers import (
    THREADS,
    TILE,
    WARPS,
    column_layout,
    iota,
    lane_layout,
    load,
    spread,
    store_transposed,
)
from jgdn.pallas.rows import Runs

FAN_BITS = 3
FAN = 2**FAN_BITS  # children of a maximum
FEW = 2  # up to so many times the groups that are chosen, shorter code chooses
MAXIMA = 1024  # that are taken in a step
BINS = 256
WORST = 2**31 - 1


def level_starts(groups: int, count: int) -> list[int]:
    """Where each level of the pyramid starts in a query's line, the scores first, and where the last one ends."""
    starts = [0]
    while groups > FAN * count:
        starts.append(starts[-1] + round_up(groups, FAN * MAXIMA))
        groups = pl.cdiv(groups, FAN)
    return [*starts, starts[-1] + max(FAN * count, MAXIMA)]


def store_scores(scores: jax.Array, lines: Ref, start: jax.Array, starts: list[int], staging: Ref) -> None:
    """Stores f32[TILE groups, queries] from the tensor cores, and their maxima. `staging` is f32[queries, TILE + 4]."""
    # A thread has four neighbouring scores of a query, so two threads have a maximum's children.
    by_four = plgpu.Layout.TILED(plgpu.Tiling(((8, TILE), (2, TILE), (4,))), (-5,), (-3, -2), -1)
    by_pair = plgpu.Layout.TILED(plgpu.Tiling(((8, 8), (2, 8), (1,))), (-5,), (-3, -2, plgpu.Replicated(2)), -1)

    def emit(_: Any, x: Any) -> Any:
        def of_pair(four: Any) -> Any:
            own = vector.reduction(ir.F32Type.get(), vector.CombiningKind.MAXNUMF, four)
            both = arith.maxnumf(own, mgpu.utils.shfl_bfly(own, 1))
            return vector.broadcast(ir.VectorType.get((1,), both.type), both)

        return from_registers(np.vectorize(of_pair, otypes=[object])(x.registers), by_pair.to_mgpu())

    synchronise()
    store_transposed(staging.at[:, :TILE], scores)
    synchronise()
    lines[:, pl.ds(start, TILE)] = scores = load(staging.at[:, :TILE], by_four)
    if len(starts) > 2:
        result = plgpu.ShapeDtypeStruct((len(scores), TILE // FAN), jnp.float32, layout=by_pair)
        maxima = inline(emit, lambda x: x.reshape(len(x), -1, FAN).max(axis=2), by_four, result=result)(scores)
        lines[:, pl.ds(starts[1] + lax.div(start, FAN), TILE // FAN)] = maxima


def _build_level(line: Ref, below: int, start: int, length: jax.Array) -> None:
    """From the `length` values at `below`. Scores come with maxima, but the last may be of too many of them."""
    last, by_lane, by_parent = lax.div(length - 1, FAN), lane_layout(FAN), thread_rows(1, FAN)

    def take_maxima(first: jax.Array) -> None:
        own = below // FAN + first + iota((MAXIMA,), 0, by_parent.reduce(1))
        line[pl.ds(start + first, MAXIMA)] = gather(line, own, by_parent, FAN).max(axis=1)

    children = load(line.at[pl.ds(below + last * FAN, FAN)], by_lane)
    if below:
        pl.loop(0, last, step=MAXIMA)(take_maxima)
        synchronise()
    line[start + last] = jnp.where(iota((FAN,), 0, by_lane) < length - last * FAN, children, 0).max()
    synchronise()


def _select(ranks: jax.Array, layout: Any, histograms: Ref, totals: Ref) -> jax.Array:
    """Chooses as many of the least ranks as there are rows. Gives each its place among the chosen, or -1."""
    histograms[...] = 0 * iota(histograms.shape, 1, column_layout(2))
    synchronise()

    def narrow(carry: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        """All ranks below `edge` are chosen, and `wanted` more. Each step finds another byte of it."""
        (step, edge, wanted), by_lane = carry, lane_runs(BINS // 32)
        shift = 24 - 8 * step
        count_into(histograms.at[step], (ranks - edge) >> shift, layout)
        synchronise()
        before = sums_in_warp(load(histograms.at[step], by_lane), by_lane)
        last = jnp.where(before <= wanted, before * BINS + iota((BINS,), 0, by_lane), 0).max()
        return step + 1, edge + ((last & (BINS - 1)) << shift), wanted - lax.div(last, BINS)

    def count_before(counts: jax.Array) -> jax.Array:
        return sums_before(counts.astype(jnp.int32), layout, totals)[0]

    start = jnp.int32(0), jnp.int32(0), jnp.int32(len(ranks))
    _, edge, ties = lax.while_loop(lambda carry: (carry[0] < len(histograms)) & (carry[2] > 0), narrow, start)
    # Of those that tie at the edge, the first few move below it.
    ranks = lax.cond(ties > 0, lambda: jnp.where(count_before(ranks == edge) < ties, ranks - 1, ranks), lambda: ranks)
    unchosen = (edge - 1 - ranks) >> 31  # -1 or 0, since a thread has too few predicates for its ranks
    return count_before(1 + unchosen) | unchosen


def _select_children(width: int, line: Ref, start: Any, is_top: Any, length: jax.Array, shared: Any) -> None:
    """Replaces the chosen by the best of their children, `width` each, or at the top by the best of a level."""
    found, *scratch = shared
    layout, shape = thread_rows(len(found) // THREADS, width), (len(found), width)
    parents = jnp.where(is_top, iota(found.shape, 0, layout.reduce(1)), load(found, layout.reduce(1)))
    bits = lax.bitcast_convert_type(gather(line, lax.div(start, width) + parents, layout, width), jnp.int32)
    child, first = iota(shape, 1, layout), spread(parents * width, shape, 0, layout)
    # No score is negative, so their bits sort as they do. A rank is least for the best.
    ranks = jnp.where(child < length - first, (bits & WORST) ^ WORST, WORST)
    scatter(found, _select(ranks, layout, *scratch), first + child, layout)
    synchronise()


def best_groups(runs: jax.Array, scores: jax.Array, chosen: Ref, groups: int, group_size: int) -> None:
    """Fills `chosen` from the scores f32[runs, queries, end of the last level], which it overwrites."""
    count = chosen.shape[1]
    starts = level_starts(groups, count)[:-1]

    def descend(line: Ref, complete: jax.Array, shared: Any) -> None:
        def length(level: Any) -> jax.Array:
            return ((complete - 1) >> (FAN_BITS * level)) + 1

        top = jnp.int32(0)
        for level in range(len(starts) - 1):
            is_too_long = length(level) > FAN * count
            pl.when(is_too_long)(partial(_build_level, line, starts[level], starts[level + 1], length(level)))
            top += jnp.int32(is_too_long)

        @pl.loop(0, top + 1)
        def _(step: jax.Array) -> None:
            start = sum(jnp.where(top - step == level, start, 0) for level, start in enumerate(starts))
            _select_children(FAN, line, start, step == 0, length(top - step), shared)

    def body(runs: Ref, scores: Ref, chosen: Ref, *shared: Ref) -> None:
        run, query = Runs.at(runs, lax.axis_index("run")), lax.axis_index("query")
        complete, line = lax.div(run.position + query + 1, group_size), scores.at[lax.axis_index("run"), query]

        @pl.when((query < run.length) & (complete > count))
        def _() -> None:
            few = partial(_select_children, FEW, line, 0, True, complete, shared)
            lax.cond(complete <= FEW * count, few, partial(descend, line, complete, shared))
            chosen[run.start + query] = load(shared[0], column_layout().reduce(0))

    launching.kernel(
        body,
        brief=True,
        scratch_types=[plgpu.SMEM(shape, jnp.int32) for shape in [(count,), (4, BINS), (WARPS,)]],
        grid=scores.shape[:2],
        grid_names=("run", "query"),
        kernel_name="best_groups",
        compiler_params=launching.explicit_params(),
    )(runs, jax.new_ref(scores), chosen)
