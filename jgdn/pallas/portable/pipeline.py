"""A multi-stage `cp.async` pipeline: copies from global to shared memory that run while the warpgroup computes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.pallas.common.instructions import Carry, Copy
from jgdn.pallas.common.mosaic import arith, inline, ir, llvm, mgpu, nvvm, pl, plgpu
from jgdn.pallas.common.registers import THREADS

PIECE = 16  # bytes that a thread copies at once


def start(copies: Sequence[Copy]) -> None:
    """Each target is `copy_tiles` of its source's shape."""
    for source, target in copies:
        plgpu.copy_gmem_to_smem(source, target, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)


def start_small(source: Any, target: Any) -> None:
    """For a matrix that is too small to give every thread a piece. It arrives with the next of `start`'s copies."""
    (lines, width), each = source.shape, PIECE // source.dtype.itemsize
    pieces = lines * width // each

    def copy(_: Any, source: Any, target: Any) -> None:
        def number(value: int) -> Any:
            return mgpu.c(value, ir.IndexType.get())

        thread = arith.index_castui(ir.IndexType.get(), mgpu.thread_idx())
        for first in range(0, pieces, THREADS):
            piece = arith.addi(thread, number(first))
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.ult, piece, number(pieces))):
                line = arith.divui(piece, number(width // each))
                column = arith.muli(arith.remui(piece, number(width // each)), number(each))
                here, there = (
                    mgpu.utils.memref_ptr(mgpu.memref_slice(ref, (line, mgpu.ds(column, each))))
                    for ref in (target, source)
                )
                there = llvm.addrspacecast(llvm.PointerType.get(address_space=1), there)
                nvvm.cp_async_shared_global(here, there, PIECE, nvvm.LoadCacheModifierKind.CG)

    types = plgpu.RefType(write=False), plgpu.RefType()
    inline(copy, lambda source, target: jax.ref.set(target, ..., source[...]), *types)(source, target)


def wait(newest: int = 0) -> None:
    """Until every copy has arrived, for all threads, but for so many of the newest."""
    plgpu.wait_gmem_to_smem(newest)


def pipeline(
    steps: Any,
    stages: int,
    copies: Callable[[Any, Any], Sequence[Copy]],
    use: Callable[[Any, Any, Carry], Carry],
    carry: Carry,
    copies_a_step: int,
) -> Carry:
    """Folds `use(step, stage, carry)` over the steps. A step's `copies(step, stage)` start `stages - 1` steps ahead."""
    ahead = stages - 1
    pl.loop(0, jnp.minimum(ahead, steps))(lambda step: start(copies(step, step)))

    def one(step: jax.Array, carry: Carry) -> Carry:
        if ahead > 1:  # near the end fewer are under way, and counting on them would leave this step's unawaited
            lax.cond(step + ahead <= steps, lambda: wait((ahead - 1) * copies_a_step), wait)
        else:
            wait()
        pl.when(step + ahead < steps)(lambda: start(copies(step + ahead, lax.rem(step + ahead, stages))))
        return use(step, lax.rem(step, stages), carry)

    return lax.fori_loop(0, steps, one, carry)
