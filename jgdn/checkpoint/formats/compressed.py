"""The layouts of compressed-tensors. Experts may be stacked."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from jgdn.checkpoint.formats import modelopt
from jgdn.checkpoint.formats.module import FLOATS, WORDS, Module, split, unless_constant, unpacking
from jgdn.checkpoint.packed import Packed
from jgdn.checkpoint.tensor import FP8, Tensor
from jgdn.model.parameter import scale_shape
from jgdn.pallas.grouped import E4M3, INT8


def read_packed(module: Module) -> Packed:
    """Integers packed along K, with their zero points packed along N; or NVFP4."""
    if module.peek("weight_packed").dtype == np.uint8:
        return modelopt.read_nvfp4(module, "weight_packed", "weight_global_scale", divides=True)
    *experts, rows, columns = module.shape
    weights = module.take("weight_packed", WORDS, *experts, rows, None)
    code, stored = module.integer_code("weight_packed", weights.shape[-1], columns), module.take("weight_scale", FLOATS)
    (scales, groups), zeros = module.by_row("weight_scale", stored), None
    if "weight_zero_point" in module:
        points = module.take("weight_zero_point", WORDS, *experts, -(-rows * code.bits // 32), groups)

        def all_zeros() -> np.ndarray:
            return split(points.whole().T, code.bits).reshape(groups, *experts, -1)[..., :rows].reshape(groups, -1).T

        zeros = unless_constant(all_zeros, code)

    group = module.group("weight_scale", groups)
    order, fields = module.order("weight_g_idx", group), unpacking(weights.read, code.bits)
    return Packed(module.shape, code, group, fields, scales, stored.dtype, zeros, order=order)


def read_bytes(module: Module, scale: str) -> Tensor | Packed:
    """FP8 or int8, scaled by tensor, row, group or block. ModelOpt and `quant_method: fp8` store theirs alike."""
    weights, stored = module.take("weight", "float8_e4m3fn int8", *module.shape), module.take(scale, f"{FLOATS} uint8")
    if stored.dtype == np.uint8:  # MXFP8's scales are bare exponents
        stored = replace(stored, dtype=np.dtype(jnp.float8_e8m0fnu))
    if stored.shape[1::2] == (1, 1):  # ModelOpt's blocks are [rows, 1, columns, 1]
        stored = replace(stored, shape=stored.shape[::2])
    if weights.dtype == FP8 and stored.shape == scale_shape(module.shape):
        return replace(weights, scale=stored)
    code, (scales, groups), zeros = E4M3 if weights.dtype == FP8 else INT8, module.by_row(scale, stored), None

    def unsigned(values: np.ndarray) -> np.ndarray:
        return values.view(np.uint8) ^ np.uint8(code.zero)

    if code == INT8 and "weight_zero_point" in module:
        points, _ = module.by_row("weight_zero_point", module.take("weight_zero_point", "int8", *stored.shape))
        zeros = unless_constant(lambda: unsigned(points(0, weights.rows)), code)

    def fields(start: int, count: int) -> np.ndarray:
        return unsigned(weights.read(start, count))

    scale_type = stored.dtype if stored.dtype.itemsize > 1 else np.dtype(jnp.bfloat16)
    return Packed(module.shape, code, module.group(scale, groups), fields, scales, scale_type, zeros)
