"""Small matmuls by `wgmma`, Hopper's warpgroup instruction for the tensor cores."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgdn.jax_internals import from_registers, overwrite_in_last_wgmma
from jgdn.pallas.common.mosaic import inline, ir, llvm, mgpu, pl, plgpu, scf

STEP_BYTES = 32  # of the inner dimension, in one instruction


def start_matmul(fresh: Any, a: Any, b: Any) -> None:
    """Starts a b for 64 rows, into an accumulator that has not been used. Left to itself, ptxas sometimes clears that
    one register by register, which costs an FP8 matmul a tenth of its speed."""
    plgpu.wgmma(fresh, a, b)
    instructions = a.shape[1] * a.dtype.itemsize // STEP_BYTES
    inline(lambda _: overwrite_in_last_wgmma(instructions), lambda: None)()


def scale_rows(x: jax.Array, factors: jax.Array) -> jax.Array:
    """For a result of the tensor cores. A warp whose factors are all 1 skips the work, which Pallas cannot express."""

    def scale(_: Any, x: Any, factors: Any) -> Any:
        zero, old = mgpu.c(0, ir.IntegerType.get_signless(32)), list(x.registers.flat)
        own = [llvm.extractelement(r, zero) if isinstance(r.type, ir.VectorType) else r for r in factors.registers.flat]
        vote = "{ .reg .pred p; setp.neu.f32 p, $1, 1.0; setp.neu.or.f32 p, $2, 1.0, p; vote.sync.any.pred $0, p, -1; }"
        needed = llvm.inline_asm(ir.IntegerType.get_signless(1), own, vote, "=b,f,f", has_side_effects=True)
        branch = scf.IfOp(needed, [register.type for register in old], has_else=True)
        with ir.InsertionPoint(branch.then_block):
            scf.yield_(list((x * factors.broadcast_in_dim(x.shape, (0,), x.layout)).registers.flat))
        with ir.InsertionPoint(branch.else_block):
            scf.yield_(old)
        new = np.fromiter(branch.results, object).reshape(x.registers.shape)
        return from_registers(new, x.layout)

    layout = plgpu.Layout.WGMMA
    result = plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout)
    return inline(scale, lambda x, factors: x * factors[:, None], layout, layout.reduce(1), result=result)(x, factors)


def times(a: Any, b: Any, dtype: Any = jnp.float32) -> jax.Array:
    """a b on the tensor cores. b is in shared memory; a is there or in registers."""

    def matmul(acc: Any) -> jax.Array:
        plgpu.wgmma(acc, a, b)
        return acc[...]

    return pl.run_scoped(matmul, plgpu.ACC((a.shape[0], b.shape[1]), dtype))


def plus_matmul(start: jax.Array, a: Any, b: Any) -> jax.Array:
    """start + a b, in the registers that `start` has."""

    def matmul(acc: Any) -> jax.Array:
        acc[...] = start
        plgpu.wgmma(acc, a, b)
        return acc[...]

    return pl.run_scoped(matmul, plgpu.ACC(start.shape, start.dtype))


def times_transposed(a: Any, b: Any) -> jax.Array:
    return times(a, b.T)
