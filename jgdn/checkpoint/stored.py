"""`Matrix`: where an unsharded parameter is stored, and reading its rows.

Every parameter is read as a matrix whose rows are all its leading axes. Fused projections, stacked experts and
Qwen3-Next's interleaved heads are then all the same thing: a list of row ranges of tensors.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from jgdn.checkpoint.packed import Packed
from jgdn.checkpoint.tensor import FLOAT32, FP8, Tensor
from jgdn.common.sizes import GROUP
from jgdn.model.config import FP8_BLOCK
from jgdn.pallas.grouped import SMALLEST_GROUP, Scheme


class RowRange(NamedTuple):
    tensor: Tensor | Packed
    start: int
    rows: int


class Matrix:
    def __init__(self, ranges: Sequence[RowRange], *, transposed: bool = False):
        self.ranges = ranges
        self.transposed = transposed
        self.scheme = functools.cache(self._scheme)
        self._starts = np.cumsum([0, *(each.rows for each in ranges)])

    @classmethod
    def of(cls, *tensors: Tensor | Packed, transposed: bool = False) -> "Matrix":
        """Whole tensors, one after another."""
        return cls([RowRange(tensor, 0, tensor.rows) for tensor in tensors], transposed=transposed)

    @property
    def is_fp8(self) -> bool:
        """Whether it is made of whole FP8 blocks, and so can stay in FP8."""
        return all(
            tensor.dtype == FP8 and not any(size % FP8_BLOCK for size in (start, rows, *tensor.shape[-2:]))
            for tensor, start, rows in self.ranges
        )

    @property
    def exact_dtype(self) -> np.dtype:
        """A type other than FP8 that holds all of its values."""
        first, *others = {each.tensor.dtype for each in self.ranges}
        return FLOAT32 if others or first == FP8 else first

    @property
    def is_quantised(self) -> bool:
        return any(isinstance(tensor, Packed) or tensor.dtype == FP8 for tensor, *_ in self.ranges)

    def _scheme(self, height: int) -> Scheme | None:
        """The grouped format that holds all its values exactly, if any. `height` is the rows of one expert, or all."""
        parts = [tensor for tensor, *_ in self.ranges if isinstance(tensor, Packed)]
        if len(parts) < len(self.ranges) or len({part.code for part in parts}) > 1 or parts[0].shape[-1] % GROUP:
            return None
        group, scale_types = math.gcd(GROUP, *(part.group for part in parts)), {part.scale_type for part in parts}
        has = {name: any(getattr(part, name) is not None for part in parts) for name in ("zeros", "factor", "order")}
        if group < SMALLEST_GROUP or (has["order"] and not self._shares_orders(height)):
            return None
        return Scheme(parts[0].code, group, FLOAT32 if len(scale_types) > 1 else parts[0].scale_type, **has)

    def order_at(self, row: int) -> np.ndarray:
        _, tensor, start = next(self.contiguous(np.array([row])))
        return tensor.order_at(start)

    def read_as(self, scheme: Scheme, rows: np.ndarray) -> list[np.ndarray]:
        """The given rows of each array of a `Grouped`, as `Packed.read_as` lists them."""
        parts = (tensor.read_as(scheme, start, at.stop - at.start) for at, tensor, start in self.contiguous(rows))
        return [np.concatenate(pieces) for pieces in zip(*parts, strict=True)]

    def scales(self) -> "Matrix":
        """The scales of a matrix that `is_fp8`."""
        ranges: Sequence[Any] = self.ranges
        return Matrix([RowRange(t.scale, start // FP8_BLOCK, rows // FP8_BLOCK) for t, start, rows in ranges])

    def read(self, rows: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """The given rows, with one read for each range of them that is contiguous on disk."""
        if self.transposed:
            return Matrix(self.ranges).read(np.arange(self._starts[-1]), dtype).T[rows]
        out = np.empty((len(rows), self.ranges[0].tensor.shape[-1]), dtype)
        for at, tensor, start in self.contiguous(rows):
            tensor.read_into(out[at], start)
        return out

    def whole(self) -> np.ndarray:
        return self.read(np.arange(self._starts[-1]), self.exact_dtype)

    def contiguous(self, rows: np.ndarray) -> Iterator[tuple[slice, Any, int]]:
        """For each range that is contiguous on disk: its place among `rows`, its tensor, and its first row there."""
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        breaks = np.flatnonzero((np.diff(rows) != 1) | (np.diff(owners) != 0)) + 1
        for begin, end in pairwise([0, *breaks, len(rows)]):
            each = self.ranges[owners[begin]]
            yield slice(begin, end), each.tensor, int(each.start + rows[begin] - self._starts[owners[begin]])

    def _shares_orders(self, height: int) -> bool:
        """Whether the parts that one matmul fuses all read their input in the same order."""
        return all(np.array_equal(self.order_at(row), self.order_at(row - row % height)) for row in self._starts[:-1])
