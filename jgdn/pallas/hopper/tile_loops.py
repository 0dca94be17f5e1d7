"""The two ways in which a block runs a GEMM's `Pipeline`.

With many tokens it is a warp-specialised persistent GEMM: warpgroup 2, the producer, loads tile after tile, and
warpgroups 0 and 1, the consumers, multiply. With few, a block is one warpgroup that takes one tile and refills its own
stages. Shared memory is the ring. A stage has a `full` barrier, and with a producer an `empty` one.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jgdn.pallas.common.groups import Ref
from jgdn.pallas.common.launching import await_inputs, let_next_start
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.hopper.pipeline import Operands, Pipeline, Place, Tiling

Epilogue = Callable[[list[jax.Array], Place, Any], None]  # (one warpgroup's totals, the tile, the warpgroup)


def _fill(fetch: Callable[[Place, Any, Any], None], line: Pipeline, at: Place) -> None:
    """For a block's first steps."""
    first, _ = line.steps(at)
    pl.loop(0, line.first_stages)(lambda stage: fetch(at, first + stage, stage))


def _run_alone(line: Pipeline, tile: jax.Array, epilogue: Epilogue) -> None:
    """One warpgroup refills its own stages. Such blocks are small enough to share an SM.

    The next kernel may start once the last weights have been asked for. Any sooner, its own would only compete with
    these, and it would have none left to ask for in the pause between the two.
    """
    at = line.place(tile)
    first, steps = line.steps(at)

    def refill(i: jax.Array, stage: jax.Array) -> None:
        @pl.when(i + line.tiling.stages < steps)
        def _() -> None:
            plgpu.commit_smem()
            line.fetch_weights(at, first + i + line.tiling.stages, stage)
            line.fetch_tokens(at, first + i + line.tiling.stages, stage)

        pl.when(i + line.tiling.stages >= steps)(let_next_start)

    with line.fetching_weight_scales(at, 0):
        _fill(line.fetch_weights, line, at)
        await_inputs()
        _fill(line.fetch_tokens, line, at)
    epilogue(line.total(at, 0, 0, 0, refill), at, 0)


def _run_specialized(line: Pipeline, block: jax.Array, epilogue: Epilogue) -> None:
    """Of the two consumers, one scales while the other has the tensor cores."""
    t, warpgroup, tiles = line.tiling, lax.axis_index("warpgroup"), line.tile_count()
    turns = lax.div(tiles - block + t.blocks - 1, t.blocks)
    fills_ring = line.first_stages == t.stages  # or else the ring holds several tiles

    def await_empty(stage: jax.Array) -> None:
        plgpu.barrier_wait(line.empty.at[stage])

    def produce(turn: jax.Array, done: jax.Array) -> jax.Array:
        at = line.place(block + turn * t.blocks)
        first, steps = line.steps(at)

        @pl.when(turn > 0)
        def _() -> None:
            with line.fetching_weight_scales(at, turn):
                pass

        @pl.loop(0, steps)
        def _(i: jax.Array) -> None:
            stage = lax.rem(done + i, t.stages)

            @pl.when(done + i >= line.first_stages)
            def _() -> None:
                pl.when(fills_ring or done + i >= t.stages)(lambda: await_empty(stage))
                plgpu.commit_smem()  # the scales were read by ordinary loads
                line.fetch_weights(at, first + i, stage)

            line.fetch_tokens(at, first + i, stage)

        return done + steps

    def release(_: jax.Array, stage: jax.Array) -> None:
        plgpu.barrier_arrive(line.empty.at[stage])

    def consume(line: Pipeline, turn: jax.Array, done: jax.Array) -> jax.Array:
        at = line.place(block + turn * t.blocks)
        line.fitted(at, lambda line: epilogue(line.total(at, turn, done, warpgroup, release), at, warpgroup))
        return done + line.steps(at)[1]

    def producer() -> None:
        with line.fetching_weight_scales(at := line.place(block), 0):
            _fill(line.fetch_weights, line, at)
        plgpu.commit_smem()
        await_inputs()
        let_next_start()
        steps = lax.fori_loop(0, turns, produce, 0)
        pl.loop(0, t.stages if fills_ring else lax.min(steps, t.stages))(await_empty)  # leave no arrival unawaited

    def consumer() -> None:
        plgpu.set_max_registers(232, action="increase")
        await_inputs()
        first: Any = 0
        done = 0
        if t.whole:  # these have a loop of their own, since their epilogue differs and is chosen while tracing
            first = lax.div(pl.cdiv(line.tokens, t.tokens) * t.whole - block + t.blocks - 1, t.blocks)
            unsplit = dataclasses.replace(line, tiling=dataclasses.replace(t, split=1, whole=0))
            done = lax.fori_loop(0, first, functools.partial(consume, unsplit), 0)
        lax.fori_loop(first, turns, functools.partial(consume, line), done)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def idle_or_producer() -> None:
        """A branch around the consumers too would make ptxas spill their registers. They just take no turn."""
        plgpu.set_max_registers(40, action="decrease")
        pl.when(isinstance(tiles, int) or block < tiles)(producer)

    lax.cond(warpgroup == t.warpgroups, idle_or_producer, consumer)


def multiply_tiles(
    kind: type[Pipeline],
    tiling: Tiling,
    source: Operands,
    block: jax.Array,
    epilogue: Callable[..., None],
    *scratch: Any,
    parts: int = 1,
) -> None:
    """A kernel's body. It calls `epilogue(totals, place, warpgroup, *scratch)` for each tile of this block.

    The first weights are asked for before the kernel awaits its inputs, unless those say which they are.
    """
    ring, copies = kind.scratch(tiling, source, parts)
    full = plgpu.Barrier(num_arrivals=copies, num_barriers=tiling.stages)
    empty = plgpu.Barrier(num_arrivals=tiling.warpgroups, num_barriers=tiling.stages) if tiling.blocks else None

    def scoped(ring: Operands, full: Ref, empty: Ref, *scratch: Ref) -> None:
        skips_tiles = tiling.blocks and source.length is not None
        if tiling.computed_weights or skips_tiles:
            await_inputs()
        line = kind(tiling, parts, source, ring, full, empty, source.length[0] if skips_tiles else source.x.shape[0])
        run = _run_specialized if tiling.blocks else _run_alone
        run(line, block, lambda *args: epilogue(*args, *scratch))

    pl.run_scoped(scoped, ring, full, empty, *scratch, collective_axes="warpgroup")
