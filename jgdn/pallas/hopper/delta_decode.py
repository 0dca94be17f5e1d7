"""`common/delta_decode.py` on Hopper's instructions.

The recurrent state comes by TMA, half at a time, through one more buffer in shared memory with a barrier for each half.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.pallas.activation import Activation
from jgdn.pallas.common import delta_decode as common
from jgdn.pallas.common import launching
from jgdn.pallas.common.delta_decode import AHEAD, HALF, HEAD
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import swizzled
from jgdn.pallas.delta_state import DeltaState
from jgdn.pallas.hopper.wgmma import plus_matmul, times_transposed


class _Head(common.Head):
    @staticmethod
    def scratch() -> dict[str, Any]:
        return {"m_half": swizzled((HALF, HEAD), jnp.float32), "loaded": plgpu.Barrier(num_barriers=2)}

    @staticmethod
    def start_early(pool: DeltaState, layer: Any, slots: Any, row: jax.Array, head: jax.Array) -> None:
        """The first blocks ask the L2 cache for their states. If the slot is not written yet, that is only wasted."""

        @pl.when(row * pool.recurrent.shape[2] + head < AHEAD)
        def _() -> None:
            likely = layer[0], lax.max(slots[row], 0), head
            for array in common.read_by_heads(pool):
                plgpu.async_prefetch(array.at[likely])

        launching.await_inputs()
        launching.let_next_start()

    def synchronise(self) -> None:
        plgpu.commit_smem()

    def begin(self) -> None:
        plgpu.copy_gmem_to_smem(self.state.recurrent.at[self.head, :HALF], self.smem.m_half, self.smem.loaded.at[0])
        plgpu.async_prefetch(self.state.recurrent.at[self.head], predicate=~self.prefetched)

    def recall(self, kept: jax.Array, prefetch: Callable[[], None]) -> None:
        smem, (kq, old_k, old_w) = self.smem, self.operands
        smem.pair_dots[...] = times_transposed(smem.operands.at[:HALF], kq)

        @pl.loop(0, 2)
        def _(half: jax.Array) -> None:
            span = pl.ds(pl.multiple_of(half * HALF, HALF), HALF)
            plgpu.barrier_wait(smem.loaded.at[half])
            m = kept * smem.m_half[...]

            @pl.when(half == 0)
            def _() -> None:
                plgpu.commit_smem()
                plgpu.copy_gmem_to_smem(self.state.recurrent.at[self.head, HALF:], smem.m_half, smem.loaded.at[1])

            m = plus_matmul(m, old_w.at[:, span].T, old_k)

            @pl.when(self.folds)
            def _() -> None:
                self.state.recurrent[self.head, span] = m

            smem.recalled[span, : kq.shape[0]] = times_transposed(m.astype(kq.dtype), kq)

        prefetch()


def delta_decode(*arguments: Any, **constants: Any) -> tuple[Activation, DeltaState]:
    return common.delta_decode(_Head, *arguments, **constants)
