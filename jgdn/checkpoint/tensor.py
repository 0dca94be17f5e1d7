"""An array in a file, seen as a matrix: its leading axes are folded into the rows.

Files are read, not mapped, since mapped pages would count against the process for as long as the file stayed open.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jgdn.checkpoint.errors import CheckpointError
from jgdn.checkpoint.layout import FLOAT32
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

    def whole(self) -> np.ndarray:
        return self.read(0, self.rows)

    def columns(self, start: int, count: int) -> np.ndarray:
        """As `read`, if each matrix were stored transposed."""
        height, width = self.shape[-2:]
        matrix, first = divmod(start, width)
        if first + count > width or count == width:
            stack = self.read(matrix * height, -(-(first + count) // width) * height).reshape(-1, height, width)
            return stack.swapaxes(1, 2).reshape(-1, height)[first : first + count]
        offset = self.offset + matrix * height * width * self.dtype.itemsize
        # A strip would take a read for each row, so here the file is mapped for a moment.
        return np.memmap(self.file, self.dtype, "r", offset, (height, width))[:, first : first + count].T.copy()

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
        scales = self.scale.whole().astype(FLOAT32)[expert * self.scale.shape[-2] + row // FP8_BLOCK]
        return np.repeat(scales, FP8_BLOCK, axis=1)[:, : self.shape[-1]]
