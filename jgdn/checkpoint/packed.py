"""`Packed`: a quantised matrix on disk, in any format."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from jgdn.checkpoint.tensor import FLOAT32
from jgdn.pallas.grouped import Code, Scheme

Reader = Callable[[int, int], np.ndarray]  # (first row, rows) -> [rows, ...]


@dataclass(frozen=True, eq=False)
class Packed:
    """A reader for each array that `Grouped` has, so that any rows can be repacked or dequantised."""

    shape: tuple[int, ...]
    code: Code
    group: int
    weights: Reader  # u8[rows, in]  a field for each, in the input's order
    scales: Reader  # [rows, groups]
    scale_type: np.dtype
    zeros: Reader | None = None  # u8[rows, groups]
    factor: Reader | None = None  # f32[rows, 1]
    order: np.ndarray | None = None  # i32[matrices, in]
    prepacked: bool = False  # `weights` gives words, sorted and packed as the device holds them
    name: str = ""  # of the tensor that would hold it unquantised

    dtype: ClassVar[np.dtype] = FLOAT32  # holds all of its values

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    def order_at(self, row: int) -> np.ndarray:
        return np.arange(self.shape[-1]) if self.order is None else self.order[row // self.shape[-2]]

    def read_as(self, scheme: Scheme, start: int, count: int) -> list[np.ndarray]:
        """Rows repacked for `scheme`, whose group size divides this one's: q, scales, and any zeros and factor."""
        scales, zeros, factor = self._small_parts(start, count)
        finer = [np.repeat(part, self.group // scheme.group, axis=1) for part in (scales, zeros)]
        words = self.weights(start, count) if self.prepacked else self.code.pack(self._sorted(start, count))
        return [words, finer[0].astype(scheme.scale_type), *[finer[1]] * scheme.zeros, *[factor] * scheme.factor]

    def read_into(self, out: np.ndarray, start: int) -> None:
        """Fills `out` with the rows from `start` on, dequantised."""
        scales, zeros, factor = self._small_parts(start, len(out))
        levels = self.code.levels(self._sorted(start, len(out))).reshape(len(out), -1, self.group)
        values = ((levels - zeros[..., None]) * scales[..., None].astype(FLOAT32)).reshape(out.shape) * factor
        if self.order is None:
            out[:] = values
        else:
            np.put_along_axis(out, self.order[np.arange(start, start + len(out)) // self.shape[-2]], values, axis=1)

    def _sorted(self, start: int, count: int) -> np.ndarray:
        fields = self.weights(start, count)
        if self.prepacked:
            return self.code.unpack(fields)
        return fields if self.order is None else fields[:, self.order[0]]  # only a conversion stacks several orders

    def _small_parts(self, start: int, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        scales = self.scales(start, count)
        zeros = self.zeros(start, count) if self.zeros else np.full(scales.shape, self.code.zero, np.uint8)
        return scales, zeros, self.factor(start, count) if self.factor else np.ones((count, 1), FLOAT32)
