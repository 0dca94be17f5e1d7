"""Moving parameters from disk to the devices, a slab of rows at a time.

A few threads each read a slab, cast or quantise it and send every device its part; the slabs of a parameter are joined
on the device. The host holds one slab for each thread, whatever the size of the model or of its largest tensor.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import jax
import loky
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.sharding import Mesh, NamedSharding

from jgdn.checkpoint import tables
from jgdn.checkpoint.rounding import quantize
from jgdn.checkpoint.stored import Matrix
from jgdn.checkpoint.tensor import FLOAT32, FP8
from jgdn.common.progress import progress_bar
from jgdn.model.config import FP8_BLOCK
from jgdn.model.parameter import COLUMNS, ROWS, KeyPath, Kind, Parameter, Params, is_fp8
from jgdn.pallas.grouped import Grouped, Scheme

SLAB_VALUES = 16 << 20
THREADS = min(8, loky.cpu_count())

Dtypes = Mapping[Parameter, np.dtype | Scheme]  # the parameters to load, with the type that each is to have
Parts = dict[int, list[jax.Array]]  # by a device's rank: the arrays of its shard


@dataclass(frozen=True)
class Slab:
    """Some rows of a parameter, few enough to hold on the host."""

    parameter: Parameter
    rows: np.ndarray  # of the unsharded parameter, with experts folded into the rows
    shape: tuple[int, ...]  # of those rows with the experts unfolded
    ranks: range  # the devices that hold some of them


def size_in_bytes(dtypes: Dtypes) -> int:
    return sum(int(math.prod(parameter.shape) * dtype.itemsize) for parameter, dtype in dtypes.items())


def slab_length(shape: tuple[int, ...]) -> int:
    """How much of the first axis goes into a slab: whole experts or whole FP8 blocks, in slabs of about equal size."""
    unit = FP8_BLOCK if len(shape) == 2 else 1
    units = math.ceil(shape[0] / unit)
    slabs = math.ceil(units / max(1, SLAB_VALUES // (unit * math.prod(shape[1:]))))
    return min(shape[0], math.ceil(units / slabs) * unit)


def _slabs(parameter: Parameter, n: int) -> Iterator[Slab]:
    *leading, columns = parameter.shape
    rows = np.arange(math.prod(leading)).reshape(leading)
    if not leading:
        yield Slab(parameter, rows.reshape(1), parameter.shape, range(n))
        return
    # Rows that the devices split by columns, or all hold, are read once for all of them.
    shards = {range(n): rows}
    if parameter.split == ROWS:
        shards = {range(rank, rank + 1): _select(rows, parameter.shard(rank, n)) for rank in range(n)}
    for ranks, own in shards.items():
        length = slab_length((*own.shape, columns))
        for start in range(0, len(own), length):
            part = own[start : start + length]
            yield Slab(parameter, part.ravel(), (*part.shape, columns), ranks)


def _select(values: np.ndarray, ranges: list[range], unit: int = 1) -> np.ndarray:
    """Ranges of the last axis, each of whose entries covers `unit` positions."""
    return np.concatenate([values[..., s.start // unit : s.stop // unit] for s in ranges], axis=-1)


def _read(slab: Slab, matrix: Matrix, dtype: np.dtype | Scheme) -> list[np.ndarray]:
    """The slab's weights, then any scales and zero points that it keeps. Each is [..., rows, n]."""
    if slab.parameter.kind is Kind.TABLE and is_fp8(dtype):
        return tables.read_fp8(matrix, slab.rows)
    if isinstance(dtype, Scheme) and dtype == matrix.scheme(slab.parameter.shape[-2]):
        arrays = matrix.read_as(dtype, slab.rows)
    elif is_fp8(dtype) and matrix.is_fp8:
        arrays = [matrix.read(slab.rows, FP8), matrix.scales().read(slab.rows[::FP8_BLOCK] // FP8_BLOCK, FLOAT32)]
    elif isinstance(dtype, Scheme) or dtype == FP8:
        arrays = [matrix.read(slab.rows, matrix.exact_dtype)]
    else:
        return [matrix.read(slab.rows, dtype).reshape(slab.shape)]
    return [array.reshape(*slab.shape[:-2], -1, array.shape[-1]) for array in arrays]


def _send(slab: Slab, matrix: Matrix, dtype: np.dtype | Scheme, mesh: Mesh) -> Parts:
    whole, parts = _read(slab, matrix, dtype), {}
    for rank in slab.ranks:
        (weights, *small), put = whole, partial(jax.device_put, device=mesh.devices[rank])
        if mesh.size > 1 and slab.parameter.split == COLUMNS:
            columns, ranges = slab.shape[-1], slab.parameter.shard(rank, mesh.size)
            weights, *small = (x if x.shape[-1] == 1 else _select(x, ranges, columns // x.shape[-1]) for x in whole)
        if not small and (isinstance(dtype, Scheme) or dtype == FP8):
            parts[rank] = put(jax.tree.leaves(quantize(put(weights), dtype)))
        elif not isinstance(dtype, Scheme):
            parts[rank] = put([weights, *small])
        else:
            parts[rank] = [put(weights), *(put(x.swapaxes(-1, -2)) for x in small)]
            if dtype.order:
                orders = np.stack([matrix.order_at(row) for row in slab.rows[:: slab.shape[-2]]]).astype(np.int32)
                parts[rank].append(put(orders.reshape(*slab.shape[:-2], 1, -1)))
    return jax.block_until_ready(parts)  # or the copies would pile up on the host


def stream(dtypes: Dtypes, matrices: Mapping[KeyPath, Matrix], mesh: Mesh, label: str) -> Iterator[tuple[Slab, Parts]]:
    """Yields each slab once it is on its devices, in order. A progress bar appears if that is slow."""
    total = size_in_bytes(dtypes)
    ahead: deque[tuple[Slab, Future[Parts]]] = deque()
    with (
        ThreadPoolExecutor(THREADS, "jgdn-load") as pool,
        progress_bar(label, total, "B", unit_scale=True) as bar,
    ):

        def oldest() -> tuple[Slab, Parts]:
            slab, future = ahead.popleft()
            parts = future.result()
            bar.update(min(int(math.prod(slab.shape) * dtypes[slab.parameter].itemsize), total - bar.n))
            return slab, parts

        for parameter, dtype in dtypes.items():
            for slab in _slabs(parameter, mesh.size):
                ahead.append((slab, pool.submit(_send, slab, matrices[parameter.path], dtype, mesh)))
                if len(ahead) > 2 * THREADS:
                    yield oldest()
        while ahead:
            yield oldest()


def check(dtypes: Dtypes, matrices: Mapping[KeyPath, Matrix]) -> None:
    """Reads everything and keeps nothing, so that whatever loading would refuse is refused now."""

    def read(slab: Slab) -> None:
        _read(slab, matrices[slab.parameter.path], dtypes[slab.parameter])

    with ThreadPoolExecutor(THREADS, "jgdn-check") as pool:
        list(pool.map(read, [slab for parameter in dtypes for slab in _slabs(parameter, 1)]))


def load(dtypes: Dtypes, matrices: Mapping[KeyPath, Matrix], mesh: Mesh) -> Params:
    leaves = {}
    for parameter, group in groupby(stream(dtypes, matrices, mesh, "Loading"), lambda item: item[0].parameter):
        slabs = [parts for _, parts in group]
        shapes, structure = jax.tree.flatten_with_path(parameter.abstract(dtypes[parameter], mesh))
        arrays = []
        for index, (path, leaf) in enumerate(shapes):
            pieces = ([parts[rank][index] for parts in slabs if rank in parts] for rank in range(mesh.size))
            shards = [join(own, path[0].name if path else None, jax.lax.concatenate) for own in pieces]
            array = jax.make_array_from_single_device_arrays(
                leaf.shape, NamedSharding(mesh, leaf.sharding.spec), shards
            )
            arrays.append(jax.device_put(array, leaf.sharding).block_until_ready() if parameter.on_host else array)
        leaves[parameter.path] = jax.tree.unflatten(structure, arrays)
    return jax.block_until_ready(unflatten_dict(leaves))


def join(slabs: list[Any], field: str | None, concatenate: Callable[[list[Any], int], Any]) -> Any:
    """Joins the slabs of one array of a weight. All slabs of a matrix have the same activation order."""
    one_matrix = slabs[0].ndim == 2
    if len(slabs) == 1 or (one_matrix and field == "order"):
        return slabs[0]
    return concatenate(slabs, int(one_matrix and field in Grouped.TRANSPOSED))
