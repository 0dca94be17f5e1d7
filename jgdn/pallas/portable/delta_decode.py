"""`common/delta_decode.py` on `mma`, with the recurrent state loaded straight into registers."""

from collections.abc import Callable
from typing import Any

import jax

from jgdn.pallas.activation import Activation
from jgdn.pallas.common import delta_decode as common
from jgdn.pallas.common import mma
from jgdn.pallas.common.delta_decode import HALF
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import load
from jgdn.pallas.delta_state import DeltaState


class _Head(common.Head):
    def synchronise(self) -> None:
        mma.synchronise()

    def recall(self, kept: jax.Array, prefetch: Callable[[], None]) -> None:
        smem, (kq, old_k, old_w) = self.smem, self.operands
        smem.pair_dots[...] = mma.times(smem.operands.at[:HALF], kq, transposed=True)

        @pl.loop(0, 2)
        def _(half: jax.Array) -> None:
            span = pl.ds(pl.multiple_of(half * HALF, HALF), HALF)
            m = kept * load(self.state.recurrent.at[self.head, span], plgpu.Layout.WGMMA)
            m = mma.plus_matmul(m, mma.left(old_w.at[:, span].T), old_k)

            @pl.when(self.folds)
            def _() -> None:
                self.state.recurrent[self.head, span] = m

            smem.recalled[span, : kq.shape[0]] = mma.times(mma.as_left(m.astype(kq.dtype)), kq, transposed=True)


def delta_decode(*arguments: Any, fp8: bool, **constants: Any) -> tuple[Activation, DeltaState]:
    return common.delta_decode(_Head, *arguments, fp8=False, **constants)
