"""A checkpoint's n-gram tables, and the constants of their hashes.

A layer's table is stored in any number of parts, or whole, with every head's rows one after another and then some
padding. Each head's rows are a parameter of their own, which keeps every array, and the room to load it, small.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from jgdn.checkpoint.errors import CheckpointError
from jgdn.checkpoint.safetensors import short_name
from jgdn.checkpoint.stored import Matrix, RowRange
from jgdn.checkpoint.tensor import FLOAT32, FP8, Tensor
from jgdn.common.sizes import FP8_MAX
from jgdn.model.config import ModelConfig, NGramHash

# Each field of an `NGramHash`, with the name of its tensor.
_CONSTANTS = {"multipliers": "layer_multipliers", "sizes": "ngram_heads_vocab_sizes", "offsets": "ngram_heads_offsets"}


@dataclass(frozen=True)
class ScaledRows(Tensor):
    """FP8 rows whose `scale` is [rows, 1], or [1, 1] for all of them."""

    def multipliers(self, start: int, count: int) -> np.ndarray:
        assert self.scale is not None
        scales = self.scale.whole() if self.scale.rows == 1 else self.scale.read(start, count)
        return np.broadcast_to(scales.astype(FLOAT32), (count, 1))


def hash_tensors(config: ModelConfig) -> dict[str, np.ndarray]:
    """The constants of the hashes as a checkpoint stores them, by their short names."""
    hashes = config.ngrams.hashes if config.ngrams else ()
    return {_name(each, field): np.array(getattr(each, field), np.int64) for each in hashes for field in _CONSTANTS}


def read_hashes(source: Path, tensors: Mapping[str, Tensor], config: ModelConfig) -> ModelConfig:
    """The config with the hashes that the tensors hold."""
    by_short_name = {short_name(name): tensor for name, tensor in tensors.items()}

    def read(like: NGramHash, field: str) -> tuple[int, ...]:
        name, count = _name(like, field), len(getattr(like, field))
        if (tensor := by_short_name.get(name)) is None:
            raise CheckpointError(f"{source} does not match the model's config.json: missing tensors: {name}")
        if tensor.dtype.kind != "i" or tensor.shape != (count,):
            found = f"{tensor.dtype}{list(tensor.shape)}"
            raise CheckpointError(f"{tensor.name} in {tensor.file} is {found} where the config implies int64[{count}]")
        return tuple(tensor.whole()[0].tolist())

    hashes = config.ngrams.hashes if config.ngrams else ()
    return with_hashes(source, config, [replace(h, **{f: read(h, f) for f in _CONSTANTS}) for h in hashes])  # type: ignore[arg-type]


def with_hashes(source: Path, config: ModelConfig, hashes: list[NGramHash]) -> ModelConfig:
    """Refuses hashes that do not fit the config, or whose arithmetic would overflow."""

    def outline(each: NGramHash) -> tuple[int, ...]:
        return each.layer, *(len(getattr(each, field)) for field in _CONSTANTS)

    if list(map(outline, hashes)) != list(map(outline, config.ngrams.hashes if config.ngrams else ())):
        raise CheckpointError(f"{source} does not match the model's config.json: its n-gram hashes differ")
    limits = {"multipliers": (0, 2**63 // config.vocab_size), "sizes": (1, 2**31 - 1), "offsets": (0, math.inf)}
    for each in hashes:
        for field, (least, most) in limits.items():
            if not all(least <= value <= most for value in getattr(each, field)):
                raise CheckpointError(f"{_name(each, field)} in {source} has a value outside {least} to {most}")
    return replace(config, ngrams=config.ngrams and replace(config.ngrams, hashes=tuple(hashes)))


def take_table(left: dict[str, Tensor], module: str, width: int) -> list[Tensor]:
    """Removes a table's parts from the tensors that are `left`, which go by their short names. None may be there."""
    parts = [left.pop(f"{module}.weight")] if f"{module}.weight" in left else []
    while (name := f"{module}.shard_{len(parts)}.weight") in left:
        parts.append(left.pop(name))
    for part in parts:
        if part.shape[1:] != (width,) or part.dtype.kind in "iu":
            found = f"{part.dtype}{list(part.shape)}"
            raise CheckpointError(
                f"{part.name} in {part.file} is {found} where the config implies rows of {width} floats"
            )
    if not any(part.dtype == FP8 for part in parts):
        return parts
    scale = left.pop(f"{module}.weight_scale", None)
    if scale is None or math.prod(scale.shape) != 1:
        raise CheckpointError(
            f"{parts[0].name} in {parts[0].file} is FP8, and needs one number in {module}.weight_scale"
        )
    return [with_scale(part, replace(scale, shape=(1, 1))) if part.dtype == FP8 else part for part in parts]


def with_scale(rows: Tensor, scale: Tensor) -> ScaledRows:
    return ScaledRows(rows.name, rows.file, rows.offset, rows.dtype, rows.shape, scale)


def head_rows(parts: list[Tensor], first: int, count: int) -> Matrix:
    """So many rows of a table, from the `first` on."""
    ranges, start = [], 0
    for part in parts:
        if (low := max(first, start)) < (high := min(first + count, start + part.rows)):
            ranges.append(RowRange(part, low - start, high - low))
        start += part.rows
    if start < first + count:
        raise CheckpointError(
            f"The n-gram table ends with {parts[-1].name} in {parts[-1].file}, after {start:,} rows, but its hash "
            f"reads {first + count:,} or more. Is a part missing?"
        )
    return Matrix(ranges)


def is_fp8(table: Matrix) -> bool:
    return all(isinstance(each.tensor, ScaledRows) for each in table.ranges)


def read_fp8(table: Matrix, rows: np.ndarray) -> list[np.ndarray]:
    """The arrays of a `RowFP8`. Unless they are stored so, each row's largest value becomes e4m3's largest."""
    if is_fp8(table):
        scales = [part.multipliers(start, at.stop - at.start) for at, part, start in table.contiguous(rows)]
        return [table.read(rows, FP8), np.concatenate(scales)]
    values = table.read(rows, FLOAT32)
    scale = np.maximum(np.abs(values).max(axis=1, keepdims=True), np.float32(1e-20)) / np.float32(FP8_MAX)
    return [(values / scale).astype(FP8), scale]


def _name(each: NGramHash, field: str) -> str:
    return f"layers.{each.layer}.ple.ple_embedding.{_CONSTANTS[field]}"
