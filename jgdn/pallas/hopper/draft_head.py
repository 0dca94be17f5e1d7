"""The draft head: a mixed-input GEMM of FP8 tokens and two-bit weights, whose epilogue keeps only the best rows.

Masking a byte leaves an FP8 number: the patterns 0 to 15 are evenly spaced, 2⁻⁹ apart. So one instruction unpacks four
weights, which go from registers into the tensor cores.

Grid: (stripes, their parts, tiles of tokens). Each of four warpgroups streams its own tiles of 64 weight rows by TMA,
and keeps the best score at each place in a tile. A score's lowest bits say which row it is from. Shared memory: the
tokens, with one barrier, and a ring for each warpgroup, with a barrier a stage.

A first kernel rounds the tokens and projects them on the basis: grid (tokens, runs of the basis's rows).
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jgdn.common.sizes import FP8_MAX, GROUP
from jgdn.jax_internals import from_registers
from jgdn.pallas.common import launching
from jgdn.pallas.common.groups import Ref, activation_needs
from jgdn.pallas.common.launching import compiler_params, explicit_params
from jgdn.pallas.common.mma import left_layout, zeros
from jgdn.pallas.common.mosaic import arith, inline, ir, mgpu, pl, plgpu
from jgdn.pallas.common.registers import (
    TILE,
    column_layout,
    f32,
    iota,
    lane_layout,
    load,
    spread,
    store_transposed,
    swizzled,
)
from jgdn.pallas.hopper import PROCESSORS
from jgdn.pallas.noise import rough_gumbel_of, token_bits
from jgdn.pallas.weights import FP8, DraftHead, TwoBit

WARPGROUPS = 4  # of a block. Each has its own ring, so that one unpacks while another multiplies
SHARED_BYTES = 224 * 1024
MOST_TOKENS = 32  # that a block takes
BASIS_RUN = 4  # rows of the basis in a block of the first kernel
UNIT = 2.0**-9
# For each quarter of the columns: how far its byte is shifted, the mask, and the worth of the mask's lower bit.
QUARTERS = ((0, 0x03, 1), (0, 0x0C, 4), (4, 0x03, 1), (4, 0x0C, 4))


class Tokens(NamedTuple):
    """The hidden states as the matmul takes them."""

    rounded: Any  # e4m3[T, D]  times the channels' scales, and each quarter divided by its worth
    size: Any  # f32[T]  what the rounded values are to be multiplied by
    middle: Any  # f32[T]  their product with a row of 1.5s, the middle of the four levels
    projected: Any  # bf16[T, rank]


def stripe_winners_needs(hidden: jax.Array, head: DraftHead, *_: Any, stripes: int) -> dict[str, bool]:
    return activation_needs(hidden) | {
        f"a multiple of {TwoBit.COLUMNS} columns": hidden.shape[1] % TwoBit.COLUMNS == 0,
        f"stripes of {TILE} rows or more": len(head.ids) >= stripes * TILE,
    }


def _unpack(packed: jax.Array, shift: int, mask: int) -> jax.Array:
    """Pallas would shift each byte by itself, so this works on whole registers."""

    def unpack(_: Any, packed: Any) -> Any:
        word, four = ir.IntegerType.get_signless(32), ir.VectorType.get((4,), ir.Float8E4M3FNType.get())
        registers = np.empty_like(packed.registers)
        for index, register in np.ndenumerate(packed.registers):
            shifted = arith.shrui(mgpu.utils.bitcast(register, word), mgpu.c(shift, word))
            registers[index] = mgpu.utils.bitcast(arith.andi(shifted, mgpu.c(mask * 0x01010101, word)), four)
        return from_registers(registers, packed.layout)

    layout = plgpu.Layout.WGMMA_8BIT
    result = plgpu.ShapeDtypeStruct(packed.shape, FP8, layout=layout)
    return inline(unpack, lambda x: lax.bitcast_convert_type((x >> shift) & mask, FP8), layout, result=result)(packed)


def _prepare(hidden: jax.Array, head: DraftHead) -> Tokens:
    (tokens, width), rank, matrix = hidden.shape, len(head.basis), column_layout(4)
    vector, quarter = matrix.reduce(0), width // len(QUARTERS)

    def body(hidden: Ref, basis: Ref, channel_scale: Ref, out: Tokens) -> None:
        token, run = lax.axis_index("token"), lax.axis_index("run")
        rows = pl.ds(lax.min(run * BASIS_RUN, rank - BASIS_RUN), BASIS_RUN)  # the last block rounds instead
        basis, scale = load(basis.at[rows], matrix), load(channel_scale, vector)
        launching.await_inputs()
        x = f32(load(hidden.at[token], vector))

        def project() -> None:
            sums = (f32(basis) * spread(x, basis.shape, 1, matrix)).sum(axis=1)
            out.projected[token, rows] = sums.astype(jnp.bfloat16)

        def round_to_fp8() -> None:
            scaled, column = x * scale, iota(x.shape, 0, vector)
            peak = lax.max(lax.abs(scaled).max(), 1e-30)
            worth = sum(jnp.where(lax.div(column, quarter) == i, own, 0.0) for i, (*_, own) in enumerate(QUARTERS))
            out.rounded[token] = rounded = (scaled * (FP8_MAX / peak) / worth).astype(FP8)
            out.size[token], out.middle[token] = peak * (1 / FP8_MAX), 1.5 * (f32(rounded) * worth).sum()

        lax.cond(run < rank // BASIS_RUN, project, round_to_fp8)

    array, each = jax.ShapeDtypeStruct, jax.ShapeDtypeStruct((tokens,), jnp.float32)
    return launching.kernel(
        body,
        brief=True,
        starts_early=True,
        out_type=[Tokens(array(hidden.shape, FP8), each, each, array((tokens, rank), jnp.bfloat16))],
        grid=(tokens, rank // BASIS_RUN + 1),
        grid_names=("token", "run"),
        compiler_params=compiler_params(),
        kernel_name="draft_input",
    )(hidden, head.basis, head.channel_scale)[0]


def stripe_winners(
    hidden: jax.Array, head: DraftHead, keys: Any, temperature: jax.Array, *, stripes: int, blocks: int = PROCESSORS
) -> jax.Array:
    (rows, quarter), tokens, layout = head.residual.q.shape, len(hidden), plgpu.Layout.WGMMA
    steps, length = quarter // GROUP, rows // stripes
    tiles, row_bits = math.ceil(length / TILE), (1 << length.bit_length()) - 1
    together = max(
        n for n in range(8, MOST_TOKENS + 1, 8) if tokens % n == 0 and (n == 8 or n * 4 * quarter <= 160 << 10)
    )
    stages = min(6, (SHARED_BYTES - together * 4 * quarter) // (WARPGROUPS * TILE * GROUP))
    parts, shape = max(1, min(blocks // (stripes * tokens // together), tiles // WARPGROUPS)), (TILE, together)
    stride = parts * WARPGROUPS  # from one of a warpgroup's tiles to its next

    def body(x: Tokens, head: DraftHead, noise: Any, out: Ref, held: Ref, ring: Ref, full: Ref, ready: Ref) -> None:
        keys, temperature = noise
        warpgroup, mine = lax.axis_index("warpgroup"), pl.ds(lax.axis_index("tokens") * together, together)
        stripe, first = lax.axis_index("stripe"), lax.axis_index("part") * WARPGROUPS + warpgroup
        turns = lax.div(tiles - first + stride - 1, stride)

        def start_of(turn: jax.Array) -> jax.Array:
            """In the stripe. Its last tile overlaps the one before."""
            return lax.min((first + turn * stride) * TILE, length - TILE)

        def weight_rows(turn: jax.Array) -> Any:
            return pl.ds(stripe * length + start_of(turn), TILE)

        def stage_of(step: jax.Array) -> jax.Array:
            return warpgroup * stages + lax.rem(step, stages)

        def fetch(step: jax.Array) -> None:
            source = head.residual.q.at[weight_rows(lax.div(step, steps)), pl.ds(lax.rem(step, steps) * GROUP, GROUP)]
            stage = stage_of(step)
            pl.when(step < turns * steps)(lambda: plgpu.copy_gmem_to_smem(source, ring.at[stage], full.at[stage]))

        def by_token(ref: Ref) -> jax.Array:
            return spread(load(ref.at[mine], layout.reduce(0)), shape, 1, layout)

        def by_row(ref: Ref, turn: jax.Array) -> jax.Array:
            return spread(load(ref.at[weight_rows(turn)], layout.reduce(1)), shape, 0, layout)

        def multiply(turn: jax.Array, total: Ref) -> jax.Array:
            @pl.loop(0, steps)
            def _(i: jax.Array) -> None:
                step = turn * steps + i
                plgpu.barrier_wait(full.at[stage_of(step)])
                packed = plgpu.load(ring.at[stage_of(step)], layout=plgpu.Layout.WGMMA_8BIT)
                plgpu.commit_smem()
                fetch(step + stages)
                for index, (shift, mask, _) in enumerate(QUARTERS):
                    plgpu.wgmma(total, _unpack(packed, shift, mask), held.at[index, i].T)
                plgpu.wgmma_wait(0)

            return total[...]

        def with_noise(scores: jax.Array, turn: jax.Array) -> jax.Array:
            bits = token_bits((by_token(keys[0]), by_token(keys[1])), by_row(head.ids, turn))
            return scores + by_token(temperature) * rough_gumbel_of(bits)

        def keep_best(turn: jax.Array, best: jax.Array) -> jax.Array:
            scale = by_row(head.residual.scale, turn)
            coefficients = load(head.coefficients.at[weight_rows(turn)], left_layout())
            total = pl.run_scoped(partial(multiply, turn), plgpu.ACC(shape))
            scores = (total * (1 / UNIT) - by_token(x.middle)) * by_token(x.size) * scale
            scores = plgpu.mma(scores, coefficients, load(x.projected.at[mine].T, plgpu.Layout.MMA_RHS(jnp.bfloat16)))
            scores = lax.cond(is_noisy, lambda: with_noise(scores, turn), lambda: scores)
            marked = lax.bitcast_convert_type(scores, jnp.int32) & ~row_bits | start_of(turn) + iota(shape, 0, layout)
            return lax.max(best, lax.bitcast_convert_type(marked, jnp.float32))

        pl.loop(0, stages)(fetch)
        launching.await_inputs()
        launching.let_next_start()

        @pl.loop(0, steps)
        def _(i: jax.Array) -> None:
            columns = pl.ds(warpgroup * quarter + i * GROUP, GROUP)  # each warpgroup brings one quarter
            plgpu.copy_gmem_to_smem(x.rounded.at[mine, columns], held.at[warpgroup, i], ready)

        is_noisy = load(temperature.at[mine], lane_layout(together)).max() > 0
        plgpu.barrier_wait(ready)
        best = lax.fori_loop(0, turns, keep_best, zeros(*shape) - jnp.inf)
        store_transposed(out.at[mine, pl.ds((stripe * stride + first) * TILE, TILE)], best)

    best = launching.kernel(
        body,
        starts_early=True,
        out_type=jax.ShapeDtypeStruct((tokens, stripes * stride * TILE), jnp.float32),
        scratch_types=(
            swizzled((len(QUARTERS), steps, together, GROUP), FP8),
            swizzled((WARPGROUPS * stages, TILE, GROUP), jnp.int8),
            plgpu.Barrier(num_barriers=WARPGROUPS * stages),
            plgpu.Barrier(num_arrivals=len(QUARTERS) * steps),
        ),
        grid=(stripes, parts, tokens // together),
        grid_names=("stripe", "part", "tokens"),
        num_threads=WARPGROUPS,
        thread_name="warpgroup",
        kernel_name="stripe_winners",
        compiler_params=explicit_params(),
    )(_prepare(hidden, head), head, (keys, temperature))
    row = lax.bitcast_convert_type(best.reshape(tokens, stripes, -1).max(axis=2), jnp.int32) & row_bits
    return jnp.minimum(row, length - 1) + length * jnp.arange(stripes)  # a NaN names no row
