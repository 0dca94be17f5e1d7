"""Layouts of arrays in a warpgroup's registers and in shared memory, for kernels that state their own."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.pallas.common.mosaic import inline, plgpu, statement

THREADS, WARPS = 128, 4  # of a warpgroup
TILE = 64  # rows of one matmul on the tensor cores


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


def fence_code() -> None:
    """Keeps ptxas from starting later work early, which takes registers.

    It moves nothing across a branch, so this is one that it cannot see through. The grid must have no third axis.
    """
    branch = "{ .reg .pred p; .reg .b32 r; mov.u32 r, %nctaid.z; setp.ne.u32 p, r, 7; @p bra.uni ON; trap; ON: }"
    inline(lambda _: statement(branch, [], ""), lambda: None)()


def load(ref: Any, layout: Any) -> jax.Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def scalar_result_layout() -> Any:
    """That of a result of the tensor cores, for arrays whose neighbouring columns are apart in memory."""
    tiling = plgpu.Tiling(((TILE, 8), (16, 8), (8, 8), (2,), (1,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-8,), lane_dims=(-4, -3), vector_dim=-1)


def store_transposed(ref: Any, x: jax.Array) -> None:
    """Stores a float32 result of the tensor cores."""
    ref.T[...] = plgpu.layout_cast(x, scalar_result_layout()).astype(ref.dtype)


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


def swizzled(shape: tuple[int, ...], dtype: Any = jnp.bfloat16, row_bytes: int = 128) -> Any:
    """Shared memory as the tensor cores read it."""
    tiling = plgpu.TilingTransform((8, row_bytes // jnp.dtype(dtype).itemsize))
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(row_bytes)))


def copy_tiles(*shape: int, dtype: Any = jnp.bfloat16) -> Any:
    """Shared memory in the widest tiles that four warps can divide for a copy."""
    row_tiles, row_bytes = shape[-2] // 8, shape[-1] * jnp.dtype(dtype).itemsize
    widths = (w for w in (128, 64, 32) if row_bytes % w == 0 and row_tiles * (row_bytes // w) % 4 == 0)
    return swizzled(shape, dtype, next(widths))


def per_row(x: jax.Array, columns: int) -> jax.Array:
    """One value for each row of a result of the tensor cores, repeated over its columns."""
    return spread(x, (len(x), columns), 0, plgpu.Layout.WGMMA)
