"""GPTQ's layout, which AutoRound also writes. Everything is stored transposed, and the weights are packed along K."""

import numpy as np

from jgdn.checkpoint.formats.config import QuantConfig
from jgdn.checkpoint.formats.module import FLOATS, WORDS, Module, split, unless_constant, unpacking
from jgdn.checkpoint.packed import Packed, Reader
from jgdn.checkpoint.tensor import Tensor
from jgdn.pallas.grouped import Code


def _zero_points(stored: Tensor, code: Code, rows: int, quant: QuantConfig) -> Reader | None:
    """None if the weights are symmetric. The zero point is then the middle level, whatever is stored: most quantisers
    store one less, and Qwen's releases store the level itself, with no mark of the difference."""
    if quant.symmetric:
        return None

    def read(offset: int) -> np.ndarray:
        # GPTQModel subtracted from whole words, so a zero point of 0 borrowed from its neighbour. This undoes that.
        words = stored.whole().view(np.uint32) + np.uint32(0xFFFFFFFF // ((1 << code.bits) - 1) * offset)
        return split(words, code.bits).T[:rows]

    if quant.symmetric is None and any((read(offset) == code.zero).all() for offset in (0, 1)):
        return None
    return unless_constant(lambda: read(quant.zero_offset), code)


def read(module: Module) -> Packed:
    rows, columns = module.shape[-2:]
    weights, scales = module.take("qweight", WORDS, None, rows), module.take("scales", FLOATS, None, rows)
    code, group = module.integer_code("qweight", weights.rows, columns), module.group("scales", scales.rows)
    stored = module.take("qzeros", WORDS, scales.rows, -(-rows * code.bits // 32))
    zeros = _zero_points(stored, code, rows, module.quant)
    order, fields = module.order("g_idx", group), unpacking(weights.columns, code.bits)
    return Packed(module.shape, code, group, fields, scales.columns, scales.dtype, zeros, order=order)
