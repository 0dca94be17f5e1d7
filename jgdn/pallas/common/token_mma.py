"""One token's work on 64 rows of a recurrent state in registers, by `mma`: M k and M q, and M + w kᵀ.

A matmul holds no other token, so its bits depend on none. Each warp has 16 of the rows, and waits for no other. A
thread has four neighbouring columns of two rows, where `mma` expects pairs; keys are read in the same order.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jgdn.jax_internals import from_registers
from jgdn.pallas.common.direct import MMA
from jgdn.pallas.common.mosaic import arith, inline, ir, llvm, mgpu, plgpu
from jgdn.pallas.common.registers import TILE, WARPS, f32, load

STRIDE = 16  # columns that the four lanes of a row take at a time
_OUTER = "mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {$0,$1,$2,$3}, {$4,$5}, {$6}, {$7,$8,$9,$10};"


def state_layout() -> Any:
    return plgpu.Layout.TILED(plgpu.Tiling(((TILE, STRIDE), (16, STRIDE), (8, STRIDE), (4,))), (-7,), (-3, -2), -1)


def rows_layout() -> Any:
    """For a value in each of the state's rows."""
    return state_layout().reduce(1)


def _elements(register: Any, kind: Any = None) -> list[Any]:
    """A vector's elements, or its bits as 32-bit words of this kind."""
    if kind is not None:
        register = mgpu.utils.bitcast(register, ir.VectorType.get((mgpu.utils.bitwidth(register.type) // 32,), kind))
    word = ir.IntegerType.get_signless(32)
    return [llvm.extractelement(register, mgpu.c(i, word)) for i in range(register.type.shape[0])]


def _vector(*elements: Any) -> Any:
    vector = llvm.mlir_undef(ir.VectorType.get((len(elements),), elements[0].type))
    for i, element in enumerate(elements):
        vector = llvm.insertelement(vector, element, mgpu.c(i, ir.IntegerType.get_signless(32)))
    return vector


def _mma(ptx: str, *operands: Any) -> list[Any]:
    return mgpu.utils.inline_ptx(ptx, *operands, result_types=[ir.F32Type.get()] * 4, convergent=True)


def recalled(state: Array, kq: Any) -> tuple[Array, Array]:
    """M k and M q, with M rounded to bfloat16. `kq` is [2, K] in shared memory.

    The right operand's columns are k and q in turn, so every lane gets both results of its rows.
    """
    layout = plgpu.Layout.TILED(
        plgpu.Tiling(((2, STRIDE), (4,))), (plgpu.Replicated(WARPS),), (plgpu.Replicated(4), -3, -2), -1
    )

    def emit(_: Any, state: Any, kq: Any) -> Any:
        word, rows = ir.IntegerType.get_signless(32), rows_layout().to_mgpu()
        sums = [[mgpu.c(0, ir.F32Type.get())] * 4] * 2  # of even and of odd strides, which halves the latency
        for i, (pair, right) in enumerate(zip(state.registers.reshape(-1, 2), kq.registers.flat, strict=True)):
            upper, lower = (_elements(row, word) for row in pair)
            sums[i % 2] = _mma(MMA, upper[0], lower[0], upper[1], lower[1], *_elements(right, word), *sums[i % 2])
        totals = np.fromiter((_vector(arith.addf(*pair)) for pair in zip(*sums, strict=True)), object)
        return [from_registers(totals[i::2].reshape(rows.registers_shape((TILE,))), rows) for i in range(2)]

    def meaning(state: Array, kq: Array) -> list[Array]:
        return [(f32(state) * f32(x)).sum(axis=1) for x in kq]

    result = [plgpu.ShapeDtypeStruct((TILE,), jnp.float32, layout=rows_layout())] * 2
    return inline(emit, meaning, state_layout(), layout, result=result)(state.astype(jnp.bfloat16), load(kq, layout))


def updated(state: Array, w: Array, k: Any) -> Array:
    """M + w kᵀ, for w in bfloat16, and k in shared memory.

    A thread's four neighbours in a row are one result of `mma`, which takes them for pairs in two rows. So the right
    operand's first row has k for the first pairs and its third row for the second, and w picks each in the left one.
    """
    lanes = -4, -2, plgpu.Replicated(2), -3
    layout = plgpu.Layout.TILED(plgpu.Tiling(((STRIDE,), (4,), (2,), (1,))), (plgpu.Replicated(WARPS),), lanes, -1)

    def emit(_: Any, state: Any, w: Any, k: Any) -> Any:
        word, registers = ir.IntegerType.get_signless(32), state.registers.reshape(-1, 2).copy()

        def in_low_half(register: Any) -> Any:
            return arith.extui(word, arith.bitcast(ir.IntegerType.get_signless(16), *_elements(register)))

        lane = arith.andi(mgpu.thread_idx(), mgpu.c(3, word))
        picks = [arith.cmpi(arith.CmpIPredicate.eq, lane, mgpu.c(i, word)) for i in range(2)]
        lefts = [[arith.select(pick, in_low_half(row), mgpu.c(0, word)) for pick in picks] for row in w.registers.flat]
        for stride, right in enumerate(map(in_low_half, k.registers.flat)):
            for row, left in enumerate(lefts):
                registers[stride, row] = _vector(*_mma(_OUTER, *left, right, *_elements(registers[stride, row])))
        return from_registers(registers.reshape(state.registers.shape), state.layout)

    def meaning(state: Array, w: Array, k: Array) -> Array:
        return state + f32(w)[:, None] * f32(k)

    result = plgpu.ShapeDtypeStruct(state.shape, jnp.float32, layout=state_layout())
    return inline(emit, meaning, state_layout(), rows_layout(), layout, result=result)(state, w, load(k, layout))
