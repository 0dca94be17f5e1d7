"""`Parameter`: a parameter's shape, its split over devices and its names in a checkpoint, described once.

Each module lists its own in `describe`. Initialising, loading, sharding, converting and updating all read that list.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from itertools import zip_longest
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jgdn.model.config import FP8_BLOCK
from jgdn.model.sharding import AXIS
from jgdn.pallas.grouped import Grouped, Scheme
from jgdn.pallas.weights import FP8, Adapted, BlockFP8, RowFP8

KeyPath = tuple[str, ...]  # the keys that lead to a parameter in the tree
Params = dict[str, Any]
ROWS, COLUMNS = -2, -1
HOST_MEMORY = "pinned_host"


class Kind(Enum):
    LINEAR = auto()  # a large matrix, which may be quantised
    VOCABULARY = auto()  # the embedding or the output head, which may be quantised in groups
    TABLE = auto()  # one head's part of an n-gram table, which may be in FP8 with a scale for each row
    MATRIX = auto()  # never quantised
    SMALL = auto()  # always float32


class Section(NamedTuple):
    """One of the parts that are fused along a parameter's split axis, such as q in q | k | v."""

    name: str  # of its module in a checkpoint, or its tensor if it is SMALL. Neighbours of one name are stored as one
    units: int  # heads or channels, which are dealt out among the devices
    width: int = 1  # of a unit


@dataclass(frozen=True)
class Parameter:
    kind: Kind
    shape: tuple[int, ...]  # unsharded. A matrix is [out, in], and experts are [E, out, in]
    sections: tuple[Section, ...]
    split: int | None = None  # ROWS or COLUMNS. Without one, every device holds it whole
    gain: float = 0.5  # a new matrix makes its input so many times as large
    init: Callable[..., jax.Array] = jax.nn.initializers.zeros  # of one that is SMALL
    fused_name: str = ""  # of the one module that holds all its sections, in checkpoints that have it
    fused_groups: int = 1  # that module holds a part of each section in turn, so many times
    first_row: int = 0  # of a TABLE, among the rows of the module that holds every head's
    on_host: bool = False  # whether it is held in the host's memory, as only a TABLE can be
    path: KeyPath = ()  # these two are filled in by `Part.parameters`
    prefix: str = ""  # of its names in a checkpoint

    @classmethod
    def of(cls, kind: Kind, name: str, *shape: int, split: int | None = None, **fields: Any) -> "Parameter":
        """One with a single section."""
        return cls(kind, shape, (Section(name, shape[split or COLUMNS]),), split, **fields)

    @classmethod
    def norm(cls, name: str, width: int, **fields: Any) -> "Parameter":
        return cls.of(Kind.SMALL, f"{name}.weight", width, **fields)

    @classmethod
    def fused(cls, kind: Kind, sections: list[Section], width: int, *experts: int, **fields: Any) -> "Parameter":
        """Several projections of one input as one matrix, split by rows."""
        return cls(kind, (*experts, sum(s.units * s.width for s in sections), width), tuple(sections), ROWS, **fields)

    @property
    def in_mtp(self) -> bool:
        return self.path[0] == "mtp"

    def modules(self, devices: int = 1) -> dict[str, int]:
        """The rows that a device holds of each module of a checkpoint that is fused into this matrix, in order."""
        if self.split != ROWS:
            return {self.sections[0].name: self.shape[ROWS]}
        rows = dict.fromkeys((section.name for section in self.sections), 0)
        for section, own in zip(self.sections, self.shard(0, devices), strict=True):
            rows[section.name] += len(own)
        return rows

    def shard(self, rank: int, devices: int) -> list[range]:
        """The ranges of the split axis that one device holds, in order. So its shard of q | k | v is q | k | v too."""
        ranges, offset = [], 0
        for _, units, width in self.sections:
            first = rank * units // devices  # with fewer KV heads than devices, neighbours hold the same one
            ranges.append(range(offset + first * width, offset + (first + max(1, units // devices)) * width))
            offset += units * width
        return ranges

    def specs(self, weight: Any) -> Any:
        """A PartitionSpec for each array of the weight that holds it. A quantised weight's are all split alike."""

        def spec(path: Any, leaf: Any) -> PartitionSpec:
            if self.split is None:
                return PartitionSpec()
            axis = ROWS + COLUMNS - self.split if path and path[0].name in Grouped.TRANSPOSED else self.split
            return PartitionSpec(*[None] * (leaf.ndim + axis), AXIS)

        if not isinstance(weight, Adapted):
            return jax.tree.map_with_path(spec, weight)
        # Of an update b a, the factor that has the split axis is split, and every device holds the other.
        whole, name = jax.tree.map(lambda _: PartitionSpec(), weight.updates), "b" if self.split == ROWS else "a"
        updates = whole.replace(**{name: spec((), getattr(weight.updates, name))})
        return weight.replace(base=self.specs(weight.base), updates=updates)

    def abstract(self, dtype: Any, mesh: Mesh) -> Any:
        """The weight that holds it on a mesh: an array, FP8 values with their scales, or a `Scheme`'s `Grouped`."""
        shape = list(self.shape)
        if self.split is not None:
            shape[self.split] = sum(map(len, self.shard(0, mesh.size)))
        own: Any = dtype.abstract(tuple(shape)) if isinstance(dtype, Scheme) else jax.ShapeDtypeStruct(shape, dtype)
        if is_fp8(dtype) and self.kind is Kind.TABLE:
            own = RowFP8(own, jax.ShapeDtypeStruct((shape[0], 1), "float32"))
        elif is_fp8(dtype):
            own = BlockFP8(own, jax.ShapeDtypeStruct(scale_shape(own.shape), "float32"))
        return self.on_mesh(own, mesh)

    def on_mesh(self, own: Any, mesh: Mesh) -> Any:
        """The abstract weight of which each device holds `own`."""

        def whole(leaf: Any, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
            """All the shards side by side, even where they are copies, as KV heads may be."""
            shape = [size * mesh.size if split else size for size, split in zip_longest(leaf.shape, spec)]
            sharding = NamedSharding(mesh, spec, memory_kind=HOST_MEMORY if self.on_host else None)
            return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=sharding)

        return jax.tree.map(whole, own, self.specs(own))


def is_on_host(array: Any) -> bool:
    return array.sharding is not None and array.sharding.memory_kind == HOST_MEMORY


def bytes_on_device(tree: Any) -> int:
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape) if leaf.sharding else leaf.shape) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(tree)
        if not is_on_host(leaf)
    )


def is_fp8(dtype: Any) -> bool:
    return not isinstance(dtype, Scheme) and dtype == FP8


def scale_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Of an FP8 weight's block scales."""
    return (*shape[:-2], *(-(-size // FP8_BLOCK) for size in shape[-2:]))
