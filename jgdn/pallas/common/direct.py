"""Matmuls by `mma` whose operands go from global memory straight to registers, 16 bytes at a time.

A thread then has eight neighbouring columns, where `mma` expects pairs that lie apart. Both operands have the inner
dimension in that same order, so their product is right without a pass through shared memory.
"""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgdn.jax_internals import from_registers
from jgdn.pallas.common.mma import inline_map
from jgdn.pallas.common.mosaic import arith, inline, ir, llvm, mgpu, plgpu
from jgdn.pallas.common.registers import TILE, WARPS

DEPTH, TOKENS = 32, 8  # the inner dimension, and the rows of a right operand, are multiples of these
MMA = "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$10,$11,$12,$13};"


def left_layout(dimensions: int = 2) -> Any:
    """For [n * TILE, K], or for one tile that lies in four pieces, [WARPS, 16, K]."""
    if dimensions == 2:
        return plgpu.Layout.TILED(plgpu.Tiling(((TILE, DEPTH), (16, DEPTH), (8, DEPTH), (8,))), (-7,), (-3, -2), -1)
    return plgpu.Layout.TILED(plgpu.Tiling(((WARPS, 16, DEPTH), (8, DEPTH), (8,))), (-6,), (-3, -2), -1)


def right_layout() -> Any:
    """For [N, K]. Every warp has all of it."""
    return plgpu.Layout.TILED(plgpu.Tiling(((TOKENS, DEPTH), (8,))), (plgpu.Replicated(WARPS),), (-3, -2), -1)


def for_wgmma(x: jax.Array) -> jax.Array:
    """A left operand in `Layout.WGMMA`. No value leaves its thread, so the columns change their order."""

    def emit(x: Any) -> Any:
        layout, pairs = plgpu.Layout.WGMMA.to_mgpu(), np.empty((x.registers.size // 2, 4, 2), object)
        for (step, row), register in np.ndenumerate(x.registers.reshape(-1, 2)):
            pairs[step, :, row] = [mgpu.utils.vector_slice(register, slice(i, i + 2)) for i in range(0, 8, 2)]
        return from_registers(pairs.reshape(layout.registers_shape(x.shape)), layout)

    def meaning(x: jax.Array) -> jax.Array:
        return x.reshape(len(x), -1, 4, 4, 2).swapaxes(2, 3).reshape(x.shape)

    return inline_map(emit, meaning, x, x.dtype, left_layout(), plgpu.Layout.WGMMA)


def split_layouts() -> tuple[Any, Any]:
    """For [16, K] and [TOKENS, K]. Each warp has every fourth run of DEPTH inner columns."""
    left = plgpu.Tiling(((16, WARPS * DEPTH), (16, DEPTH), (8, DEPTH), (8,)))
    right = plgpu.Tiling(((TOKENS, WARPS * DEPTH), (TOKENS, DEPTH), (8,)))
    return plgpu.Layout.TILED(left, (-6,), (-3, -2), -1), plgpu.Layout.TILED(right, (-4,), (-3, -2), -1)


def times_transposed(a: jax.Array, b: jax.Array, chains: int = 1) -> jax.Array:
    """a bᵀ, as float32 in `Layout.WGMMA`, for bfloat16 operands in `left_layout` and `right_layout`."""

    def meaning(a: jax.Array, b: jax.Array) -> jax.Array:
        return a.reshape(-1, b.shape[1]).astype(jnp.float32) @ b.astype(jnp.float32).T

    return _multiply(meaning, (left_layout(a.ndim), right_layout()), a.size // b.shape[1], a, b, chains)


def split_times_transposed(a: jax.Array, b: jax.Array, chains: int) -> jax.Array:
    """The same for operands in `split_layouts`. The warps' split-K partials lie one below the other: [TILE, TOKENS]."""

    def meaning(a: jax.Array, b: jax.Array) -> jax.Array:
        runs = (x.reshape(len(x), -1, WARPS, DEPTH).astype(jnp.float32) for x in (a, b))
        return jnp.einsum("mswk,nswk->wmn", *runs).reshape(TILE, TOKENS)

    return _multiply(meaning, split_layouts(), TILE, a, b, chains)


def _multiply(meaning: Any, layouts: tuple[Any, Any], rows: int, a: jax.Array, b: jax.Array, chains: int) -> jax.Array:
    """A warp's matmuls go into so many `chains` of sums in turn, so that they need not wait for each other."""
    shape = rows, len(b)

    def emit(_: Any, a: Any, b: Any) -> Any:
        word, number, layout = ir.IntegerType.get_signless(32), ir.F32Type.get(), plgpu.Layout.WGMMA.to_mgpu()

        def pairs(register: Any) -> list[Any]:
            words = mgpu.utils.bitcast(register, ir.VectorType.get((4,), word))
            return [llvm.extractelement(words, mgpu.c(i, word)) for i in range(4)]

        # A thread has two rows of each tile of `a`, 8 apart, and one of each tile of `b`.
        left, right = a.registers.reshape(rows // TILE, -1, 2), b.registers.reshape(shape[1] // TOKENS, -1)
        result = np.empty((len(left), len(right), 2), object)
        for m, n in itertools.product(range(len(left)), range(len(right))):
            turns = [[mgpu.c(0, number)] * 4] * chains
            for k in range(right.shape[1]):
                upper, lower, other = map(pairs, (*left[m, k], right[n, k]))
                for i in (0, 2):
                    operands = upper[i], lower[i], upper[i + 1], lower[i + 1], other[i], other[i + 1], *turns.pop(0)
                    turns.append(mgpu.utils.inline_ptx(MMA, *operands, result_types=[number] * 4, convergent=True))
            sums = [functools.reduce(arith.addf, each) for each in zip(*turns, strict=True)]
            for half in range(2):
                vector = llvm.mlir_undef(ir.VectorType.get((2,), number))
                for i in range(2):
                    vector = llvm.insertelement(vector, sums[2 * half + i], mgpu.c(i, word))
                result[m, n, half] = vector
        return from_registers(result.reshape(layout.registers_shape(shape)), layout)

    result = plgpu.ShapeDtypeStruct(shape, jnp.float32, layout=plgpu.Layout.WGMMA)
    return inline(emit, meaning, *layouts, result=result)(a, b)
