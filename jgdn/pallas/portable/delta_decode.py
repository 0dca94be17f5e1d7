"""The Gated DeltaNet mixer for decode rows: Hopper's kernel, with the memory read straight into registers."""

from collections.abc import Callable
from typing import Any

import jax

from jgdn.pallas.activation import Activation
from jgdn.pallas.delta_state import DeltaState
from jgdn.pallas.hopper import delta_decode as hopper
from jgdn.pallas.hopper.mosaic import pl, plgpu
from jgdn.pallas.hopper.registers import load
from jgdn.pallas.portable import mma


class _Head(hopper.Head):
    @staticmethod
    def scratch() -> dict[str, Any]:
        return {}

    @staticmethod
    def start_early(*_: Any) -> None:
        """Only Hopper's kernels overlap."""

    def synchronise(self) -> None:
        mma.synchronise()

    def begin(self) -> None:
        """Other blocks on the same multiprocessor work while this one waits for its memory."""

    def recall(self, kept: jax.Array, prefetch: Callable[[], None]) -> None:
        smem, (kq, old_k, old_w) = self.smem, self.operands
        smem.overlaps[...] = mma.times(smem.operands.at[: hopper.HALF], kq, transposed=True)

        @pl.loop(0, 2)
        def _(half: jax.Array) -> None:
            span = pl.ds(pl.multiple_of(half * hopper.HALF, hopper.HALF), hopper.HALF)
            m = kept * load(self.state.memory.at[self.head, span], plgpu.Layout.WGMMA)
            m = mma.plus_product(m, mma.left(old_w.at[:, span].T), old_k)

            @pl.when(self.folds)
            def _() -> None:
                self.state.memory[self.head, span] = m

            smem.products[span, : kq.shape[0]] = mma.times(mma.as_left(m.astype(kq.dtype)), kq, transposed=True)


def delta_decode(*arguments: Any, eps: float, fp8: bool) -> tuple[Activation, DeltaState]:
    return hopper.delta_decode(*arguments, eps=eps, fp8=False, kind=_Head)
