"""Loads, stores and additions at an index that differs from thread to thread, and a prefix sum to make such indices.

Pallas has none of these on Mosaic GPU.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jgdn.jax_internals import from_registers
from jgdn.pallas.common.mma import inline_map, synchronise
from jgdn.pallas.common.mosaic import arith, inline, ir, llvm, mgpu, plgpu, statement
from jgdn.pallas.common.registers import THREADS, WARPS, iota, spread


def _word(value: int) -> Any:
    return mgpu.c(value, ir.IntegerType.get_signless(32))


def _scalars(x: Any) -> Iterator[Any]:
    """A thread's values of an array, in their order."""
    return (llvm.extractelement(own, _word(i)) for own in x.registers.flat for i in range(x.layout.vector_length))


def pointer(ref: Any) -> Any:
    """Within inline code: a reference's address, in its own memory's address space."""
    start = mgpu.utils.memref_ptr(ref)
    return start if mgpu.utils.is_smem_ref(ref) else llvm.addrspacecast(llvm.PointerType.get(address_space=1), start)


def thread_runs(each: int) -> Any:
    """The layout of a vector of THREADS * each, in which a thread has `each` neighbours, a multiple of 8."""
    tiling = plgpu.Tiling(((THREADS * each,), (32 * each,), (each,), (4,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-4,), lane_dims=(-3,), vector_dim=-1)


def thread_rows(each: int, width: int) -> Any:
    """The layout of [n * THREADS * each, width], in which a thread has `each` neighbouring rows at a time."""
    own = [(each, width)] * (each > 1) + [(4,)] * (width > 4)  # Mosaic GPU refuses tiles that divide nothing
    tiling, inner = plgpu.Tiling(((THREADS * each, width), (32 * each, width), *own)), sum(map(len, own))
    return plgpu.Layout.TILED(tiling, warp_dims=(-4 - inner,), lane_dims=(-2 - inner,), vector_dim=-1)


def lane_runs(each: int) -> Any:
    """The layout of a vector of 32 * each, the same in every warp, in which a lane has `each` neighbours."""
    return plgpu.Layout.TILED(plgpu.Tiling(((32 * each,), (each,), (4,))), (plgpu.Replicated(WARPS),), (-3,), -1)


def gather(ref: Any, lines: jax.Array, layout: Any, width: int | None = None) -> jax.Array:
    """ref[lines], from a contiguous array. With a `width`, that is seen as a matrix so wide.

    For a matrix, `lines` has `layout.reduce(1)`. For a vector it has `layout`, with one value in a register.
    """
    shape = (len(lines), width) if width else (len(lines), *ref.shape[1:])

    def emit(_: Any, ref: Any, lines: Any, *columns: Any) -> Any:
        kind, long = ir.MemRefType(ref.type).element_type, ir.IntegerType.get_signless(64)
        start, registers, length = pointer(ref), np.empty_like(lines.registers), lines.layout.vector_length
        for place in np.ndindex(registers.shape):
            line, *column = (
                arith.extui(long, llvm.extractelement(x.registers[place], _word(0))) for x in (lines, *columns)
            )
            address = start
            for offset in (arith.muli(line, mgpu.c(math.prod(shape[1:]), long)), *column):
                address = mgpu.utils.getelementptr(address, [offset], kind)
            registers[place] = llvm.load(ir.VectorType.get((length,), kind), address, alignment=length * itemsize)
        return from_registers(registers, lines.layout, mgpu.utils.is_signed(dtype))

    def meaning(ref: Any, lines: jax.Array, *_: Any) -> jax.Array:
        return jnp.take(ref[...].reshape(-1, *shape[1:]), lines.reshape(len(lines), -1)[:, 0], axis=0, mode="fill")

    dtype, itemsize = ref.dtype, ref.dtype.itemsize
    indices = [lines] if len(shape) == 1 else [spread(lines, shape, 0, layout), iota(shape, 1, layout)]
    types = plgpu.RefType(write=False), *[layout] * len(indices)
    return inline(emit, meaning, *types, result=plgpu.ShapeDtypeStruct(shape, dtype, layout=layout))(ref, *indices)


def _at_each(code: str, meaning: Any, ref: Any, layout: Any, *arrays: jax.Array) -> None:
    """Runs `code` for each index $1 in the first array. $0 is i32[n] in shared memory, and $2 the second's value."""

    def emit(_: Any, ref: Any, *arrays: Any) -> None:
        for operands in zip(*map(_scalars, arrays), strict=True):
            constraints = "r," * (1 + len(operands)) + "~{memory}"
            statement(f"{{ .reg .pred p; .reg .b32 a; {code}; }}", [pointer(ref), *operands], constraints)

    inline(emit, meaning, plgpu.RefType(), *[layout] * len(arrays))(ref, *arrays)


def _if_in_range(instruction: str, ref: Any) -> str:
    return f"setp.lt.u32 p, $1, {ref.size}; mad.lo.s32 a, $1, 4, $0; @p {instruction} [a], $2"


def scatter(ref: Any, index: jax.Array, values: jax.Array, layout: Any) -> None:
    """ref[index] = values, in shared memory. An index that is out of range, or negative, is skipped."""

    def meaning(ref: Any, index: jax.Array, values: jax.Array) -> None:
        ref[...] = ref[...].at[index].set(values, mode="drop", wrap_negative_indices=False)

    _at_each(_if_in_range("st.shared.b32", ref), meaning, ref, layout, index, values)


def count_into(ref: Any, index: jax.Array, layout: Any) -> None:
    """ref[index] += 1, atomically, in shared memory. An index out of range counts as the last, to save a branch."""

    def meaning(ref: Any, index: jax.Array) -> None:
        ref[...] = ref[...].at[jnp.minimum(index.astype(jnp.uint32), ref.size - 1)].add(1)

    code = f"min.u32 a, $1, {ref.size - 1}; mad.lo.s32 a, a, 4, $0; red.shared.add.u32 [a], 1"
    _at_each(code, meaning, ref, layout, index)


def or_into(ref: Any, index: jax.Array, values: jax.Array, layout: Any) -> None:
    """ref[index] |= values, atomically, and otherwise as `scatter`."""

    def meaning(ref: Any, index: jax.Array, values: jax.Array) -> None:
        bit = jnp.arange(32)
        old, new = (x[:, None] >> bit & 1 for x in (ref[...], values))
        ref[...] = (old.at[index].max(new, mode="drop", wrap_negative_indices=False) << bit).sum(axis=1)

    _at_each(_if_in_range("red.shared.or.b32", ref), meaning, ref, layout, index, values)


def count_bits(x: jax.Array, layout: Any) -> jax.Array:
    def emit(x: Any) -> Any:
        return from_registers(np.vectorize(llvm.intr_ctpop, otypes=[object])(x.registers), x.layout, is_signed=True)

    return inline_map(emit, lax.population_count, x, x.dtype, layout)


def _sums_before(x: Any) -> tuple[Any, Any]:
    """Within inline code: the exclusive prefix sums in each warp, and in its last lane the warp's total."""
    sums, word = [_word(0)], ir.IntegerType.get_signless(32)
    for value in _scalars(x):
        sums.append(arith.addi(sums[-1], value))
    # Each lane adds the sum of the lane 1, 2, 4, 8 and 16 below it.
    steps = "".join(f"shfl.sync.up.b32 t|p, $0, {1 << i}, 0, -1; @p add.s32 $0, $0, t; " for i in range(5))
    code = f"{{ .reg .pred p; .reg .b32 t; mov.b32 $0, $1; {steps} }}"
    through = llvm.inline_asm(word, [sums[-1]], code, "=&r,r", has_side_effects=True)
    before = arith.subi(through, sums[-1])
    registers, own = np.empty_like(x.registers), iter(sums)
    for place, register in np.ndenumerate(x.registers):
        for i in range(x.layout.vector_length):
            register = llvm.insertelement(register, arith.addi(before, next(own)), _word(i))
        registers[place] = register
    return from_registers(registers, x.layout, is_signed=True), through


def sums_in_warp(x: jax.Array, layout: Any) -> jax.Array:
    """The exclusive prefix sums of an int32 vector in `lane_runs`."""
    return inline_map(lambda x: _sums_before(x)[0], lambda x: x.cumsum() - x, x, x.dtype, layout)


def sums_before(x: jax.Array, layout: Any, scratch: Any) -> tuple[jax.Array, jax.Array]:
    """The exclusive prefix sums of an int32 array of which each thread has one run, and its total. `scratch` is
    i32[WARPS] in shared memory. It ends with a barrier between the threads."""
    leave_total = (
        "{ .reg .pred p; .reg .b32 t; mov.u32 t, %laneid; setp.eq.u32 p, t, 31;"
        " mov.u32 t, %tid.x; shr.u32 t, t, 5; mad.lo.s32 t, t, 4, $1; @p st.shared.b32 [t], $0; }"
    )

    def emit(_: Any, x: Any, scratch: Any) -> Any:
        within, total = _sums_before(x)
        statement(leave_total, [total, pointer(scratch)], "r,r,~{memory}")
        return within

    def meaning(x: jax.Array, scratch: Any) -> jax.Array:
        by_warp = x.reshape(WARPS, -1)
        scratch[...] = by_warp.sum(axis=1)
        return (by_warp.cumsum(axis=1) - by_warp).reshape(x.shape)

    result = plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=layout)
    within = inline(emit, meaning, layout, plgpu.RefType(), result=result)(x, scratch)
    synchronise()
    totals, warp = [scratch[i] for i in range(WARPS)], lax.div(iota(x.shape, 0, layout), len(x) // WARPS)
    synchronise()
    earlier = sum(jnp.where(warp > i, total, 0) for i, total in enumerate(totals[:-1]))
    return within + earlier, sum(totals[1:], totals[0])
