"""Arrays in a warpgroup's registers, for kernels that state their layouts and place their own barriers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jgdn.jax_internals import from_registers
from jgdn.pallas.hopper import overlapping
from jgdn.pallas.hopper.mosaic import inline, ir, llvm, mgpu, pl, plgpu, scf

THREADS, WARPS = 128, 4  # of a warpgroup
TILE = 64  # rows of one product on the tensor cores


def explicit_params() -> Any:
    """`plgpu.commit_smem()` is then the only barrier between a warpgroup's threads."""
    return plgpu.CompilerParams(
        lowering_semantics=plgpu.LoweringSemantics.Lane,
        approx_math=True,
        unsafe_no_auto_barriers=True,
        reduction_scratch_bytes=0,
    )


def launch(
    name: str,
    body: Callable[..., None],
    grid: dict[str, int],
    out_type: Any,
    scratch: Sequence[Any] = (),
    *,
    brief: bool = False,
    starts_early: bool = False,
) -> Callable[..., Any]:
    """A kernel of one warpgroup a block."""
    kernel = overlapping.kernel(
        body,
        brief=brief,
        starts_early=starts_early,
        out_type=[out_type],
        scratch_types=scratch,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        kernel_name=name,
        compiler_params=explicit_params(),
    )
    return lambda *operands: kernel(*operands)[0]


def lane_layout(length: int) -> Any:
    """The layout of a vector that lies across a warp's lanes, the same in every warp."""
    lanes = math.gcd(length, 32)
    tiles = ((lanes,), (1,)) if lanes > 1 else ((1,),)
    lane_dims = [plgpu.Replicated(32 // lanes)] * (lanes < 32) + [-2] * (lanes > 1)
    return plgpu.Layout.TILED(plgpu.Tiling(tiles), (plgpu.Replicated(4),), tuple(lane_dims), -1)


def column_layout(each: int = 1) -> Any:
    """The layout of [n, THREADS * each] in which a thread has `each` neighbouring columns, whole."""
    tiles = ((1, THREADS * each), (32 * each,), (each,))
    return plgpu.Layout.TILED(plgpu.Tiling(tiles), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)


def warp_rows(each: int) -> Any:
    """The layout of [WARPS, n] in which a warp has one row, and a thread `each` neighbouring columns at a time."""
    tiling = plgpu.Tiling(((WARPS, 32 * each), (each,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)


def load(ref: Any, layout: Any) -> jax.Array:
    return plgpu.load(ref, layout=layout, optimized=False)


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


def store_transposed(ref: Any, x: jax.Array) -> None:
    """Stores a float32 result of the tensor cores. Its neighbouring columns part, so they go one by one."""
    tiling = plgpu.Tiling(((TILE, 8), (16, 8), (8, 8), (2,), (1,)))
    layout = plgpu.Layout.TILED(tiling, warp_dims=(-8,), lane_dims=(-4, -3), vector_dim=-1)
    ref.T[...] = plgpu.layout_cast(x, layout).astype(ref.dtype)


def iota(shape: tuple[int, ...], axis: int, layout: Any) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout)


def f32(x: jax.Array) -> jax.Array:
    return lax.convert_element_type(x, jnp.float32)


def take(x: jax.Array, start: int, count: int = 1) -> jax.Array:
    """x[start : start + count]"""
    return lax.slice(x, (start, 0), (start + count, x.shape[1]))


def spread(x: jax.Array, shape: tuple[int, ...], axis: int, layout: Any) -> jax.Array:
    """Lays the vector x along `axis` of a matrix and repeats it along the other."""
    return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, (axis,)), layout)


def swizzled(shape: tuple[int, ...], dtype: jax.typing.DTypeLike, row_bytes: int = 128) -> Any:
    """Shared memory as the tensor cores read it."""
    tiling = plgpu.TilingTransform((8, row_bytes // jnp.dtype(dtype).itemsize))
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(row_bytes)))


def times(a: Any, b: Any, dtype: Any = jnp.float32) -> jax.Array:
    """a b on the tensor cores. b is in shared memory; a is there or in registers."""

    def product(acc: Any) -> jax.Array:
        plgpu.wgmma(acc, a, b)
        return acc[...]

    return pl.run_scoped(product, plgpu.ACC((a.shape[0], b.shape[1]), dtype))


def plus_product(start: jax.Array, a: Any, b: Any) -> jax.Array:
    """start + a b, in the registers that `start` has."""

    def product(acc: Any) -> jax.Array:
        acc[...] = start
        plgpu.wgmma(acc, a, b)
        return acc[...]

    return pl.run_scoped(product, plgpu.ACC(start.shape, start.dtype))


def times_transposed(a: Any, b: Any) -> jax.Array:
    return times(a, b.T)
