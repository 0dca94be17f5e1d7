"""Moving parameters from disk to the devices, a slab of rows at a time.

A few threads each read a slab, cast or quantise it and send every device its part; the slabs of a parameter are joined
on the device. The host holds one slab for each thread, whatever the size of the model or of its largest tensor.
"""

import math
import os
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby

import jax
import numpy as np
from jax.sharding import Mesh
from tqdm import tqdm

from jgdn.checkpoint import fp8
from jgdn.checkpoint.layout import FLOAT32, FP8, Parameter, Place, Tree, nest
from jgdn.checkpoint.stored import Matrix
from jgdn.model import sharding
from jgdn.model.config import FP8_BLOCK, ModelConfig

SLAB_VALUES = 16 << 20
THREADS = min(8, os.cpu_count() or 1)

Dtypes = Mapping[Parameter, np.dtype]  # the parameters to load, with the type that each is to have
Parts = dict[int, list[jax.Array]]  # by a device's rank: its weights, and then their scales if they are FP8


@dataclass(frozen=True)
class Slab:
    parameter: Parameter
    rows: np.ndarray  # of the unsharded parameter, with experts folded into the rows
    shape: tuple[int, ...]  # of those rows with the experts unfolded
    ranks: range  # the devices that hold some of them


def size_in_bytes(dtypes: Dtypes) -> int:
    return sum(math.prod(parameter.shape) * dtype.itemsize for parameter, dtype in dtypes.items())


def slab_length(shape: tuple[int, ...]) -> int:
    """How much of the first axis goes into a slab: whole experts or whole FP8 blocks, in slabs of about equal size."""
    unit = FP8_BLOCK if len(shape) == 2 else 1
    units = math.ceil(shape[0] / unit)
    slabs = math.ceil(units / max(1, SLAB_VALUES // (unit * math.prod(shape[1:]))))
    return min(shape[0], math.ceil(units / slabs) * unit)


def _slabs(config: ModelConfig, parameter: Parameter, n: int) -> Iterator[Slab]:
    *leading, columns = parameter.shape
    rows = np.arange(math.prod(leading)).reshape(leading)
    if not leading:
        yield Slab(parameter, rows.reshape(1), parameter.shape, range(n))
        return
    # Rows that the devices split by columns, or all hold, are read once for all of them.
    shares = {range(n): rows}
    if sharding.split_axis(parameter.path) == sharding.ROWS:
        stretches = [sharding.share(config, parameter.path, leading[-1], rank, n) for rank in range(n)]
        shares = {range(rank, rank + 1): _select(rows, stretches[rank]) for rank in range(n)}
    for ranks, held in shares.items():
        length = slab_length((*held.shape, columns))
        for start in range(0, len(held), length):
            part = held[start : start + length]
            yield Slab(parameter, part.ravel(), (*part.shape, columns), ranks)


def _select(values: np.ndarray, stretches: list[range], unit: int = 1) -> np.ndarray:
    """Stretches of the last axis, whose entries each stand for `unit` positions."""
    return np.concatenate([values[..., s.start // unit : s.stop // unit] for s in stretches], axis=-1)


def _send(config: ModelConfig, slab: Slab, matrix: Matrix, dtype: np.dtype, mesh: Mesh) -> Parts:
    scales = None
    if dtype != FP8:
        weights = matrix.read(slab.rows, dtype)
    elif matrix.is_fp8:
        weights = matrix.read(slab.rows, FP8)
        scales = matrix.scales().read(slab.rows[::FP8_BLOCK] // FP8_BLOCK, FLOAT32)
    else:
        weights = matrix.read(slab.rows, matrix.exact_dtype)
        scales = fp8.block_scales(weights)
    weights = weights.reshape(slab.shape)
    if scales is not None:
        scales = scales.reshape(*slab.shape[:-2], -1, scales.shape[-1])

    parts: Parts = {}
    for rank in slab.ranks:
        own, own_scales, device = weights, scales, mesh.devices[rank]
        if mesh.size > 1 and sharding.split_axis(slab.parameter.path) == sharding.COLUMNS:
            stretches = sharding.share(config, slab.parameter.path, slab.shape[-1], rank, mesh.size)
            own = _select(weights, stretches)
            own_scales = None if scales is None else _select(scales, stretches, FP8_BLOCK)
        sent = jax.device_put(own, device)
        if own_scales is None:
            parts[rank] = [sent]
        else:
            sent = sent if sent.dtype == FP8 else fp8.quantize(sent, own_scales)
            parts[rank] = [sent, jax.device_put(own_scales, device)]
    return jax.block_until_ready(parts)  # or the copies would pile up on the host


def stream(
    config: ModelConfig, dtypes: Dtypes, matrices: Mapping[Place, Matrix], mesh: Mesh, label: str
) -> Iterator[tuple[Slab, Parts]]:
    """Every slab in order, with a progress bar if that takes long enough to want one."""
    total = size_in_bytes(dtypes)
    interval = 0.2 if sys.stderr and sys.stderr.isatty() else 10
    ahead: deque[tuple[Slab, Future[Parts]]] = deque()
    with (
        ThreadPoolExecutor(THREADS, "jgdn-load") as pool,
        tqdm(total=total, desc=label, unit="B", unit_scale=True, delay=1, mininterval=interval) as bar,
    ):

        def oldest() -> tuple[Slab, Parts]:
            slab, future = ahead.popleft()
            parts = future.result()
            bar.update(min(math.prod(slab.shape) * dtypes[slab.parameter].itemsize, total - bar.n))
            return slab, parts

        for parameter, dtype in dtypes.items():
            for slab in _slabs(config, parameter, mesh.size):
                ahead.append((slab, pool.submit(_send, config, slab, matrices[parameter.path], dtype, mesh)))
                if len(ahead) > 2 * THREADS:
                    yield oldest()
        while ahead:
            yield oldest()


def load(config: ModelConfig, dtypes: Dtypes, matrices: Mapping[Place, Matrix], mesh: Mesh) -> Tree:
    leaves = {}
    for parameter, group in groupby(stream(config, dtypes, matrices, mesh, "Loading"), lambda item: item[0].parameter):
        slabs = [parts for _, parts in group]
        shapes, structure = jax.tree.flatten(parameter.abstract(dtypes[parameter], config, mesh))
        arrays = []
        for index, leaf in enumerate(shapes):
            shards = [_join([parts[rank][index] for parts in slabs if rank in parts]) for rank in range(mesh.size)]
            arrays.append(jax.make_array_from_single_device_arrays(leaf.shape, leaf.sharding, shards))
        leaves[parameter.path] = jax.tree.unflatten(structure, arrays)
    return jax.block_until_ready(nest(leaves.items()))


def _join(slabs: list[jax.Array]) -> jax.Array:
    return slabs[0] if len(slabs) == 1 else jax.lax.concatenate(slabs, 0)
