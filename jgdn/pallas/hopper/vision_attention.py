"""Warp-specialised FlashAttention within one image, with no causal mask.

Grid: (heads, tiles of 256 queries). Warpgroup 4, the producer, loads keys and values by TMA, and the others each attend
for 64 queries. Shared memory: four stages, each with a `full` and a `free` barrier, and the queries. Those stay there,
since ptxas 13.0 has reused the registers of a left operand that outlives a loop's turn.
"""

from functools import partial
from typing import Any

import jax
from jax import lax

from jgdn.pallas.common import launching
from jgdn.pallas.common.launching import explicit_params
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import TILE, copy_tiles
from jgdn.pallas.common.vision import Softmax, on_padded_heads
from jgdn.pallas.hopper.wgmma import plus_matmul, times_transposed

CONSUMERS, KEYS, STAGES = 4, 64, 4


def vision_attention(q: jax.Array, k: jax.Array, v: jax.Array, length: jax.Array) -> jax.Array:
    return on_padded_heads(partial(_attend, q.shape[1], q.shape[2], length), q, k, v)


def _attend(heads: int, d: int, length: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    patches, width = len(q), q.shape[1] // heads

    def body(q: Any, k: Any, v: Any, length: Any, out: Any, held: Any, ring: Any, barriers: Any) -> None:
        (loaded, full, free), warpgroup, real = barriers, lax.axis_index("warpgroup"), length[0]
        head, first = pl.ds(lax.axis_index("head") * width, width), lax.axis_index("tile") * CONSUMERS * TILE
        steps = lax.select(first < real, lax.div(real + KEYS - 1, KEYS), 1)  # padding needs only a finite result

        def producer() -> None:
            plgpu.set_max_registers(24, action="decrease")

            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                stage = lax.rem(step, STAGES)
                pl.when(step >= STAGES)(lambda: plgpu.barrier_wait(free.at[stage]))
                for part, source in enumerate((k, v)):
                    plgpu.copy_gmem_to_smem(
                        source.at[pl.ds(step * KEYS, KEYS), head], ring.at[stage, part], full.at[stage]
                    )

            pl.loop(0, lax.min(steps, STAGES))(lambda stage: plgpu.barrier_wait(free.at[stage]))

        def add_keys(step: jax.Array, state: Softmax, last: bool = False) -> Softmax:
            stage = lax.rem(step, STAGES)
            plgpu.barrier_wait(full.at[stage])
            scores = times_transposed(held.at[warpgroup], ring.at[stage, 0])
            state, weights = state.weigh(scores, d, real - step * KEYS if last else None)
            state = state._replace(weighted=plus_matmul(state.weighted, weights, ring.at[stage, 1]))
            plgpu.barrier_arrive(free.at[stage])
            return state

        def consumer() -> None:
            plgpu.set_max_registers(112, action="increase")
            start = first + warpgroup * TILE
            mine = pl.ds(lax.min(start, patches - TILE), TILE), head
            plgpu.copy_gmem_to_smem(q.at[mine], held.at[warpgroup], loaded.at[warpgroup])
            plgpu.barrier_wait(loaded.at[warpgroup])
            state = add_keys(steps - 1, lax.fori_loop(0, steps - 1, add_keys, Softmax.empty(TILE, width)), last=True)

            @pl.when(start < patches)
            def _() -> None:
                out[mine] = state.output()

        lax.cond(warpgroup < CONSUMERS, consumer, producer)

    barriers = (
        plgpu.Barrier(num_arrivals=n, num_barriers=count)
        for n, count in [(1, CONSUMERS), (2, STAGES), (CONSUMERS, STAGES)]
    )
    return launching.kernel(
        body,
        out_type=jax.ShapeDtypeStruct(q.shape, q.dtype),
        scratch_types=(copy_tiles(CONSUMERS, TILE, width), copy_tiles(STAGES, 2, KEYS, width), tuple(barriers)),
        grid=(heads, pl.cdiv(patches, CONSUMERS * TILE)),
        grid_names=("head", "tile"),
        num_threads=CONSUMERS + 1,
        thread_name="warpgroup",
        kernel_name="vision_attention",
        compiler_params=explicit_params(),
    )(q, k, v, length)
