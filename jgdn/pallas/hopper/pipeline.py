"""The main loop of every GEMM on Hopper: TMA loads into a ring of stages, and `wgmma` with block scales.

The tensor cores multiply one group of 128 inner columns at a time. The result is scaled by that group's weight scale
and token scales and added to a float32 total in registers. The caller's epilogue writes the total out.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.sizes import GROUP
from jgdn.pallas.activation import SCALE_RUN
from jgdn.pallas.common.groups import Ref
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import fence_code, lane_layout, load, spread, swizzled
from jgdn.pallas.hopper.cache_hint import read_once
from jgdn.pallas.hopper.wgmma import start_matmul

ROWS = 64  # of one wgmma's left operand
SWIZZLE = 128  # bytes in a row of a shared-memory tile
TOKEN_RUN = 8  # a tile's tokens are a multiple of it


@dataclasses.dataclass(frozen=True)
class Tiling:
    rows: int  # weight rows of a tile, in each part (gate and up are two parts)
    tokens: int
    stages: int
    depth: int = 1  # groups of inner columns in a stage
    split: int = 1  # split-K: so many pieces of the inner dimension each give a partial sum
    batch: int = 1  # matmuls issued before the first is awaited
    blocks: int = 0  # persistent ones, each of a producer and two consumers; 0 gives each tile one warpgroup
    tokens_left: bool = False  # the two consumers divide the tile by tokens, not by weight rows
    whole: int = 0  # so many leading tiles of rows are not split
    computed_weights: bool = False  # the same program makes or chooses them, so they are awaited too
    halves: bool = False  # an expert's tile that is at most half full is multiplied at half its size; not if gated
    together: int = 1  # each piece of a split is a multiple of so many steps
    scales_sums: bool = False  # grouped weights are multiplied as levels, and each group's sums are scaled

    @property
    def warpgroups(self) -> int:
        """The consumers."""
        return 2 if self.blocks else 1


class Operands(NamedTuple):
    w: Ref  # [parts * N, K], or a `Grouped` of that shape
    x: Ref  # [T, K]
    w_scale: Ref = None  # f32[parts * N / GROUP, K / GROUP]
    x_scale: Ref = None  # f32[K / GROUP, T + SCALE_RUN]
    routed: Any = None  # for tokens sorted by expert, the routed experts' `Weight`; `w` is then the shared expert's
    tiles: Any = None  # and the `Tiles` that say whose the tokens are
    length: Ref = None  # as in `Activation`


class Place(NamedTuple):
    """Where a tile starts. The last tile along an axis overlaps its neighbour rather than cross the edge, and both
    write the same bits there."""

    row: Any
    token: Any
    k_split: Any  # a plain 0 where the tile is not split
    expert: Any = None
    runs: Any = None  # of TOKEN_RUN tokens that are this expert's. The tile's other tokens are not written


def load_scales(row: Ref) -> jax.Array:
    """One alone comes as a scalar, since a vector of one cannot be stored."""
    return load(row, lane_layout(row.shape[0])) if row.shape[0] > 1 else row[0]


def tile_count(tiling: Tiling, tokens: Any, rows: int) -> Any:
    return pl.cdiv(tokens, tiling.tokens) * (tiling.whole + (pl.cdiv(rows, tiling.rows) - tiling.whole) * tiling.split)


def block_count(tiling: Tiling, tokens: int, rows: int) -> int:
    return tiling.blocks or tile_count(tiling, tokens, rows)


@dataclasses.dataclass
class Pipeline:
    """One block's ring of stages, and how it is filled and multiplied."""

    tiling: Tiling
    parts: int
    source: Operands
    ring: Operands  # the same in shared memory, with a leading axis of stages; `w_scale` has one of tiles
    full: Ref
    empty: Ref
    tokens: Any  # that are to be multiplied: a plain integer, unless only the running kernel knows it

    @staticmethod
    def scratch(t: Tiling, source: Operands, parts: int) -> tuple[Operands, int]:
        """The ring, and how many copies fill a stage."""
        span, groups = t.depth * SWIZZLE // source.w.dtype.itemsize, source.w.shape[1] // GROUP
        w, x = (
            swizzled((t.stages, parts, t.rows, span), source.w.dtype),
            swizzled((t.stages, t.tokens, span), source.x.dtype),
        )
        if source.w_scale is None:
            return Operands(w, x), parts + 1
        # The producer warpgroup can be ahead by the whole ring and one step.
        tiles = 2 + pl.cdiv(t.stages * span, source.w.shape[1]) if t.blocks else 1
        w_scale = plgpu.SMEM((tiles, parts, pl.cdiv(t.rows, GROUP), groups), jnp.float32)
        x_scale = plgpu.SMEM((t.stages, t.depth, pl.cdiv(t.tokens, SCALE_RUN) * SCALE_RUN), jnp.float32)
        return Operands(w, x, w_scale, x_scale), parts + 2

    @property
    def group(self) -> int:
        return SWIZZLE // self.source.w.dtype.itemsize

    @property
    def span(self) -> int:
        """Inner columns in a stage."""
        return self.tiling.depth * self.group

    @property
    def together(self) -> int:
        """A split is a multiple of so many steps."""
        return self.tiling.together

    @property
    def part_rows(self) -> int:
        return self.source.w.shape[0] // self.parts

    @property
    def tile_rows(self) -> int:
        """A weight with fewer rows than a tile fills only its top. The rest of the totals then mean nothing."""
        return min(self.tiling.rows, self.part_rows)

    @property
    def reads_weights_once(self) -> bool:
        return bool(self.tiling.tokens == self.source.x.shape[0])

    @property
    def first_stages(self) -> int:
        """Those that a block's first tile fills."""
        return min(self.tiling.stages, self.source.w.shape[1] // self.span)

    def fitted(self, at: Place, use: Callable[["Pipeline"], None]) -> None:
        """Hands `use` the pipeline that multiplies this tile."""
        use(self)

    def tile_count(self) -> Any:
        return tile_count(self.tiling, self.tokens, self.part_rows)

    def place(self, tile: jax.Array) -> Place:
        t, across = self.tiling, pl.cdiv(self.tokens, self.tiling.tokens)
        rest, token = lax.div(tile, across), lax.rem(tile, across)
        whole = jnp.minimum(rest, t.whole) if t.whole else 0
        k_split = lax.rem(rest - whole, t.split) if t.split > 1 else 0
        row = jnp.minimum((whole + lax.div(rest - whole, t.split)) * t.rows, self.part_rows - self.tile_rows)
        return Place(row, jnp.minimum(token * t.tokens, self.source.x.shape[0] - t.tokens), k_split)

    def steps(self, at: Place) -> tuple[Any, Any]:
        """The first step of a tile's split, and how many it takes."""
        t, steps = self.tiling, self.source.w.shape[1] // self.span
        if t.split == 1:
            return 0, steps
        first, end = (lax.div((at.k_split + i) * (steps // self.together), t.split) * self.together for i in range(2))
        return first, jnp.where(at.row < t.whole * t.rows, steps, end - first) if t.whole else end - first

    def weight_scales(self, at: Place, block_row: jax.Array) -> jax.Array:
        return load_scales(self.source.w_scale.at[block_row])

    @contextlib.contextmanager
    def fetching_weight_scales(self, at: Place, turn: Any) -> Iterator[None]:
        """They are asked for first and stored last, so that what runs in between does not wait for them."""
        loaded = {}
        if self.source.w_scale is not None:
            for part, i in itertools.product(range(self.parts), range(pl.cdiv(self.tiling.rows, GROUP))):
                loaded[part, i] = self.weight_scales(at, lax.div(part * self.part_rows + at.row, GROUP) + i)
        yield
        for block, scales in loaded.items():
            self.ring.w_scale[lax.rem(turn, self.ring.w_scale.shape[0]), *block, ... if scales.ndim else 0] = scales

    def fetch_weights(self, at: Place, step: Any, stage: Any) -> None:
        self.fetch_from(self.source.w, at, step, stage)

    def fetch_from(self, w: Ref, at: Place, step: Any, stage: Any) -> None:
        for part in range(self.parts):
            rows, columns = pl.ds(part * self.part_rows + at.row, self.tile_rows), pl.ds(step * self.span, self.span)
            target = self.ring.w.at[stage, part, : self.tile_rows]
            plgpu.copy_gmem_to_smem(w.at[rows, columns], target, self.full.at[stage])
            if self.reads_weights_once:
                read_once()

    def fetch_tokens(self, at: Place, step: Any, stage: Any) -> None:
        t, full = self.tiling, self.full.at[stage]
        x = self.source.x.at[pl.ds(at.token, t.tokens), pl.ds(step * self.span, self.span)]
        plgpu.copy_gmem_to_smem(x, self.ring.x.at[stage, : t.tokens], full)
        if self.source.x_scale is not None:
            scales = self.source.x_scale.at[pl.ds(step * t.depth, t.depth), pl.ds(at.token, self.ring.x_scale.shape[2])]
            plgpu.copy_gmem_to_smem(scales, self.ring.x_scale.at[stage], full)

    def pieces(self) -> list[tuple[int, int]]:
        """(part, weight row) of each of a warpgroup's totals."""
        t = self.tiling
        rows = range(0, t.rows, GROUP) if t.tokens_left else range(0, t.rows // t.warpgroups, ROWS)
        return [(part, row) for part in range(self.parts) for row in rows]

    def multiply(self, totals: list[jax.Array], stage: Any, step: Any, turn: Any, warpgroup: Any) -> list[jax.Array]:
        t, ring, shape, layout = self.tiling, self.ring, totals[0].shape, plgpu.Layout.WGMMA
        if t.tokens_left:
            first_row, rows, tokens, axis = 0, GROUP, pl.ds(warpgroup * ROWS, ROWS), 0
        else:
            first_row, rows, tokens, axis = warpgroup * (t.rows // t.warpgroups), ROWS, pl.ds(0, t.tokens), 1
        pieces = self.pieces()

        def block(group: int, piece: int) -> tuple[int, int, int]:
            """Of the weights, which has one scale."""
            return group, pieces[piece][0], pieces[piece][1] // GROUP * GROUP

        @functools.cache
        def token_scales(group: int) -> jax.Array:
            return plgpu.load(ring.x_scale.at[stage, group, tokens], layout=layout.reduce(1 - axis), optimized=False)

        def scales(group: int, part: int, row: int) -> jax.Array:
            line = lax.rem(turn, ring.w_scale.shape[0]), part, lax.div(first_row + row, GROUP)
            return token_scales(group) * ring.w_scale[*line, step * t.depth + group]

        def add_matmuls(batch: list[tuple[int, int]], *accs: Ref) -> list[jax.Array]:
            for (group, piece), acc in zip(batch, accs, strict=True):
                (part, row), columns = pieces[piece], pl.ds(group * self.group, self.group)
                w, x = ring.w.at[stage, part, pl.ds(first_row + row, rows), columns], ring.x.at[stage, tokens, columns]
                left, right = (x, w) if t.tokens_left else (w, x)
                start_matmul(acc, left, right.transpose((1, 0)))
            sums = list(totals)
            for i, (group, piece) in enumerate(batch):
                result = plgpu.wgmma_accumulator_load(accs[i], wait_n=len(batch) - 1 - i)
                sums[piece] += result * spread(known[block(group, piece)], shape, axis, layout) if known else result
                sums[piece] = lax.optimization_barrier(sums[piece])  # or every matmul is kept until the end
            return sums

        work = [(group, piece) for group in range(t.depth) for piece in range(len(pieces))]
        known: dict[tuple[int, int, int], jax.Array] = {}
        for start in range(0, len(work), t.batch):
            batch = work[start : start + t.batch]
            keys = dict.fromkeys(itertools.starmap(block, batch))
            if ring.x_scale is not None:
                known |= {key: scales(*key) for key in keys if key not in known}
            totals = pl.run_scoped(functools.partial(add_matmuls, batch), *[plgpu.ACC(shape)] * len(batch))
            if start + t.batch < len(work):
                fence_code()  # or the next matmul would start before this one is added up
        return totals

    def total(self, at: Place, turn: Any, done: Any, warpgroup: Any, release: Callable[[Any, Any], None]) -> Any:
        """One tile, after `done` steps of others. `release(i, stage)` is called as each stage is used up."""
        t, (first, steps) = self.tiling, self.steps(at)

        def step(i: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
            stage = lax.rem(done + i, t.stages)
            plgpu.barrier_wait(self.full.at[stage])
            totals = self.multiply(totals, stage, first + i, turn, warpgroup)
            release(i, stage)
            return totals

        shape = (ROWS, GROUP if t.tokens_left else t.tokens)
        zeros = [plgpu.layout_cast(jnp.zeros(shape, jnp.float32), plgpu.Layout.WGMMA) for _ in self.pieces()]
        return lax.fori_loop(0, steps, step, zeros)
