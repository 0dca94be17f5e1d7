"""A persistent mixed-input GEMM of FP8 tokens and two-bit weights, for the draft head.

Masking a byte leaves an FP8 number: the patterns 0 to 15 are evenly spaced, 2⁻⁹ apart. So one instruction unpacks four
weights, which go from registers into the tensor cores.

Grid: (blocks, tiles of tokens). Each of four warpgroups streams its own tiles of 64 weight rows by TMA. Shared memory:
the tokens, with one barrier, and a ring for each warpgroup, with a barrier a stage.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jgdn.common.sizes import FP8_MAX, GROUP
from jgdn.jax_internals import from_registers
from jgdn.pallas.common import launching
from jgdn.pallas.common.launching import explicit_params, launch
from jgdn.pallas.common.mosaic import arith, inline, ir, mgpu, pl, plgpu
from jgdn.pallas.common.registers import TILE, WARPS, f32, load, spread, store_transposed, swizzled, warp_rows
from jgdn.pallas.hopper import PROCESSORS
from jgdn.pallas.weights import FP8, TwoBit

WARPGROUPS = 4  # of a block. Each has its own ring, so that one unpacks while another multiplies
SHARED_BYTES = 224 * 1024
MOST_TOKENS = 32  # that a block takes
UNIT = 2.0**-9
# For each quarter of the columns: how far its byte is shifted, the mask, and the worth of the mask's lower bit.
QUARTERS = ((0, 0x03, 1), (0, 0x0C, 4), (4, 0x03, 1), (4, 0x0C, 4))


def rough_logits_needs(hidden: jax.Array, head: TwoBit) -> dict[str, bool]:
    return {"a multiple of 8 tokens": len(hidden) % 8 == 0, f"a multiple of {TILE} rows": len(head.q) % TILE == 0}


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


def _rounded(hidden: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The tokens in FP8, each quarter divided by its worth; each one's scale; and its sum times 1.5."""
    tokens, width = hidden.shape
    quarters = [(pl.ds(i * width // 4, width // 4), worth) for i, (*_, worth) in enumerate(QUARTERS)]

    def body(hidden: Any, out: Any) -> None:
        mine, layout, (x, size, middle) = pl.ds(lax.axis_index("tokens") * WARPS, WARPS), warp_rows(4), out
        parts = [f32(load(hidden.at[mine, columns], layout)) for columns, _ in quarters]
        peak = lax.max(functools.reduce(lax.max, map(lax.abs, parts)).max(axis=1), 1e-30)
        factor, seen = spread(FP8_MAX / peak, parts[0].shape, 0, layout), []
        for part, (columns, worth) in zip(parts, quarters, strict=True):
            x[mine, columns] = rounded = (part * (factor * (1 / worth))).astype(FP8)
            seen.append(f32(rounded) * worth)
        size[mine], middle[mine] = peak * (1 / FP8_MAX), 1.5 * functools.reduce(lax.add, seen).sum(axis=1)

    each = jax.ShapeDtypeStruct((tokens,), jnp.float32)
    out_type = jax.ShapeDtypeStruct(hidden.shape, FP8), each, each
    return launch("rough_input", body, {"tokens": tokens // WARPS}, out_type, brief=True)(hidden)


def rough_logits(hidden: jax.Array, head: TwoBit, *, blocks: int = PROCESSORS) -> jax.Array:
    (rows, quarter), tokens = head.q.shape, len(hidden)
    steps, tiles = quarter // GROUP, rows // TILE
    together = max(
        n for n in range(8, MOST_TOKENS + 1, 8) if tokens % n == 0 and (n == 8 or n * 4 * quarter <= 160 << 10)
    )
    stages = min(6, (SHARED_BYTES - together * 4 * quarter) // (WARPGROUPS * TILE * GROUP))
    blocks = max(1, min(blocks // (tokens // together), tiles // WARPGROUPS))

    x, size, middle = _rounded(jnp.pad(hidden, ((0, 0), (0, 4 * quarter - hidden.shape[1]))))

    def body(
        x: Any, size: Any, middle: Any, head: TwoBit, out: Any, held: Any, ring: Any, full: Any, ready: Any
    ) -> None:
        warpgroup, mine = lax.axis_index("warpgroup"), pl.ds(lax.axis_index("tokens") * together, together)
        first, stride = lax.axis_index("block") + warpgroup * blocks, blocks * WARPGROUPS
        turns, layout = lax.div(tiles - first + stride - 1, stride), plgpu.Layout.WGMMA

        def weight_rows(turn: jax.Array) -> Any:
            return pl.ds((first + turn * stride) * TILE, TILE)

        def stage_of(step: jax.Array) -> jax.Array:
            return warpgroup * stages + lax.rem(step, stages)

        def fetch(step: jax.Array) -> None:
            source = head.q.at[weight_rows(lax.div(step, steps)), pl.ds(lax.rem(step, steps) * GROUP, GROUP)]
            stage = stage_of(step)
            pl.when(step < turns * steps)(lambda: plgpu.copy_gmem_to_smem(source, ring.at[stage], full.at[stage]))

        pl.loop(0, stages)(fetch)
        launching.await_inputs()
        launching.let_next_start()

        @pl.loop(0, steps)
        def _(i: jax.Array) -> None:
            columns = pl.ds(warpgroup * quarter + i * GROUP, GROUP)  # each warpgroup brings one quarter
            plgpu.copy_gmem_to_smem(x.at[mine, columns], held.at[warpgroup, i], ready)

        shape = (TILE, together)
        size, middle = (spread(load(ref.at[mine], layout.reduce(0)), shape, 1, layout) for ref in (size, middle))
        plgpu.barrier_wait(ready)

        @pl.loop(0, turns)
        def _(turn: jax.Array) -> None:
            scale = spread(load(head.scale.at[weight_rows(turn)], layout.reduce(1)), shape, 0, layout)

            def add(i: jax.Array, total: jax.Array) -> jax.Array:
                step = turn * steps + i
                plgpu.barrier_wait(full.at[stage_of(step)])
                packed = plgpu.load(ring.at[stage_of(step)], layout=plgpu.Layout.WGMMA_8BIT)
                plgpu.commit_smem()
                fetch(step + stages)

                def multiply(acc: Any) -> jax.Array:
                    for index, (shift, mask, _) in enumerate(QUARTERS):
                        plgpu.wgmma(acc, _unpack(packed, shift, mask), held.at[index, i].T)
                    return acc[...]

                return total + pl.run_scoped(multiply, plgpu.ACC(shape))

            total = lax.fori_loop(0, steps, add, plgpu.layout_cast(jnp.zeros(shape, jnp.float32), layout))
            store_transposed(out.at[mine, weight_rows(turn)], (total * (1 / UNIT) - middle) * size * scale)

    return launching.kernel(
        body,
        starts_early=True,
        out_type=jax.ShapeDtypeStruct((tokens, rows), jnp.float32),
        scratch_types=(
            swizzled((len(QUARTERS), steps, together, GROUP), FP8),
            swizzled((WARPGROUPS * stages, TILE, GROUP), jnp.int8),
            plgpu.Barrier(num_barriers=WARPGROUPS * stages),
            plgpu.Barrier(num_arrivals=len(QUARTERS) * steps),
        ),
        grid=(blocks, tokens // together),
        grid_names=("block", "tokens"),
        num_threads=WARPGROUPS,
        thread_name="warpgroup",
        kernel_name="rough_logits",
        compiler_params=explicit_params(),
    )(x, size, middle, head)
