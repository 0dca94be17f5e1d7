"""Grouped FP8 GEMMs for experts that have many tokens each, warp-specialised and persistent.

Grid: (SMs). A tile is 128 of an expert's tokens by two blocks of 128 weight rows. The tokens are the left operand, and
each of a `Ring`'s consumers has 64 of them, or sits the tile out. The first matmul's producer gathers its tokens, so
they are never copied to their experts' rows. Shared memory: the ring, and a staging tile for each consumer.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.sizes import GROUP
from jgdn.pallas.activation import SCALE_RUN
from jgdn.pallas.common import launching
from jgdn.pallas.common.expert_routing import Tokens
from jgdn.pallas.common.expert_sort import Sorted, Tiles
from jgdn.pallas.common.groups import Ref, round_rows, sigmoid
from jgdn.pallas.common.mma import zeros
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import TILE, f32, fence_code, iota, lane_layout, load, per_row, swizzled
from jgdn.pallas.hopper import PROCESSORS
from jgdn.pallas.hopper.expert_pipeline import Weights, with_matrix
from jgdn.pallas.hopper.gather import gather_group, rows_layout, show_gathered
from jgdn.pallas.hopper.pipeline import TOKEN_RUN
from jgdn.pallas.hopper.ring import CONSUMERS, Ring, launch, own_rows, specialise
from jgdn.pallas.hopper.wgmma import times_transposed
from jgdn.pallas.weights import FP8, Experts

TOKENS = CONSUMERS * TILE  # of a tile
RUNS = TILE // TOKEN_RUN  # that one consumer has
PARTS, STAGES = 2, 4


class Place(NamedTuple):
    expert: Any
    start: Any  # the first run of rows
    runs: Any
    column: Any  # which of the expert's tiles of weights


Epilogue = Callable[[list[jax.Array], Any, Any, Any], None]  # (a consumer's totals, its rows, their runs, the column)


class Source(NamedTuple):
    x: Tokens
    tiles: Tiles
    weights: Weights
    origin: Any = None  # if x is not sorted, the token of each row


@dataclasses.dataclass
class _Block:
    source: Source
    ring: Ring  # of weights, tokens and the tokens' scales

    @property
    def across(self) -> int:
        return self.source.weights[1].w.shape[0] // (PARTS * GROUP)

    @property
    def steps(self) -> int:
        return self.source.weights[1].w.shape[1] // GROUP

    def turns(self) -> jax.Array:
        return lax.div(self.source.tiles.used[0] * self.across - lax.axis_index("block") + PROCESSORS - 1, PROCESSORS)

    def place(self, turn: Any) -> Place:
        """It is loaded a turn early, so past the last it is any."""
        tile, tiles = lax.axis_index("block") + turn * PROCESSORS, self.source.tiles
        i = lax.min(lax.div(tile, self.across), tiles.owner.shape[0] - 1)
        return Place(tiles.owner[i], tiles.start[i], tiles.runs[i], lax.rem(tile, self.across))

    def block_rows(self, at: Place) -> list[jax.Array]:
        """One in each half of the weights, which may be the gate and up."""
        return [at.column + part * self.across for part in range(PARTS)]

    def weight_scales(self, at: Place, step: Any) -> list[jax.Array]:
        routed, shared = (weight.scale for weight in self.source.weights)
        return lax.cond(
            at.expert < routed.shape[0],
            lambda: [routed[lax.max(at.expert, 0), row, step] for row in self.block_rows(at)],
            lambda: [shared[row, step] for row in self.block_rows(at)],
        )

    def fetch_weights(self, at: Place, step: jax.Array, done: jax.Array) -> None:
        def fetch_from(w: Ref) -> None:
            for part, row in enumerate(self.block_rows(at)):
                block = w.at[pl.ds(row * GROUP, GROUP), pl.ds(step * GROUP, GROUP)]
                plgpu.copy_gmem_to_smem(block, self.ring.stage(done)[0].at[part], self.ring.filled(done))

        with_matrix(self.source.weights[0].w, self.source.weights[1].w, at.expert, fetch_from)

    def copy_tile(self, turn: jax.Array, at: Place) -> None:
        @pl.loop(0, self.steps)
        def _(step: jax.Array) -> None:
            self.ring.claim(done := turn * self.steps + step)
            plgpu.commit_smem()  # the scales were read by ordinary loads
            self.fetch_weights(at, step, done)
            (_, values, scales), filled, first = self.ring.stage(done), self.ring.filled(done), at.start * TOKEN_RUN

            def copy(size: int) -> None:
                rows = self.source.x.values.at[pl.ds(first, size), pl.ds(step * GROUP, GROUP)]
                plgpu.copy_gmem_to_smem(rows, values.at[:size], filled)

            lax.cond(at.runs > RUNS, lambda: copy(TOKENS), lambda: copy(TILE))
            plgpu.copy_gmem_to_smem(self.source.x.scale.at[step, pl.ds(first, TOKENS)], scales, filled)

    def gather_tile(self, turn: jax.Array, at: Place) -> None:
        tokens = load(self.source.origin.at[pl.ds(at.start * TOKEN_RUN, TOKENS)], rows_layout())
        is_own = iota((TOKENS,), 0, rows_layout()) < at.runs * TOKEN_RUN
        is_token = tokens < self.source.x.values.shape[0]  # a run's spare rows hold anything
        tokens = jnp.where(is_own & is_token, tokens, -1)

        @pl.loop(0, self.steps)
        def _(step: jax.Array) -> None:
            self.ring.claim(done := turn * self.steps + step)
            self.fetch_weights(at, step, done)
            gather_group(self.source.x, step, tokens, Tokens(*self.ring.stage(done)[1:]), self.ring.filled(done))

    def produce(self) -> None:
        launching.await_inputs()
        launching.let_next_start()

        def fetch(turn: jax.Array, at: Place) -> Place:
            following = self.place(turn + 1)
            (self.copy_tile if self.source.origin is None else self.gather_tile)(turn, at)
            return following

        lax.fori_loop(0, turns := self.turns(), fetch, self.place(0))
        self.ring.drain(turns * self.steps)

    def multiply(self, turn: jax.Array, at: Place, first_scales: list[jax.Array]) -> list[jax.Array]:
        def add(step: jax.Array, carry: tuple[list[jax.Array], ...]) -> tuple[list[jax.Array], ...]:
            w, x, scales = self.ring.take(done := turn * self.steps + step)
            if self.source.origin is not None:
                show_gathered()
            (totals, own), following = carry, self.weight_scales(at, lax.min(step + 1, self.steps - 1))
            token_scales, sums = load(scales.at[own_rows()], plgpu.Layout.WGMMA.reduce(1)), []
            for part, total in enumerate(totals):
                product = times_transposed(x.at[own_rows()], w.at[part])
                if part == PARTS - 1:
                    self.ring.release(done)
                sums.append(lax.optimization_barrier(total + product * per_row(token_scales * own[part], GROUP)))
                if part < PARTS - 1:
                    fence_code()  # or the next matmul would start before this one is added up
            return sums, following

        return lax.fori_loop(0, self.steps, add, ([zeros(TILE, GROUP)] * PARTS, first_scales))[0]

    def consume(self, epilogue: Epilogue) -> None:
        """A tile's first scales may come from memory, so they are asked for before the last tile's epilogue."""

        def serve(turn: jax.Array, carry: tuple[Place, list[jax.Array]]) -> tuple[Place, list[jax.Array]]:
            (at, first_scales), following = carry, self.place(turn + 1)
            runs = at.runs - lax.axis_index("warpgroup") * RUNS

            def work() -> list[jax.Array]:
                totals, scales = self.multiply(turn, at, first_scales), self.weight_scales(following, 0)
                epilogue(totals, pl.ds(at.start * TOKEN_RUN + own_rows().start, TILE), lax.min(runs, RUNS), at.column)
                return scales

            def sit_out() -> list[jax.Array]:
                @pl.loop(turn * self.steps, (turn + 1) * self.steps)
                def _(done: jax.Array) -> None:
                    self.ring.take(done)
                    self.ring.release(done)

                return self.weight_scales(following, 0)

            return following, lax.cond(runs > 0, work, sit_out)

        lax.fori_loop(0, self.turns(), serve, (at := self.place(0), self.weight_scales(at, 0)))


def _grouped(name: str, source: Source, epilogue: Callable[..., None], out_type: Any, *scratch: Any) -> Any:
    """`epilogue` takes the result and a consumer's scratch first."""

    def body(source: Source, out: Any, ring: Ring, *scratch: Ref) -> None:
        block, own = _Block(source, ring), (each.at[lax.axis_index("warpgroup")] for each in scratch)
        specialise(block.produce, lambda: block.consume(functools.partial(epilogue, out, *own)))

    tiles = (swizzled((STAGES, *shape, GROUP), FP8) for shape in [(PARTS, GROUP), (TOKENS,)])
    ring = Ring.of([*tiles, plgpu.SMEM((STAGES, TOKENS), jnp.float32)], PARTS + (2 if source.origin is None else 1))
    return launch(name, body, {"block": PROCESSORS}, out_type, ring, *scratch)(source)


def _write(x: jax.Array, staging: Ref, target: Ref, runs: jax.Array) -> None:
    """The rows past these runs are the next expert's."""

    def copy(rows: Any) -> None:
        plgpu.copy_smem_to_gmem(staging.at[rows], target.at[rows], commit_group=False)

    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    staging[...] = x.astype(staging.dtype)
    plgpu.commit_smem()
    lax.cond(
        runs == RUNS,
        lambda: copy(slice(None)),
        lambda: pl.loop(0, runs)(lambda run: copy(pl.ds(run * TOKEN_RUN, TOKEN_RUN))),
    )
    plgpu.commit_smem_to_gmem_group()


def _write_gated(out: Tokens, staging: Ref, scales: Ref, totals: Any, rows: Any, runs: Any, column: Any) -> None:
    gate, up = totals
    # Rounded as in `gated_matmul`, so that the bits are the same.
    hidden = f32((gate * sigmoid(gate) * up).astype(jnp.bfloat16))
    rounded, scale = round_rows(hidden, plgpu.Layout.WGMMA)
    _write(rounded, staging, out.values.at[rows, pl.ds(column * GROUP, GROUP)], runs)
    scales[...] = scale
    plgpu.commit_smem()

    @pl.loop(0, runs * TOKEN_RUN, step=TOKEN_RUN)
    def _(first: jax.Array) -> None:
        run = load(scales.at[pl.ds(first, TOKEN_RUN)], lane_layout(TOKEN_RUN))
        out.scale[column, pl.ds(rows.start + first, TOKEN_RUN)] = run


def _write_plain(out: Ref, staging: Ref, totals: Any, rows: Any, runs: Any, column: Any) -> None:
    for part, total in enumerate(totals):
        _write(total, staging, out.at[rows, pl.ds(part * out.shape[1] // PARTS + column * GROUP, GROUP)], runs)


def crowded_matmuls(ordered: Sorted, moe: Experts) -> jax.Array:
    """Each row through its expert's MLP."""
    (gate_up, down), (width, inner) = zip(moe.routed, moe.shared, strict=True), moe.shared.down.shape
    array, rows, tiles, staged = jax.ShapeDtypeStruct, len(ordered.origin), ordered.tiles, (CONSUMERS, TILE, GROUP)
    out_type = Tokens(array((rows, inner), FP8), array((inner // GROUP, rows + SCALE_RUN), jnp.float32))
    scratch = swizzled(staged, FP8), plgpu.SMEM((CONSUMERS, TILE), jnp.float32)
    first, y_type = Source(ordered.tokens, tiles, gate_up, ordered.origin), array((rows, width), jnp.bfloat16)
    hidden = _grouped("expert_swiglu", first, _write_gated, out_type, *scratch)
    return _grouped("expert_linear", Source(hidden, tiles, down), _write_plain, y_type, swizzled(staged))
