"""`common/delta_decode.py` on `mma`, with the recurrent state loaded straight into registers."""

from typing import Any

import jax

from jgdn.pallas.activation import Activation
from jgdn.pallas.common import delta_decode as common
from jgdn.pallas.common import mma
from jgdn.pallas.common.delta_head import HALF, Head
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import load
from jgdn.pallas.delta_state import DeltaState


class _Head(Head):
    def publish(self) -> None:
        mma.synchronise()

    def times_kq(self, a: Any) -> jax.Array:
        return mma.times(a, self.operands[0], transposed=True)

    def recall(self, half: jax.Array) -> None:
        kq, old_k, old_w = self.operands
        span = pl.ds(pl.multiple_of(half * HALF, HALF), HALF)
        m = self.smem.kept[0] * load(self.state.recurrent.at[self.head, span], plgpu.Layout.WGMMA)
        m = mma.plus_matmul(m, mma.left(old_w.at[:, span].T), old_k)

        @pl.when(self.folds)
        def _() -> None:
            self.state.recurrent[self.head, span] = m

        self.smem.recalled[span, : kq.shape[0]] = self.times_kq(mma.as_left(m.astype(kq.dtype)))


def delta_decode(*arguments: Any, fp8: bool, **constants: Any) -> tuple[Activation, DeltaState]:
    return common.delta_decode(_Head, *arguments, fp8=False, **constants)
