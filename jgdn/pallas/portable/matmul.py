"""The product under every dense layer and expert, for a weight in any format.

A block of one warpgroup takes 64 or 128 weight rows and a tile of tokens. Weights are the left operand, so a few tokens
waste little of the tensor cores. They are widened to bfloat16 in registers, and never leave them in that form.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.pallas.cards import processors
from jgdn.pallas.hopper.groups import sigmoid
from jgdn.pallas.hopper.mosaic import pl, plgpu
from jgdn.pallas.hopper.registers import TILE, load, spread, store_transposed, take
from jgdn.pallas.portable import SHARED_BYTES, mma
from jgdn.pallas.portable.formats import Format, Stream, stream_of
from jgdn.pallas.portable.pipeline import Copy, compiler_params, pipeline, tiles
from jgdn.pallas.sizes import GROUP, round_up

FEW = 32  # tokens with which a product waits for memory, and is better off in more and smaller blocks
MOST = 96  # tokens whose totals for 128 rows fit the registers, beside the operands


class Tiling(NamedTuple):
    halves: int  # of 64 weight rows
    tokens: int
    span: int  # inner columns in a step
    stages: int
    split: int  # shares of the inner dimension, each giving a partial sum


def _tiling(
    stream: Stream, form: Format, rows: int, tokens: int, tile: int | None, gated: bool, most_split: int
) -> Tiling:
    most = MOST if form.least_span == GROUP else FEW
    tile = tile or round_up(pl.cdiv(tokens, pl.cdiv(tokens, most)), 8)
    halves = 2 if gated or (tile > FEW and rows % (2 * TILE) == 0) else 1
    depth, weight_bytes = stream.values.shape[1] * form.density, stream.values.dtype.itemsize / form.density
    span = 2 * GROUP if tile <= FEW and weight_bytes < 1 and depth % (2 * GROUP) == 0 else form.least_span
    stage = int(span * (halves * TILE * weight_bytes + 2 * tile))
    if 2 * stage > SHARED_BYTES:  # only dense weights are so large, and they have no groups to keep whole
        span, stage = span // 2, stage // 2
    blocks = rows // (halves * TILE) * pl.cdiv(tokens, tile)
    split = max(1, min(most_split, 2 * processors() // blocks, depth // (8 * span)))
    return Tiling(halves, tile, span, min(4, max(2, SHARED_BYTES // 2 // stage)), split)


def product(
    x: jax.Array,
    w: Any,
    *,
    dtype: Any = jnp.bfloat16,
    gated: bool = False,
    most_split: int = 1,
    split: int | None = None,
    owners: jax.Array | None = None,
) -> jax.Array:
    """Partial sums [shares, T, N] of x wᵀ. If `gated`, silu of the first half of those columns times the second.

    There are `split` shares, or else as many as suit the card, up to `most_split`.

    With `owners` i32[tiles], `w` has experts, and each equal tile of the tokens goes to its owner. One whose owner is
    negative is left unset.
    """
    (stream, form), (tokens, depth) = stream_of(w), x.shape
    rows = len(stream.values) if owners is None else w.shape[-2]
    t = _tiling(stream, form, rows, tokens, None if owners is None else tokens // len(owners), gated, most_split)
    t = t._replace(split=split or t.split)
    out_rows, stored_span = TILE * (1 if gated else t.halves), t.span // form.density

    def multiply(x: Any, stream: Stream, expert: Any, out: Any, x_ring: Any, w_ring: Any) -> None:
        share, row = lax.axis_index("share"), lax.axis_index("rows") * out_rows
        # The last tile of tokens overlaps its neighbour rather than cross the edge.
        mine = pl.ds(jnp.minimum(lax.axis_index("tokens") * t.tokens, tokens - t.tokens), t.tokens)
        starts = [row + half * (rows // 2 if gated else TILE) for half in range(t.halves)]
        first, end = (lax.div((share + i) * (depth // t.span), t.split) for i in range(2))

        def copies(step: Any, stage: Any) -> list[Copy]:
            stored = pl.ds((first + step) * stored_span, stored_span)
            weights = [stream.values.at[pl.ds(expert * rows + start, TILE), stored] for start in starts]
            tokens = x.at[mine, pl.ds((first + step) * t.span, t.span)]
            return [
                *((source, w_ring.at[stage, half]) for half, source in enumerate(weights)),
                (tokens, x_ring.at[stage]),
            ]

        def small(step: Any) -> list[Any]:
            return [
                form.fetch(stream.small, expert, start, jnp.minimum(first + step, end - 1), t.span) for start in starts
            ]

        def add(step: Any, stage: Any, carry: tuple[jax.Array, list[Any]]) -> tuple[jax.Array, list[Any]]:
            (total, own), following = carry, small(step + 1)
            halves = [form.widen(w_ring.at[stage, half], own[half]) for half in range(t.halves)]
            weights = halves[0] if t.halves == 1 else lax.concatenate(halves, 0)
            return mma.plus_product(total, weights, x_ring.at[stage], transposed=True), following

        start = mma.zeros(t.halves * TILE, t.tokens), small(0)
        total, _ = pipeline(end - first, t.stages, copies, add, start, copies_a_step=t.halves + 1)
        results, layout = [take(total, half * TILE, TILE) for half in range(t.halves)], plgpu.Layout.WGMMA
        if stream.factor is not None:
            factors = [load(stream.factor.at[expert, pl.ds(start, TILE)], layout.reduce(1)) for start in starts]
            results = [y * spread(factor, y.shape, 0, layout) for y, factor in zip(results, factors, strict=True)]
        if gated:
            results = [results[0] * sigmoid(results[0]) * results[1]]
        for start_row, y in zip(starts, results, strict=False):
            store_transposed(out.at[share, mine, pl.ds(start_row, TILE)], y)

    def body(x: Any, stream: Stream, owners: Any, *rest: Any) -> None:
        if owners is None:
            return multiply(x, stream, 0, *rest)
        expert = owners[lax.axis_index("tokens")]
        pl.when(expert >= 0)(lambda: multiply(x, stream, expert, *rest))

    width = rows // 2 if gated else rows
    return plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((t.split, tokens, width), dtype),
        scratch_types=(
            tiles(t.stages, t.tokens, t.span),
            tiles(t.stages, t.halves, TILE, stored_span, dtype=stream.values.dtype),
        ),
        # Neighbouring blocks share their weights, which then come from the L2 cache.
        grid=(t.split, width // out_rows, pl.cdiv(tokens, t.tokens)),
        grid_names=("share", "rows", "tokens"),
        kernel_name="portable_product",
        compiler_params=compiler_params(),
    )(x, stream, owners)
