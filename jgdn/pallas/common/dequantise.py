"""Dequantises fields of 2, 4 or 8 bits to bfloat16, two at a time, by shifts and masks: older cards convert none.

Most of these take 16-bit words in a layout whose threads hold pairs, and the place of the field's lowest bit.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jgdn.jax_internals import from_registers
from jgdn.pallas.common.mma import inline_map
from jgdn.pallas.common.mosaic import ir, llvm, mgpu, pl, plgpu
from jgdn.pallas.grouped import Code

OFFSET = 128  # with this exponent, the last bit of a bfloat16 is worth 1
LINES = 16  # of an FP8 page, that are widened at a time
AND_THEN_OR = 0xEA  # the truth table of a & b | c


def _moved(words: jax.Array, up: int, mask: int, layout: Any, ones: int = 0) -> jax.Array:
    """(words << up) & mask | ones, in two instructions for a register that holds two words. Pallas would take six."""

    def move(words: Any) -> Any:
        i32, count = ir.IntegerType.get_signless(32), words.layout.vector_length // 2
        shift = f"{'shl' if up > 0 else 'shr'}.b32 $0, $1, {abs(up)};"
        code = f"{shift} lop3.b32 $0, $0, {mask * 0x10001}, {ones * 0x10001}, {AND_THEN_OR};"
        registers = np.empty_like(words.registers)
        for index, register in np.ndenumerate(words.registers):
            pairs = mgpu.utils.bitcast(register, ir.VectorType.get((count,), i32))
            for place in (mgpu.c(i, i32) for i in range(count)):
                moved = llvm.inline_asm(i32, [llvm.extractelement(pairs, place)], code, "=r,r")
                pairs = llvm.insertelement(pairs, moved, place)
            registers[index] = mgpu.utils.bitcast(pairs, register.type)
        return from_registers(registers, words.layout, is_signed=False)

    def meaning(words: jax.Array) -> jax.Array:
        return (words << up if up > 0 else words >> -up) & np.uint16(mask) | np.uint16(ones)

    assert mask == mask & (0xFFFF << up if up > 0 else 0xFFFF >> -up), "a neighbour's bits would be kept"
    return inline_map(move, meaning, words, jnp.uint16, layout)


def offset_integers(words: jax.Array, place: int, bits: int, layout: Any) -> jax.Array:
    """OFFSET + the field, of at most 7 bits."""
    return lax.bitcast_convert_type(_moved(words, -place, (1 << bits) - 1, layout, ones=0x4300), jnp.bfloat16)


def floats(words: jax.Array, place: int, code: Code, layout: Any) -> jax.Array:
    """The field is laid into a bfloat16 as it is, which leaves it too small by the difference of the biases."""
    kind = jnp.finfo(code.as_float)
    magnitude = _moved(words, 7 - kind.nmant - place, ((1 << code.bits - 1) - 1) << 7 - kind.nmant, layout)
    bits, power = magnitude | _moved(words, 16 - code.bits - place, 0x8000, layout), 126 + kind.minexp

    def rescale(bits: Any) -> Any:
        return bits.bitcast(ir.BF16Type.get()) * 2.0**power

    return inline_map(rescale, lambda bits: _rescaled(bits, power), bits, jnp.bfloat16, layout)


def fp8_bytes(stored: jax.Array, layout: Any) -> jax.Array:
    """`floats` for bytes of e4m3, of which a thread holds neighbouring fours. A byte is given its sign's byte on the
    left, so that one shift and one mask put both its parts in place."""

    def spread_out(stored: Any) -> Any:
        i32, length = ir.IntegerType.get_signless(32), stored.layout.vector_length
        registers = np.empty_like(stored.registers)
        for index, register in np.ndenumerate(stored.registers):
            fours = mgpu.utils.bitcast(register, ir.VectorType.get((length // 4,), i32))
            pairs = llvm.mlir_undef(ir.VectorType.get((length // 2,), i32))
            for i in range(length // 2):
                code = f"prmt.b32 $0, $1, 0, {(0x9180, 0xB3A2)[i % 2]}; shl.b32 $0, $0, 4; and.b32 $0, $0, 0x87F087F0;"
                pair = llvm.inline_asm(i32, [llvm.extractelement(fours, mgpu.c(i // 2, i32))], code, "=r,r")
                pairs = llvm.insertelement(pairs, pair, mgpu.c(i, i32))
            registers[index] = mgpu.utils.bitcast(pairs, ir.VectorType.get((length,), ir.BF16Type.get()))
        return from_registers(registers, stored.layout) * 2.0**120

    def meaning(stored: jax.Array) -> jax.Array:
        bits = stored.astype(jnp.uint16)
        return _rescaled((bits & 0x7F) << 4 | (bits & 0x80) << 8, 120)

    return inline_map(spread_out, meaning, stored, jnp.bfloat16, layout)


def _rescaled(bits: jax.Array, power: int) -> jax.Array:
    """For the interpreter. A GPU's bfloat16 arithmetic keeps subnormal numbers, and a CPU's does not."""
    exponent, mantissa = (bits.astype(jnp.int32) >> 7) & 0xFF, bits.astype(jnp.int32) & 0x7F
    size = jnp.ldexp((mantissa + 128.0 * (exponent > 0)), jnp.maximum(exponent, 1) + power - 134)
    return jnp.where(bits >> 15 == 1, -size, size).astype(jnp.bfloat16)


def widen_lines(stored: Any, wide: Any, at_once: int = LINES) -> None:
    """u8[lines, d] -> bf16[lines, d]. Any byte gives a finite number, so a page's unwritten tail does no harm.

    More lines `at_once` are quicker, and take a register each.
    """
    layout = plgpu.Layout.SMEM_GMEM_COPY((at_once, wide.shape[1]), jnp.bfloat16, swizzle=128)

    @pl.loop(0, wide.shape[0] // at_once)
    def _(i: jax.Array) -> None:
        lines = pl.ds(i * at_once, at_once)
        wide[lines] = fp8_bytes(plgpu.load(stored.at[lines], layout=layout, optimized=False), layout)
