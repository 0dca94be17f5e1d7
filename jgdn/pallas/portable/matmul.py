"""A multi-stage mixed-input GEMM with split-K, for every linear layer and expert, and a weight in any format.

Grid: (splits × tiles of 64 or 128 weight rows × tiles of tokens), flattened. One warpgroup. Weights are the left
operand, so a few tokens waste little of the tensor cores, and are dequantised in registers. Shared memory: two to four
stages of tokens, weights and scales, filled by `cp.async`. Each wait for a stage is the only barrier.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.sizes import GROUP, round_up
from jgdn.pallas.cards import SHARED_BYTES, processors
from jgdn.pallas.common import mma
from jgdn.pallas.common.formats import Format, Stream, scaled, stream_of
from jgdn.pallas.common.groups import sigmoid
from jgdn.pallas.common.launching import launch
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import TILE, copy_tiles, store_transposed, take
from jgdn.pallas.common.tilings import MEMORY_BOUND
from jgdn.pallas.portable.pipeline import Copy, pipeline, start_small
from jgdn.pallas.weights import Dense

MOST = 96  # tokens whose totals for 128 rows fit the registers with room to spare


class Tiling(NamedTuple):
    halves: int  # of 64 weight rows
    tokens: int
    span: int  # inner columns in a step
    stages: int
    split: int  # split-K: so many pieces of the inner dimension each give a partial sum


def _tiling(
    stream: Stream, form: Format, rows: int, tokens: int, tile: int | None, gated: bool, most_split: int
) -> Tiling:
    depth, value_bytes = stream.values.shape[1] * form.density, stream.values.dtype.itemsize / form.density
    weight_bytes = value_bytes + sum(line.dtype.itemsize for line in stream.lines) / form.group
    # A grouped weight's step cannot be halved, so with 8 bits and many scales two stages leave room for fewer tokens.
    lines_bytes = sum(round_up(2 * GROUP * GROUP // form.group * line.dtype.itemsize, 1024) for line in stream.lines)
    has_room = not stream.lines or 2 * GROUP * GROUP * (value_bytes + 2) + lines_bytes <= SHARED_BYTES
    most = MEMORY_BOUND if form.least_span > GROUP else GROUP if tokens > 4 * MOST and has_room else MOST
    tile = tile or round_up(pl.cdiv(tokens, pl.cdiv(tokens, most)), 8)
    halves = 2 if gated or (tile > MEMORY_BOUND and rows % (2 * TILE) == 0) else 1
    span = 2 * GROUP if tile <= MEMORY_BOUND and weight_bytes < 1 and depth % (2 * GROUP) == 0 else form.least_span
    stage = int(span * (halves * TILE * weight_bytes + 2 * tile))
    if 2 * stage > SHARED_BYTES:  # only dense weights are so large
        span, stage = span // 2, stage // 2
    blocks = rows // (halves * TILE) * pl.cdiv(tokens, tile)
    split = max(1, min(most_split, 2 * processors() // blocks, depth // (8 * span)))
    return Tiling(halves, tile, span, min(4, max(2, SHARED_BYTES // 2 // stage)), split)


@dataclass(frozen=True)
class _Matmul:
    form: Format
    tiling: Tiling
    tokens: int
    rows: int  # of one expert
    gated: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.tiling.split, self.tokens, self.rows // 2 if self.gated else self.rows

    @property
    def grid(self) -> tuple[int, int, int]:
        """Neighbouring blocks share their weights, which then come from the L2 cache."""
        t = self.tiling
        return t.split, pl.cdiv(self.rows, t.halves * TILE), pl.cdiv(self.tokens, t.tokens)

    @property
    def blocks(self) -> int:
        return self.grid[0] * self.grid[1] * self.grid[2]

    def run(self, block: jax.Array, x: Any, stream: Stream, out: Any, expert: Any = 0) -> None:
        t, form, (_, row_tiles, token_tiles) = self.tiling, self.form, self.grid
        rest, token_tile = lax.div(block, token_tiles), lax.rem(block, token_tiles)
        k_split, height = lax.div(rest, row_tiles), TILE * (1 if self.gated else t.halves)
        # The last tile along an axis overlaps its neighbour rather than cross the edge.
        row = jnp.minimum(lax.rem(rest, row_tiles) * height, self.shape[2] - height)
        mine = pl.ds(jnp.minimum(token_tile * t.tokens, self.tokens - t.tokens), t.tokens)
        starts = [row + half * (self.rows // 2 if self.gated else TILE) for half in range(t.halves)]
        steps, stored, lines = x.shape[1] // t.span, t.span // form.density, t.span // form.group
        first, end = (lax.div((k_split + i) * steps, t.split) for i in range(2))

        def multiply(x_ring: Any, w_ring: Any, line_rings: list[Any]) -> jax.Array:
            def copies(step: Any, stage: Any) -> list[Copy]:
                step, found = first + step, []
                for half, start in enumerate(starts):
                    for source, ring in zip(stream.lines, line_rings, strict=True):
                        own = pl.ds((expert * steps + step) * lines, lines), pl.ds(start, TILE)
                        start_small(source.at[own], ring.at[stage, half])
                    own = pl.ds(expert * self.rows + start, TILE), pl.ds(step * stored, stored)
                    found.append((stream.values.at[own], w_ring.at[stage, half]))
                return [*found, (x.at[mine, pl.ds(step * t.span, t.span)], x_ring.at[stage])]

            def widened(step: Any, stage: Any, half: int) -> jax.Array:
                small = [ring.at[stage, half] for ring in line_rings]
                if stream.blocks is not None:
                    block_row = lax.div(expert * self.rows + starts[half], GROUP)
                    small = [stream.blocks.at[block_row, pl.ds((first + step) * lines, lines)]]
                return form.widen(w_ring.at[stage, half], *small)

            def add(step: Any, stage: Any, total: jax.Array) -> jax.Array:
                halves = [widened(step, stage, half) for half in range(t.halves)]
                weights = halves[0] if t.halves == 1 else lax.concatenate(halves, 0)
                return mma.plus_matmul(total, weights, x_ring.at[stage], transposed=True)

            zeros = mma.zeros(t.halves * TILE, t.tokens)
            return pipeline(end - first, t.stages, copies, add, zeros, copies_a_step=t.halves + 1)

        total = pl.run_scoped(
            multiply,
            copy_tiles(t.stages, t.tokens, t.span),
            copy_tiles(t.stages, t.halves, TILE, stored, dtype=stream.values.dtype),
            [plgpu.SMEM((t.stages, t.halves, lines, TILE), line.dtype) for line in stream.lines],
        )
        results = [take(total, half * TILE, TILE) for half in range(t.halves)]
        if stream.factor is not None:
            results = [
                scaled(y, stream.factor.at[expert, pl.ds(start, TILE)])
                for y, start in zip(results, starts, strict=True)
            ]
        if self.gated:
            results = [results[0] * sigmoid(results[0]) * results[1]]
        for start, y in zip(starts, results, strict=False):
            store_transposed(out.at[k_split, mine, pl.ds(start, TILE)], y)


def matmul(
    x: jax.Array,
    w: Any,
    *,
    dtype: Any = jnp.bfloat16,
    gated: bool = False,
    most_split: int = 1,
    split: int | None = None,
    owners: jax.Array | None = None,
    length: jax.Array | None = None,
) -> jax.Array:
    """Partial sums [splits, T, N] of x wᵀ. If `gated`, silu of the first half of those columns times the second.

    Split-K is `split` ways, or else as many as suit the card, up to `most_split`.

    With `owners` i32[tiles], `w` has experts, and each equal tile of the tokens goes to its owner. One whose owner is
    negative is left unset, as is one that lies past `length` i32[1].
    """
    stream, form = stream_of(w)
    rows, tile = (len(stream.values), None) if owners is None else (w.shape[-2], len(x) // len(owners))
    tiling = _tiling(stream, form, rows, len(x), tile, gated, most_split)
    work = _Matmul(form, tiling._replace(split=split or tiling.split), len(x), rows, gated)

    def body(x: Any, stream: Stream, owners: Any, length: Any, out: Any) -> None:
        block = lax.axis_index("block")
        tile = lax.rem(block, work.grid[2])
        expert = 0 if owners is None else owners[tile]
        is_live = expert >= 0 if length is None else tile * tiling.tokens < length[0]
        pl.when(is_live)(lambda: work.run(block, x, stream, out, expert))

    out_type = jax.ShapeDtypeStruct(work.shape, dtype)
    return launch("portable_matmul", body, {"block": work.blocks}, out_type)(x, stream, owners, length)


def matmul_pair(x: jax.Array, w: Any, small: Dense) -> tuple[jax.Array, jax.Array]:
    """x wᵀ and x smallᵀ in one launch, for few tokens. The second has so few blocks that each needs many stages."""
    (stream, form), (side_stream, side_form) = stream_of(w), stream_of(small)
    main = _Matmul(form, _tiling(stream, form, w.shape[0], len(x), None, False, 1), len(x), w.shape[0])
    stages = SHARED_BYTES // (2 * GROUP * (TILE + len(x)))
    side = _Matmul(side_form, Tiling(1, len(x), GROUP, stages, 1), len(x), small.shape[0])

    def body(x: Any, stream: Stream, side_stream: Stream, out: tuple[Any, Any]) -> None:
        block = lax.axis_index("block")
        lax.cond(
            block < side.blocks,
            lambda: side.run(block, x, side_stream, out[1]),
            lambda: main.run(block - side.blocks, x, stream, out[0]),
        )

    out_type = tuple(jax.ShapeDtypeStruct(work.shape, x.dtype) for work in (main, side))
    grid = {"block": main.blocks + side.blocks}
    first, second = launch("portable_matmul_pair", body, grid, out_type)(x, stream, side_stream)
    return first[0], second[0]
