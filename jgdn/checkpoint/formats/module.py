"""The tensors of one quantised module, and what the formats have in common."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from jgdn.checkpoint.errors import CheckpointError
from jgdn.checkpoint.formats.config import QuantConfig
from jgdn.checkpoint.packed import Reader
from jgdn.checkpoint.tensor import Tensor
from jgdn.pallas.grouped import INT4, INT8, Code

FLOATS, WORDS = "float16 bfloat16 float32", "int32 uint32"


def split(packed: np.ndarray, bits: int) -> np.ndarray:
    """[rows, n] of any integer type -> its fields u8[rows, n * fields in each], the lowest bits first."""
    octets = np.ascontiguousarray(packed).view(np.uint8)
    if bits == 8:
        return octets
    pairs = octets.astype(np.uint16)
    return ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)


def unpacking(read: Reader, bits: int) -> Reader:
    return lambda start, count: split(read(start, count), bits)


@dataclass(frozen=True)
class Module:
    short_name: str
    name: str  # as it is on disk
    shape: tuple[int, ...]  # of its weight, as the config implies
    tensors: dict[str, Tensor]  # the checkpoint's that are not yet taken, by short name
    quant: QuantConfig

    def __contains__(self, part: str) -> bool:
        return f"{self.short_name}.{part}" in self.tensors

    def peek(self, part: str) -> Tensor:
        return self.tensors[f"{self.short_name}.{part}"]

    def refuse(self, part: str, why: str) -> CheckpointError:
        return CheckpointError(f"{self.name}.{part} {why}")

    def take(self, part: str, types: str, *shape: int | None) -> Tensor:
        """Removes one of its tensors. `types` lists NumPy's names. None is any size, and no `shape` is any shape."""
        if (tensor := self.tensors.pop(f"{self.short_name}.{part}", None)) is None:
            raise self.refuse(part, "is missing")
        if tensor.dtype.name not in types.split():
            raise self.refuse(part, f"in {tensor.file} has the type {tensor.dtype}; jgdn reads {types}")
        fits = len(shape) == len(tensor.shape) and all(a in (None, b) for a, b in zip(shape, tensor.shape, strict=True))
        if (shape and not fits) or not math.prod(tensor.shape):
            raise self.refuse(part, f"is {list(tensor.shape)}, which does not fit a weight of {list(self.shape)}")
        return tensor

    def integer_code(self, part: str, words: int, fields: int) -> Code:
        """The integer code that packs `fields` values into `words` words of 32 bits."""
        for code in (INT4, INT8):
            if 32 * words == code.bits * fields:
                return code
        raise self.refuse(part, f"has {32 * words / fields:.3g} bits a weight of {list(self.shape)}; jgdn reads 4 or 8")

    def group(self, part: str, groups: int) -> int:
        if self.shape[-1] % groups:
            raise self.refuse(part, f"has {groups} groups, which do not divide {self.shape[-1]} columns")
        return self.shape[-1] // groups

    def order(self, part: str, group: int) -> np.ndarray | None:
        """The activation order: the columns sorted by their `g_idx`. None if they are in order."""
        if part not in self:
            return None
        groups, plain = self.take(part, "int32 int64", self.shape[-1]).whole()[0], np.arange(self.shape[-1]) // group
        if np.array_equal(groups, plain):
            return None
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], plain):
            raise self.refuse(part, f"does not put {group} columns in each group")
        return order[None]

    def by_row(self, part: str, tensor: Tensor) -> tuple[Reader, int]:
        """Reads scales or zero points that are per row, block or tensor as if per row. Also how many a row has."""
        if len(tensor.shape) < len(self.shape):
            tensor = replace(tensor, shape=(math.prod(tensor.shape), 1))
        each, left = divmod(math.prod(self.shape[:-1]), tensor.rows)
        if left or len(tensor.shape) > len(self.shape):
            raise self.refuse(part, f"is {list(tensor.shape)}, which does not divide a weight of {list(self.shape)}")

        def read(start: int, count: int) -> np.ndarray:
            own = np.arange(start, start + count) // each
            return tensor.read(int(own[0]), int(own[-1] - own[0]) + 1)[own - own[0]]

        return read, tensor.shape[-1]


def unless_constant(read: Callable[[], np.ndarray], code: Code) -> Reader | None:
    """A row reader of the zero points that `read` returns, or None if the weights are symmetric."""
    return None if (read() == code.zero).all() else lambda start, count: read()[start : start + count]
