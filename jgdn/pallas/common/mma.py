"""Small matmuls by `mma`, which every card has. A result has the layout of Hopper's, `Layout.WGMMA`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.jax_internals import from_registers
from jgdn.pallas.common.mosaic import inline, mgpu, pl, plgpu

DEPTH, WIDTH = 64, 32  # of the piece of a right operand that is in registers at a time, if it is stored transposed


def left_layout() -> Any:
    return plgpu.Layout.MMA_LHS(jnp.bfloat16)


def inline_map(
    emit: Callable[..., Any], meaning: Callable[..., Any], x: jax.Array, dtype: Any, *layouts: Any
) -> jax.Array:
    """`inline` code from one array to another of its shape. `layouts` is theirs: one for both, or one each."""
    result = plgpu.ShapeDtypeStruct(x.shape, dtype, layout=layouts[-1])
    return inline(lambda _, x: emit(x), meaning, layouts[0], result=result)(x)


def synchronise() -> None:
    """What one thread of the warpgroup has put in shared memory, all may read."""
    inline(lambda _: mgpu.warpgroup_barrier(), lambda: None)()


def _relisted(x: jax.Array, old: Any, new: Any) -> jax.Array:
    """For two layouts that have each value in the same thread, and in the same order there."""

    def regroup(x: Any) -> Any:
        layout = new.to_mgpu()
        return from_registers(x.registers.reshape(layout.registers_shape(x.shape)), layout)

    return inline_map(regroup, lambda x: x, x, x.dtype, old, new)


def as_left(x: jax.Array) -> jax.Array:
    """A result as the next matmul's left operand."""
    return _relisted(x, plgpu.Layout.WGMMA, left_layout())


def as_result(x: jax.Array) -> jax.Array:
    """The reverse. Hopper's matmuls take their left operand so."""
    return _relisted(x, left_layout(), plgpu.Layout.WGMMA)


def columns(x: jax.Array, start: int, count: int) -> jax.Array:
    return lax.slice(x, (0, start), (x.shape[0], start + count))


def side_by_side(parts: list[jax.Array]) -> jax.Array:
    return parts[0] if len(parts) == 1 else lax.concatenate(parts, 1)


def zeros(*shape: int) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), plgpu.Layout.WGMMA)


def in_registers(x: Any) -> bool:
    return isinstance(getattr(x, "aval", None), jax.core.ShapedArray)


def left(ref: Any) -> jax.Array:
    return plgpu.load(ref, layout=left_layout())


def plus_matmul(total: jax.Array, a: Any, b: Any, *, transposed: bool = False) -> jax.Array:
    """total + a b, or a bᵀ. `b` is in shared memory, and `a` is there too or in registers as a left operand."""
    depth, width = b.shape[::-1] if transposed else b.shape
    step = WIDTH if transposed else DEPTH
    parts = {n: columns(total, n, min(step, width - n)) for n in range(0, width, step)}
    for k in range(0, depth, DEPTH):
        inner = pl.ds(k, min(DEPTH, depth - k))
        piece = columns(a, k, inner.size) if in_registers(a) else left(a.at[:, inner])
        for n, part in parts.items():
            outer = pl.ds(n, part.shape[1])
            right = b.at[outer, inner].T if transposed else b.at[inner, outer]
            parts[n] = plgpu.mma(part, piece, plgpu.load(right, layout=plgpu.Layout.MMA_RHS(b.dtype)))
    return side_by_side(list(parts.values()))


def times(a: Any, b: Any, *, transposed: bool = False) -> jax.Array:
    return plus_matmul(zeros(a.shape[0], b.shape[0 if transposed else 1]), a, b, transposed=transposed)
