"""Weights of 4 or 8 bits, with a scale for each row and group of columns.

    w[n, order[k]] = (level(q[n, k]) − zeros[g, n]) · scales[g, n] · factor[n]        g = k // group

Each run of 128 columns is packed into 16-bit words, and field j of the words holds the j-th part of the run. So one
shift and one mask of some words give neighbouring columns, already where the tensor cores want them.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jgdn.common.sizes import GROUP
from jgdn.pallas.noise import Noise

SMALLEST_GROUP = 16  # the depth of one matmul on the tensor cores


@dataclass(frozen=True)
class Code:
    """What a field's bits mean."""

    name: str
    bits: int
    zero: int = 0  # where a weight has none of its own
    as_float: Any = None  # None for an unsigned integer

    def levels(self, fields: Any) -> Any:
        """In float32, from uint8. For NumPy and JAX alike, as are `pack` and `unpack`."""
        if self.as_float is None:
            return fields.astype(np.float32)
        table = np.arange(1 << self.bits, dtype=np.uint8).view(self.as_float).astype(np.float32)
        return (table if isinstance(fields, np.ndarray) else jnp.asarray(table))[fields]

    def pack(self, fields: Any) -> Any:
        """u8[..., K] -> u16[..., K * bits / 16]"""
        count = 16 // self.bits
        parts = fields.reshape(*fields.shape[:-1], -1, count, GROUP // count)
        words: Any = sum(parts[..., j, :].astype(np.uint16) << (j * self.bits) for j in range(count))
        return words.reshape(*fields.shape[:-1], -1)

    def unpack(self, words: Any) -> Any:
        runs = words.reshape(*words.shape[:-1], -1, 1, GROUP * self.bits // 16)
        shifts = np.arange(0, 16, self.bits, dtype=np.uint16)[:, None]
        return ((runs >> shifts) & ((1 << self.bits) - 1)).astype(np.uint8).reshape(*words.shape[:-1], -1)


INT4, INT8 = Code("int4", 4, zero=8), Code("int8", 8, zero=128)
E2M1, E4M3 = Code("e2m1", 4, as_float=jnp.float4_e2m1fn), Code("e4m3", 8, as_float=jnp.float8_e4m3fn)
CODES = {code.name: code for code in (INT4, INT8, E2M1, E4M3)}


class Grouped(struct.PyTreeNode):
    q: Any  # u16[..., out, in * bits / 16]
    scales: Any  # [..., groups, out]  in the type that they came in
    zeros: Any  # u8[..., groups, out], or None for the code's own
    factor: Any  # f32[..., 1, out], or None
    order: Any  # i32[..., 1, in], or None  GPTQ's activation order: the column of the input that each one multiplies
    code: Code = struct.field(pytree_node=False)

    takes_fp8: ClassVar[bool] = False
    TRANSPOSED: ClassVar[tuple[str, ...]] = ("scales", "zeros", "factor")  # a kernel reads many rows of one group

    @classmethod
    def of(cls, w: jax.Array, code: Code) -> "Grouped":
        """Rounded to `ROUNDED_INT4` or `ROUNDED_INT8`: each group's levels span its values, and zero."""
        groups, top = w.astype(jnp.float32).reshape(*w.shape[:-1], -1, GROUP), 2**code.bits - 1
        low, high = jnp.minimum(groups.min(axis=-1), 0), jnp.maximum(groups.max(axis=-1), 0)
        scales = jax.lax.reduce_precision(jnp.maximum(high - low, 1e-20) / top, exponent_bits=8, mantissa_bits=7)
        zeros = jnp.clip(jnp.round(-low / scales), 0, top)
        fields = jnp.clip(jnp.round(groups / scales[..., None]) + zeros[..., None], 0, top).astype(jnp.uint8)
        q = code.pack(fields.reshape(w.shape))
        return cls(q, scales.astype(jnp.bfloat16).mT, zeros.astype(jnp.uint8).mT, None, None, code)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.q.shape[:-1], self.q.shape[-1] * 16 // self.code.bits)

    @property
    def group(self) -> int:
        return self.shape[-1] // self.scales.shape[-2]

    def dense(self, dtype: Any) -> jax.Array:
        levels = self.code.levels(self.code.unpack(self.q)).reshape(*self.shape[:-1], -1, self.group)
        zeros = self.code.zero if self.zeros is None else self.zeros.mT[..., None]
        w = ((levels - zeros) * self.scales.mT[..., None].astype(jnp.float32)).reshape(self.shape)
        w = (w if self.factor is None else w * self.factor.mT).astype(dtype)
        return w if self.order is None else jnp.take_along_axis(w, jnp.argsort(self.order), axis=-1)

    def in_stored_order(self, x: jax.Array) -> jax.Array:
        """The input [T, in] of a matrix without experts."""
        return x if self.order is None else x[:, self.order[0]]

    def rows(self, ids: jax.Array, missing: float) -> jax.Array:
        """f32[..., in], as `Dense.rows`. Only those rows are widened."""
        flat = jnp.clip(ids.ravel(), 0, len(self.q) - 1)
        small = {name: x[:, flat] for name in self.TRANSPOSED if (x := getattr(self, name)) is not None}
        w = self.replace(q=self.q[flat], **small).dense(jnp.float32)
        return jnp.where((flat == ids.ravel())[:, None], w, missing).reshape(*ids.shape, -1)

    def random(self, noise: Noise) -> "Grouped":
        def integers(like: Any, count: int) -> jax.Array:
            return (noise.bits(like.shape) % count).astype(like.dtype)

        scales, size = jnp.exp(noise(self.scales.shape, jnp.float32, 0.3)), self.shape[-1] ** -0.5 / 2**self.code.bits
        return Grouped(
            finite(integers(self.q, 1 << 16), self.code),
            (scales * size if self.factor is None else scales).astype(self.scales.dtype),
            None if self.zeros is None else integers(self.zeros, 1 << self.code.bits),
            None if self.factor is None else jnp.exp(noise.like(self.factor, 0.3)) * size,
            None if self.order is None else jnp.argsort(noise.bits(self.order.shape)),
            self.code,
        )


def finite(words: jax.Array, code: Code) -> jax.Array:
    """Random words without e4m3's NaN."""
    return words & np.uint16(0xFEFE) if code == E4M3 else words


@dataclass(frozen=True)
class Scheme:
    """To a `Grouped` what a dtype is to an array."""

    code: Code
    group: int
    scale_type: np.dtype
    zeros: bool = False
    factor: bool = False
    order: bool = False

    @property
    def itemsize(self) -> float:
        return self.code.bits / 8 + (self.scale_type.itemsize + self.zeros) / self.group

    def abstract(self, shape: tuple[int, ...]) -> Grouped:
        *experts, rows, columns = shape

        def array(dtype: Any, *shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((*experts, *shape), dtype)

        return Grouped(
            array(np.uint16, rows, columns * self.code.bits // 16),
            array(self.scale_type, columns // self.group, rows),
            array(np.uint8, columns // self.group, rows) if self.zeros else None,
            array(np.float32, 1, rows) if self.factor else None,
            array(np.int32, 1, columns) if self.order else None,
            self.code,
        )


ROUNDED_INT4, ROUNDED_INT8 = (Scheme(code, GROUP, np.dtype(jnp.bfloat16), zeros=True) for code in (INT4, INT8))
