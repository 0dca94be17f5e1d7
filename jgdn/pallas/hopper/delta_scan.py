"""The second half of the gated delta rule's chunked WY form: the scan of the recurrent state over a row's blocks.

Grid: (lanes of rows, value heads, halves of a head's value channels). Warpgroup 0 keeps its half of the state, [64, K],
in registers, where it is both an accumulator and the next matmul's left operand. Everything is therefore transposed,
with channels down and tokens across. Warpgroup 1, the producer, loads q, k, v and the factors by TMA. Shared memory:
three stages of those, each with a `filled` and a `drained` barrier, and staging for the output.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgdn.common.sizes import BLOCK
from jgdn.pallas.common import launching
from jgdn.pallas.common.delta_factors import (
    DECAY,
    HEAD,
    KEY_SCALE,
    PART,
    QUERY_SCALE,
    SQUARE,
    Factors,
    by_column,
    delta_factors,
    index,
    load_for_columns,
)
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import swizzled
from jgdn.pallas.delta_state import DeltaState, DeltaWeights
from jgdn.pallas.hopper import PROCESSORS
from jgdn.pallas.hopper.instructions import HopperInstructions
from jgdn.pallas.rows import PrefillRows

STAGES = 3


def _clear_dead_tokens(live: Array, *refs: Any) -> None:
    """Zeroes the rows of [BLOCK, _] tiles from `live` on: they may hold NaN, which a matmul would spread."""

    @pl.when(live < BLOCK)
    def _() -> None:
        for ref in refs:
            ref[...] = lax.select(index(0, ref.shape) < live, ref[...], jnp.zeros(ref.shape, ref.dtype))
        plgpu.commit_smem()


def _advance(state: Array, inputs: Any, emit: Callable[[Array], None]) -> Array:
    """One block. The matmuls are queued so that the tensor cores run one while the last one's result is converted."""
    q, k, v, factors = inputs

    def queue(recalled: Any, output: Any, next_state: Any) -> Array:
        rounded = state.astype(k.dtype)
        plgpu.wgmma(recalled, rounded, k.transpose((1, 0)))
        plgpu.wgmma(output, rounded, q.transpose((1, 0)))
        values = plgpu.load(v.transpose((1, 0)), layout=plgpu.Layout.WGMMA).astype(jnp.float32)
        key_scale = by_column(load_for_columns(factors.scales.at[KEY_SCALE]))
        error = (values - plgpu.wgmma_accumulator_load(recalled, wait_n=1) * key_scale).astype(k.dtype)

        query_scale = by_column(load_for_columns(factors.scales.at[QUERY_SCALE]))
        output[...] = output[...] * query_scale
        plgpu.wgmma(output, error, factors.to_output.transpose((1, 0)))
        next_state[...] = state * factors.scales[DECAY, BLOCK - 1]
        plgpu.wgmma(next_state, error, factors.to_state)
        emit(plgpu.wgmma_accumulator_load(output, wait_n=1))
        return next_state[...]

    return pl.run_scoped(queue, *(plgpu.ACC(shape, jnp.float32) for shape in (SQUARE, SQUARE, state.shape)))


def _inputs(*stages: int) -> tuple[Any, ...]:
    """Shared memory for a block's q, k, v and factors."""
    scales = plgpu.SMEM((*stages, 3, BLOCK), jnp.float32)
    factors = Factors(swizzled((*stages, *SQUARE)), swizzled((*stages, BLOCK, HEAD)), scales)
    return *(swizzled((*stages, BLOCK, width)) for width in (HEAD, HEAD, PART)), factors


def _fetch(source: Any, block: Array, m_block: Array, head: Array, part: Array, held: Any, filled: Any) -> None:
    """From `source`, which is qkv and the factors, to `held`, which is as `_inputs` gives it."""
    qkv, factors = source
    key_heads = (qkv.shape[1] // HEAD - factors.scales.shape[1]) // 2
    key_head = lax.div(head, factors.scales.shape[1] // key_heads)
    starts = key_head * HEAD, (key_heads + key_head) * HEAD, (2 * key_heads + head) * HEAD + part * PART
    for start, target in zip(starts, held[:3], strict=True):
        plgpu.copy_gmem_to_smem(qkv.at[pl.ds(block * BLOCK, BLOCK), pl.ds(start, target.shape[1])], target, filled)
    for factor, own, target in zip(factors, (block, m_block, block), held[3], strict=True):
        plgpu.copy_gmem_to_smem(factor.at[own, head], target, filled)


def _emit(staging: Any, out: Any, block: Array, channel: Array, output: Array) -> None:
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    staging.transpose((1, 0))[...] = output.astype(staging.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(staging, out.at[pl.ds(block * BLOCK, BLOCK), pl.ds(channel, PART)])


def delta_chunk(
    qkv: Array, ba: Array, weights: DeltaWeights, state: DeltaState, rows: PrefillRows
) -> tuple[Array, DeltaState]:
    factors = delta_factors(qkv, ba, weights.A_log, weights.dt_bias, rows, HopperInstructions())
    return delta_scan(qkv, factors, state, rows)


def delta_scan(qkv: Array, factors: Factors, state: DeltaState, rows: PrefillRows) -> tuple[Array, DeltaState]:
    """The states are stored in the type of their pool. In bfloat16, as training keeps one for each block, there is room
    to send them by TMA."""
    heads, parts = state.recurrent.shape[2], HEAD // PART
    # Rows are dealt out to as many lanes as fit the card at once. A grid over all rows would be mostly dead.
    table_size = rows.length.size
    lanes = max(1, min(PROCESSORS // (heads * parts), table_size))

    def body(
        qkv_gmem: Any, factors_gmem: Factors, layer: Any, recurrent_gmem: Any,
        start: Any, length: Any, source: Any, slot: Any, snapshot: Any, out_gmem: Any,
        ring: Any, o: Any, leaving: Any, filled: Any, drained: Any,
    ) -> None:  # fmt: skip
        lane, head, part = (lax.axis_index(name) for name in ("lane", "head", "part"))
        channel, slots = head * HEAD + part * PART, recurrent_gmem.at[layer[0]]

        def each_row(visit: Callable[[Array, Array, Array, Array], None]) -> None:
            """Calls visit(row, first block, blocks, blocks in the rows before) for this lane's live rows."""

            def one_row(turn: Array, done: Array) -> Array:
                row = lane + turn * lanes
                blocks = lax.div(length[row] + BLOCK - 1, BLOCK)
                pl.when(blocks > 0)(lambda: visit(row, lax.div(start[row], BLOCK), blocks, done))
                return done + blocks

            lax.fori_loop(0, lax.div(table_size - lane + lanes - 1, lanes), one_row, jnp.int32(0))

        def fetch(row: Array, first: Array, blocks: Array, done: Array) -> None:
            @pl.loop(0, blocks)
            def _(step: Array) -> None:
                block, stage = first + step, lax.rem(done + step, STAGES)
                plgpu.barrier_wait(drained.at[stage])
                _fetch((qkv_gmem, factors_gmem), block, block, head, part, staged(stage), filled.at[stage])

        def staged(stage: Array) -> Any:
            return *(ref.at[stage] for ref in ring[:3]), Factors(*(ref.at[stage] for ref in ring[3]))

        def stored(slot: Array) -> Any:
            return slots.at[slot, head, pl.ds(part * PART, PART)]

        def walk(row: Array, first: Array, blocks: Array, done: Array) -> None:
            own_slot, origin, row_length = slot[row], source[row], length[row]

            def one_block(step: Array, state: Array) -> Array:
                block, stage = first + step, lax.rem(done + step, STAGES)
                snapshot_slot, held = snapshot[block], staged(stage)
                plgpu.barrier_wait(filled.at[stage])
                _clear_dead_tokens(row_length - step * BLOCK, *held[1:3])
                state = _advance(state, held, partial(_emit, o, out_gmem, block, channel))
                plgpu.barrier_arrive(drained.at[stage])

                @pl.when(snapshot_slot >= 0)
                def _() -> None:
                    if leaving is None:
                        stored(snapshot_slot)[...] = state
                    else:  # `_emit` has waited for the last one to be read
                        leaving[...] = state.astype(slots.dtype)
                        plgpu.commit_smem()
                        plgpu.copy_smem_to_gmem(leaving, stored(snapshot_slot))

                return state

            state = plgpu.load(
                stored(lax.select(origin >= 0, origin, own_slot)), layout=plgpu.Layout.WGMMA, optimized=False
            )
            state = lax.fori_loop(0, blocks, one_block, jnp.where(origin >= 0, state.astype(jnp.float32), 0.0))
            if leaving is not None:
                plgpu.wait_smem_to_gmem(0)
            stored(own_slot)[...] = state.astype(slots.dtype)

        @pl.when(lax.axis_index("warpgroup") == 0)
        def _() -> None:
            for stage in range(STAGES):
                plgpu.barrier_arrive(drained.at[stage])
            each_row(walk)
            plgpu.wait_smem_to_gmem(0)

        @pl.when(lax.axis_index("warpgroup") == 1)
        def _() -> None:
            each_row(fetch)
            for stage in range(STAGES):
                plgpu.barrier_wait(drained.at[stage])

    recurrent = jax.new_ref(state.recurrent)
    out = launching.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((len(qkv), heads * HEAD), qkv.dtype),
        scratch_types=(
            _inputs(STAGES),
            swizzled((BLOCK, PART)),
            swizzled((PART, HEAD)) if state.recurrent.dtype == jnp.bfloat16 else None,
            plgpu.Barrier(num_arrivals=6, num_barriers=STAGES),
            plgpu.Barrier(num_barriers=STAGES),
        ),
        grid=(lanes, heads, parts),
        grid_names=("lane", "head", "part"),
        num_threads=2,
        thread_name="warpgroup",
        kernel_name="delta_scan",
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(qkv, factors, state.layer, recurrent, rows.start, rows.length, rows.source, rows.slot, rows.snapshot)
    return out, state.replace(recurrent=jax.freeze(recurrent))
