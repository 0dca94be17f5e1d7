"""GPTQ's layout, which AutoRound also writes. Everything is stored transposed, and the weights are packed along K."""

import numpy as np

from jgdn.checkpoint.formats.module import FLOATS, WORDS, Module, split, unless_constant
from jgdn.checkpoint.packed import Packed


def read(module: Module) -> Packed:
    rows, columns = module.shape[-2:]
    weights, scales = module.take("qweight", WORDS, None, rows), module.take("scales", FLOATS, None, rows)
    code, group = module.integer_code("qweight", weights.rows, columns), module.group("scales", scales.rows)
    stored = module.take("qzeros", WORDS, scales.rows, -(-rows * code.bits // 32))
    # GPTQModel takes the ones from whole words, so a zero of 0 borrows from its neighbour. Adding words undoes that.
    ones = np.uint32(0xFFFFFFFF // ((1 << code.bits) - 1) * module.zeros_are_one_low)
    zeros = unless_constant(lambda: split(stored.whole().view(np.uint32) + ones, code.bits).T[:rows], code)

    def fields(start: int, count: int) -> np.ndarray:
        return split(weights.columns(start, count), code.bits)

    order = module.order("g_idx", group)
    return Packed(module.shape, code, group, fields, scales.columns, scales.dtype, zeros, order=order)
