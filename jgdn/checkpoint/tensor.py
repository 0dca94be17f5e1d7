"""A tensor in a file, read as a matrix whose rows are all its leading axes. Every read refuses NaN and infinity.

Files are read, not mapped, since mapped pages would count against the process for as long as the file stayed open.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jgdn.checkpoint.errors import CheckpointError, reading
from jgdn.model.config import FP8_BLOCK

FP8, FLOAT32 = np.dtype(jnp.float8_e4m3fn), np.dtype(np.float32)


def is_finite(values: np.ndarray) -> bool:
    """Floats of one sign are ordered as their bits are, with NaN and infinity last. So two integer maxima decide,
    at the speed of memory, where `np.isfinite` is slow on bfloat16 and FP8."""
    if values.dtype.kind in "iu":
        return True
    signed, unsigned = (np.dtype(f"{kind}{values.itemsize}") for kind in "iu")
    limits = jnp.finfo(values.dtype)
    highest, lowest = (int(np.array(limit, values.dtype).view(unsigned)) for limit in (limits.max, limits.min))
    positives, negatives = (int(values.view(kind).max(initial=0)) for kind in (signed, unsigned))
    return positives <= highest and negatives <= max(highest, lowest)


def not_finite(name: str) -> CheckpointError:
    return CheckpointError(f"{name} has values that are not finite (NaN or infinity)")


@dataclass(frozen=True)
class Tensor:
    """A tensor's name, and where its row-major bytes are."""

    name: str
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
        """Columns, as the rows of the transposed matrices."""
        height, width = self.shape[-2:]
        matrix, first = divmod(start, width)
        if first + count > width or count == width:
            stack = self.read(matrix * height, -(-(first + count) // width) * height).reshape(-1, height, width)
            return stack.swapaxes(1, 2).reshape(-1, height)[first : first + count]
        offset = self.offset + matrix * height * width * self.dtype.itemsize
        # Some columns would take a read for each row, so here the file is mapped for a moment.
        mapped = np.memmap(self.file, self.dtype, "r", offset, (height, width))
        return self.checked(mapped[:, first : first + count].T.copy())

    def read_into(self, out: np.ndarray, start: int) -> None:
        """Fills `out` with the rows from `start` on. FP8 is multiplied by its scales unless `out` is FP8 too."""
        if out.dtype != self.dtype:
            values = self.read(start, len(out))
            out[:] = values if self.scale is None else values.astype(FLOAT32) * self.multipliers(start, len(out))
            self.checked(out)
            return
        with reading(self.file) as file:
            file.seek(self.offset + start * out[0].nbytes)
            received = file.readinto(out.view(np.uint8).data)
        if received != out.nbytes:
            raise CheckpointError(f"{self.file} was cut off while it was being read")
        self.checked(out)

    def checked(self, values: np.ndarray) -> np.ndarray:
        """Values that were read or computed from this tensor, if they are finite."""
        if not is_finite(values):
            raise not_finite(f"{self.name} in {self.file}")
        return values

    def multipliers(self, start: int, count: int) -> np.ndarray:
        """f32[count, columns]. The last block of a row or column may be partial."""
        assert self.scale is not None
        expert, row = np.divmod(np.arange(start, start + count), self.shape[-2])
        scales = self.scale.whole().astype(FLOAT32)[expert * self.scale.shape[-2] + row // FP8_BLOCK]
        return np.repeat(scales, FP8_BLOCK, axis=1)[:, : self.shape[-1]]
