"""Where a parameter lies on disk, and reading its rows.

Everything is seen as a matrix, leading axes folded into the rows. Fusing projections, stacking experts and unpacking
Qwen3-Next are then all the same thing: a list of runs of rows. Files are read, not mapped, since mapped pages would
count against the process for as long as the file stayed open.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jgdn.checkpoint.errors import CheckpointError
from jgdn.checkpoint.layout import FLOAT32, FP8
from jgdn.model.config import FP8_BLOCK


@dataclass(frozen=True)
class Tensor:
    """Row-major bytes in a file."""

    file: Path
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]
    scale: "Tensor | None" = None  # of an FP8 tensor: one multiplier for each block

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    def read(self, start: int, count: int) -> np.ndarray:
        """Rows as they are stored."""
        out = np.empty((count, self.shape[-1]), self.dtype)
        self.read_into(out, start)
        return out

    def read_into(self, out: np.ndarray, start: int) -> None:
        """Fills `out` with the rows from `start` on. FP8 is multiplied by its scales unless `out` is FP8 too."""
        if out.dtype != self.dtype:
            values = self.read(start, len(out))
            out[:] = values if self.scale is None else values.astype(FLOAT32) * self._multipliers(start, len(out))
            return
        try:
            with self.file.open("rb") as file:
                file.seek(self.offset + start * out[0].nbytes)
                received = file.readinto(out.view(np.uint8).data)
        except OSError as error:
            raise CheckpointError(f"{self.file} cannot be read: {error.strerror}") from error
        if received != out.nbytes:
            raise CheckpointError(f"{self.file} was cut off while it was being read")

    def _multipliers(self, start: int, count: int) -> np.ndarray:
        """f32[count, columns]. The last block of a row or column may be partial."""
        assert self.scale is not None
        expert, row = np.divmod(np.arange(start, start + count), self.shape[-2])
        scales = self.scale.read(0, self.scale.rows).astype(FLOAT32)[expert * self.scale.shape[-2] + row // FP8_BLOCK]
        return np.repeat(scales, FP8_BLOCK, axis=1)[:, : self.shape[-1]]


class Run(NamedTuple):
    tensor: Tensor
    start: int
    rows: int

    @classmethod
    def whole(cls, tensor: Tensor) -> "Run":
        return cls(tensor, 0, tensor.rows)


class Matrix:
    """One unsharded parameter: the rows of its runs, one run after another."""

    def __init__(self, runs: Sequence[Run], *, transposed: bool = False):
        self.runs = runs
        self.transposed = transposed
        self._starts = np.cumsum([0, *(run.rows for run in runs)])

    @property
    def is_fp8(self) -> bool:
        """Whether it is made of whole FP8 blocks, and so can stay in FP8."""
        return all(
            tensor.dtype == FP8 and not any(size % FP8_BLOCK for size in (start, rows, *tensor.shape[-2:]))
            for tensor, start, rows in self.runs
        )

    @property
    def exact_dtype(self) -> np.dtype:
        """A type other than FP8 that holds all of its values."""
        first, *others = {run.tensor.dtype for run in self.runs}
        return FLOAT32 if others or first == FP8 else first

    def scales(self) -> "Matrix":
        """The scales of a matrix that `is_fp8`."""
        return Matrix([Run(t.scale, start // FP8_BLOCK, rows // FP8_BLOCK) for t, start, rows in self.runs if t.scale])

    def read(self, rows: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """The given rows, with one read for each stretch of them that is contiguous on disk."""
        if self.transposed:
            return Matrix(self.runs).read(np.arange(self._starts[-1]), dtype).T[rows]
        out = np.empty((len(rows), self.runs[0].tensor.shape[-1]), dtype)
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        breaks = np.flatnonzero((np.diff(rows) != 1) | (np.diff(owners) != 0)) + 1
        for begin, end in pairwise([0, *breaks, len(rows)]):
            run = self.runs[owners[begin]]
            run.tensor.read_into(out[begin:end], int(run.start + rows[begin] - self._starts[owners[begin]]))
        return out
