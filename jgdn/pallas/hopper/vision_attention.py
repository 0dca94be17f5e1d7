"""Flash attention within one image. One warpgroup copies a head's keys and values, and the others each hold 64 queries.

The queries stay in shared memory: ptxas 13.0 has reused the registers of a left operand that outlives a loop's turn.
"""

from functools import partial
from typing import Any

import jax
from jax import lax

from jgdn.pallas.hopper import overlapping
from jgdn.pallas.hopper.mosaic import pl, plgpu
from jgdn.pallas.hopper.registers import TILE, explicit_params, plus_product, times_transposed
from jgdn.pallas.portable.pipeline import tiles
from jgdn.pallas.portable.vision_attention import Softmax, on_padded_heads

READERS, KEYS, STAGES = 4, 64, 4


def vision_attention(q: jax.Array, k: jax.Array, v: jax.Array, length: jax.Array) -> jax.Array:
    return on_padded_heads(partial(_attend, q.shape[1], q.shape[2], length), q, k, v)


def _attend(heads: int, d: int, length: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    patches, width = len(q), q.shape[1] // heads

    def body(q: Any, k: Any, v: Any, length: Any, out: Any, held: Any, ring: Any, barriers: Any) -> None:
        (loaded, full, free), thread, real = barriers, lax.axis_index("thread"), length[0]
        head, first = pl.ds(lax.axis_index("head") * width, width), lax.axis_index("tile") * READERS * TILE
        steps = lax.select(first < real, lax.div(real + KEYS - 1, KEYS), 1)  # padding needs only a finite result

        def copy() -> None:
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

        def fold(step: jax.Array, state: Softmax, last: bool = False) -> Softmax:
            stage = lax.rem(step, STAGES)
            plgpu.barrier_wait(full.at[stage])
            scores = times_transposed(held.at[thread], ring.at[stage, 0])
            state, weights = state.weigh(scores, d, real - step * KEYS if last else None)
            state = state._replace(weighted=plus_product(state.weighted, weights, ring.at[stage, 1]))
            plgpu.barrier_arrive(free.at[stage])
            return state

        def compute() -> None:
            plgpu.set_max_registers(112, action="increase")
            start = first + thread * TILE
            mine = pl.ds(lax.min(start, patches - TILE), TILE), head
            plgpu.copy_gmem_to_smem(q.at[mine], held.at[thread], loaded.at[thread])
            plgpu.barrier_wait(loaded.at[thread])
            state = fold(steps - 1, lax.fori_loop(0, steps - 1, fold, Softmax.empty(TILE, width)), last=True)

            @pl.when(start < patches)
            def _() -> None:
                out[mine] = state.output()

        lax.cond(thread < READERS, compute, copy)

    barriers = (
        plgpu.Barrier(num_arrivals=n, num_barriers=count) for n, count in [(1, READERS), (2, STAGES), (READERS, STAGES)]
    )
    return overlapping.kernel(
        body,
        out_type=jax.ShapeDtypeStruct(q.shape, q.dtype),
        scratch_types=(tiles(READERS, TILE, width), tiles(STAGES, 2, KEYS, width), tuple(barriers)),
        grid=(heads, pl.cdiv(patches, READERS * TILE)),
        grid_names=("head", "tile"),
        num_threads=READERS + 1,
        thread_name="thread",
        kernel_name="vision_attention",
        compiler_params=explicit_params(),
    )(q, k, v, length)
