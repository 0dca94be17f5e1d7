"""`common/delta_decode.py` on Hopper's instructions.

The recurrent state comes by TMA, with a barrier for each half. A lone warpgroup has one buffer for both in turn.
With three blocks on an SM that keeps the memory busy, and a prefetch would only delay the small loads.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.sizes import MAX_ACCEPTED
from jgdn.pallas.activation import Activation
from jgdn.pallas.common import delta_decode as common
from jgdn.pallas.common import launching
from jgdn.pallas.common.delta_decode import FEW_ROWS
from jgdn.pallas.common.delta_head import HALF, HEAD, Head
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import swizzled
from jgdn.pallas.common.team import Task
from jgdn.pallas.delta_state import DeltaState
from jgdn.pallas.hopper import PROCESSORS
from jgdn.pallas.hopper.wgmma import plus_matmul, times_transposed

EARLY_BLOCKS = PROCESSORS // 2
USUAL_PENDING = MAX_ACCEPTED // 2


class _Head(Head):
    @staticmethod
    def warpgroups(rows: int) -> int:
        return 4 if rows <= FEW_ROWS else 1

    @staticmethod
    def scratch(warpgroups: int) -> dict[str, Any]:
        return {"m": swizzled((min(warpgroups, 2), HALF, HEAD), jnp.float32), "loaded": plgpu.Barrier(num_barriers=2)}

    @staticmethod
    def start_early(pool: DeltaState, layer: Any, slots: Any, row: jax.Array, head: jax.Array) -> None:
        """The first blocks ask the L2 cache for their states. If the slot is not written yet, that is only wasted."""

        @pl.when((row * pool.recurrent.shape[2] + head < EARLY_BLOCKS) & (lax.axis_index("warpgroup") == 0))
        def _() -> None:
            likely = layer[0], lax.max(slots[row], 0), head
            for array in (pool.recurrent, pool.update.at[:, :, :, :USUAL_PENDING]):
                plgpu.async_prefetch(array.at[likely])

        launching.await_inputs()
        launching.let_next_start()

    def publish(self) -> None:
        plgpu.commit_smem()

    def times_kq(self, a: Any) -> jax.Array:
        return times_transposed(a, self.operands[0])

    def buffer(self, half: Any) -> Any:
        return self.smem.m.at[half if self.team.size > 1 else 0]

    def fetch(self, half: Any) -> None:
        source = self.state.recurrent.at[self.head, pl.ds(half * HALF, HALF)]
        plgpu.copy_gmem_to_smem(source, self.buffer(half), self.smem.loaded.at[half])

    def fetch_state(self) -> Task:
        self.fetch(0)
        if self.team.size > 1:
            self.fetch(1)
        yield

    def recall(self, half: jax.Array) -> None:
        smem, (kq, old_k, old_w) = self.smem, self.operands
        span = pl.ds(pl.multiple_of(half * HALF, HALF), HALF)
        plgpu.barrier_wait(smem.loaded.at[half])
        m = smem.kept[0] * self.buffer(half)[...]

        @pl.when(self.team.size == 1 and half == 0)
        def _() -> None:
            plgpu.commit_smem()
            self.fetch(1)

        m = plus_matmul(m, old_w.at[:, span].T, old_k)

        @pl.when(self.folds)
        def _() -> None:
            self.state.recurrent[self.head, span] = m

        smem.recalled[span, : kq.shape[0]] = self.times_kq(m.astype(kq.dtype))


def delta_decode(*arguments: Any, **constants: Any) -> tuple[Activation, DeltaState]:
    return common.delta_decode(_Head, *arguments, **constants)
