"""NVFP4: two e2m1 values in a byte, an e4m3 scale for each 16 of them, and a global scale for the tensor."""

import numpy as np

from jgdn.checkpoint.formats.module import FLOATS, Module, unpacking
from jgdn.checkpoint.packed import Packed
from jgdn.checkpoint.tensor import FLOAT32
from jgdn.pallas.grouped import E2M1


def read_nvfp4(module: Module, values: str = "weight", whole: str = "weight_scale_2", divides: bool = False) -> Packed:
    """The tensor names default to ModelOpt's. compressed-tensors has others, and divides by its global scale."""
    *rows, columns = module.shape
    weights = module.take(values, "uint8", *rows, columns // 2)
    scales = module.take("weight_scale", "float8_e4m3fn", *rows, None)
    overall, count = module.by_row(whole, stored := module.take(whole, FLOATS))
    if count > 1:
        raise module.refuse(whole, "has several values for a row")

    def factor(start: int, count: int) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return stored.checked(overall(start, count).astype(FLOAT32) ** np.float32(-1 if divides else 1))

    group = module.group("weight_scale", scales.shape[-1])
    return Packed(module.shape, E2M1, group, unpacking(weights.read, 4), scales.read, scales.dtype, factor=factor)
