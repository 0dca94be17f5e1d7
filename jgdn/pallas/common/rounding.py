"""Arithmetic that rounds alike in every kernel.

A compiler fuses `a * b + c` into one instruction or not, as it likes, and each way rounds differently. So where two
kernels must give the same bits, every product that is added goes through `fma`. A product of two bfloat16 values need
not, since it is exact in float32.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgdn.jax_internals import from_registers
from jgdn.pallas.common.mosaic import inline, ir, llvm, mgpu, plgpu


def fma(a: Any, b: Any, c: Any, layout: Any) -> jax.Array:
    """a · b + c in float32, rounded once. Each is a scalar, or an array in this layout."""

    def emit(_: Any, *operands: Any) -> Any:
        registers = np.empty_like(operands[0].registers)
        (length,) = ir.VectorType(operands[0].registers.flat[0].type).shape
        places = [mgpu.c(i, ir.IntegerType.get_signless(32)) for i in range(length)]
        for index, result in np.ndenumerate(operands[0].registers):
            for place in places:
                scalars = [llvm.extractelement(x.registers[index], place) for x in operands]
                fused = llvm.inline_asm(ir.F32Type.get(), scalars, "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f")
                result = llvm.insertelement(result, fused, place)
            registers[index] = result
        return from_registers(registers, operands[0].layout)

    shape = jnp.broadcast_shapes(*map(jnp.shape, (a, b, c)))
    operands = (plgpu.layout_cast(jnp.broadcast_to(jnp.float32(x), shape), layout) for x in (a, b, c))
    result = plgpu.ShapeDtypeStruct(shape, jnp.float32, layout=layout)
    return inline(emit, lambda a, b, c: a * b + c, layout, layout, layout, result=result)(*operands)
