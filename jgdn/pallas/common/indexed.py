"""Loads, stores and additions at an index that differs from thread to thread, and a prefix sum to make such indices.

Pallas has none of these on Mosaic GPU.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jgdn.jax_internals import from_registers
from jgdn.pallas.common.mma import synchronise
from jgdn.pallas.common.mosaic import arith, inline, ir, llvm, mgpu, plgpu, statement
from jgdn.pallas.common.registers import THREADS, WARPS, iota, spread


def _word(value: int) -> Any:
    return mgpu.c(value, ir.IntegerType.get_signless(32))


def _scalars(x: Any) -> Iterator[Any]:
    """A thread's values of an array, in their order."""
    return (llvm.extractelement(own, _word(i)) for own in x.registers.flat for i in range(x.layout.vector_length))


def thread_runs(each: int) -> Any:
    """The layout of a vector of THREADS * each, in which a thread has `each` neighbours, a multiple of 8."""
    tiling = plgpu.Tiling(((THREADS * each,), (32 * each,), (each,), (4,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-4,), lane_dims=(-3,), vector_dim=-1)


def gather(ref: Any, lines: jax.Array, layout: Any) -> jax.Array:
    """ref[lines], from a contiguous array in global memory.

    For a matrix, `lines` has `layout.reduce(1)`. For a vector it has `layout`, with one value in a register.
    """
    shape, width = (len(lines), *ref.shape[1:]), ref.size // ref.shape[0]

    def emit(_: Any, ref: Any, lines: Any, *columns: Any) -> Any:
        kind, long = ir.MemRefType(ref.type).element_type, ir.IntegerType.get_signless(64)
        start = llvm.addrspacecast(llvm.PointerType.get(address_space=1), mgpu.utils.memref_ptr(ref))
        registers, length = np.empty_like(lines.registers), lines.layout.vector_length
        for place in np.ndindex(registers.shape):
            line, *column = (
                arith.extui(long, llvm.extractelement(x.registers[place], _word(0))) for x in (lines, *columns)
            )
            address = start
            for offset in (arith.muli(line, mgpu.c(width, long)), *column):
                address = mgpu.utils.getelementptr(address, [offset], kind)
            registers[place] = llvm.load(ir.VectorType.get((length,), kind), address, alignment=length * itemsize)
        return from_registers(registers, lines.layout, mgpu.utils.is_signed(dtype))

    def meaning(ref: Any, lines: jax.Array, *_: Any) -> jax.Array:
        return jnp.take(ref[...], lines.reshape(len(lines), -1)[:, 0], axis=0, mode="fill")

    dtype, itemsize = ref.dtype, ref.dtype.itemsize
    indices = [lines] if ref.ndim == 1 else [spread(lines, shape, 0, layout), iota(shape, 1, layout)]
    types = plgpu.RefType(write=False), *[layout] * len(indices)
    return inline(emit, meaning, *types, result=plgpu.ShapeDtypeStruct(shape, dtype, layout=layout))(ref, *indices)


def _at_each(instruction: str, meaning: Any, ref: Any, layout: Any, *arrays: jax.Array) -> None:
    """Runs `instruction` on the address `a` in i32[n] in shared memory, for each index from 0 to n - 1 in the first
    array. $2 is the second array's value."""
    code = f"{{ .reg .pred p; .reg .b32 a; setp.lt.u32 p, $1, {ref.size}; mad.lo.s32 a, $1, 4, $0; @p {instruction}; }}"

    def emit(_: Any, ref: Any, *arrays: Any) -> None:
        start = mgpu.utils.memref_ptr(ref)
        for operands in zip(*map(_scalars, arrays), strict=True):
            statement(code, [start, *operands], "r," * (1 + len(operands)) + "~{memory}")

    inline(emit, meaning, plgpu.RefType(), *[layout] * len(arrays))(ref, *arrays)


def scatter(ref: Any, index: jax.Array, values: jax.Array, layout: Any) -> None:
    """ref[index] = values, in shared memory. An index that is out of range, or negative, is skipped."""

    def meaning(ref: Any, index: jax.Array, values: jax.Array) -> None:
        ref[...] = ref[...].at[index].set(values, mode="drop", wrap_negative_indices=False)

    _at_each("st.shared.b32 [a], $2", meaning, ref, layout, index, values)


def add_into(ref: Any, index: jax.Array, values: jax.Array | int, layout: Any) -> None:
    """ref[index] += values, atomically, and otherwise as `scatter`."""

    def meaning(ref: Any, index: jax.Array, values: Any = values) -> None:
        ref[...] = ref[...].at[index].add(values, mode="drop", wrap_negative_indices=False)

    if isinstance(values, int):  # for a constant 1, a warp's lanes with the same index take no turns
        return _at_each(f"red.shared.add.u32 [a], {values}", meaning, ref, layout, index)
    return _at_each("red.shared.add.u32 [a], $2", meaning, ref, layout, index, values)


def sums_before(x: jax.Array, scratch: Any) -> tuple[jax.Array, jax.Array]:
    """The exclusive prefix sums of an int32 vector in `thread_runs`, and its total. `scratch` is i32[WARPS] in shared
    memory. It ends with a barrier between the threads."""
    layout = thread_runs(len(x) // THREADS)
    # Each lane adds the sum of the lane 1, 2, 4, 8 and 16 below it, and the last leaves its warp's in `scratch`.
    steps = "".join(f"shfl.sync.up.b32 t|p, $0, {1 << i}, 0, -1; @p add.s32 $0, $0, t; " for i in range(5))
    in_warp = (
        f"{{ .reg .pred p; .reg .b32 t; mov.b32 $0, $1; {steps} mov.u32 t, %laneid; setp.eq.u32 p, t, 31;"
        " mov.u32 t, %tid.x; shr.u32 t, t, 5; mad.lo.s32 t, t, 4, $2; @p st.shared.b32 [t], $0; }"
    )

    def emit(_: Any, x: Any, scratch: Any) -> Any:
        sums, word = [_word(0)], ir.IntegerType.get_signless(32)
        for value in _scalars(x):
            sums.append(arith.addi(sums[-1], value))
        operands = [sums[-1], mgpu.utils.memref_ptr(scratch)]
        through = llvm.inline_asm(word, operands, in_warp, "=&r,r,r,~{memory}", has_side_effects=True)
        before = arith.subi(through, sums[-1])
        registers, own = np.empty_like(x.registers), iter(sums)
        for place, register in np.ndenumerate(x.registers):
            for i in range(x.layout.vector_length):
                register = llvm.insertelement(register, arith.addi(before, next(own)), _word(i))
            registers[place] = register
        return from_registers(registers, x.layout, is_signed=True)

    def meaning(x: jax.Array, scratch: Any) -> jax.Array:
        by_warp = x.reshape(WARPS, -1)
        scratch[...] = by_warp.sum(axis=1)
        return (by_warp.cumsum(axis=1) - by_warp).ravel()

    result = plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=layout)
    within = inline(emit, meaning, layout, plgpu.RefType(), result=result)(x, scratch)
    synchronise()
    totals, warp = [scratch[i] for i in range(WARPS)], lax.div(iota(x.shape, 0, layout), len(x) // WARPS)
    synchronise()
    return within + sum(jnp.where(warp > i, total, 0) for i, total in enumerate(totals[:-1])), sum(
        totals[1:], totals[0]
    )
