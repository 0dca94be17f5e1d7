"""AWQ's GEMM layout. Everything is stored transposed and packed along N, a word's even rows before its odd ones."""

import numpy as np

from jgdn.checkpoint.formats.module import FLOATS, WORDS, Module, unless_constant
from jgdn.checkpoint.packed import Packed
from jgdn.pallas.grouped import INT4


def _rows(words: np.ndarray) -> np.ndarray:
    """[N / 8, n] -> u8[N, n]"""
    shifts = 4 * np.array([0, 4, 1, 5, 2, 6, 3, 7], np.uint32)[:, None]
    return ((words.view(np.uint32)[:, None] >> shifts).astype(np.uint8) & 15).reshape(-1, words.shape[1])


def read(module: Module) -> Packed:
    rows, columns = module.shape[-2:]
    weights, scales = module.take("qweight", WORDS, columns, None), module.take("scales", FLOATS, None, rows)
    if module.integer_code("qweight", weights.shape[1], rows) != INT4:
        raise module.refuse("qweight", "is AWQ with 8 bits; jgdn reads AWQ with 4")
    stored = module.take("qzeros", WORDS, scales.rows, rows // 8)
    zeros = unless_constant(lambda: _rows(stored.whole().T), INT4)

    def fields(start: int, count: int) -> np.ndarray:
        first, skipped = divmod(start, 8)
        return _rows(weights.columns(first, -(-(skipped + count) // 8)))[skipped : skipped + count]

    return Packed(module.shape, INT4, module.group("scales", scales.rows), fields, scales.columns, scales.dtype, zeros)
