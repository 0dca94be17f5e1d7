"""Random weights made on the devices, for timing a shape without its checkpoint.

A value is a hash of its row and column in the unsharded parameter. That is one fused loop with no temporaries, and
gives the same model on any number of devices.
"""

import functools
import math
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.sharding import Mesh

from jgdn.checkpoint.stream import THREADS, Dtypes
from jgdn.checkpoint.tensor import FLOAT32, FP8
from jgdn.common.sizes import FP8_MAX
from jgdn.model.config import FP8_BLOCK, ModelConfig
from jgdn.model.parameter import COLUMNS, ROWS, Kind, Parameter, Params, scale_shape
from jgdn.pallas.grouped import Scheme
from jgdn.pallas.noise import mix, signed_unit
from jgdn.pallas.weights import BlockFP8, RowFP8


def generate(config: ModelConfig, dtypes: Dtypes, mesh: Mesh) -> Params:
    def make(parameter: Parameter) -> Any:
        return _make(config, replace(parameter, on_host=False), dtypes[parameter], mesh)

    made = {}
    for parameter in (p for p in dtypes if p.on_host):  # one at a time, while the devices have room to spare
        placed = jax.tree.map(lambda leaf: leaf.sharding, parameter.abstract(dtypes[parameter], mesh))
        made[parameter] = jax.block_until_ready(jax.device_put(make(parameter), placed))
    with ThreadPoolExecutor(THREADS) as pool:  # there is a program for each shape, and they compile side by side
        others = [parameter for parameter in dtypes if not parameter.on_host]
        made |= zip(others, pool.map(make, others), strict=True)
    return jax.block_until_ready(unflatten_dict({parameter.path: weight for parameter, weight in made.items()}))


def _make(config: ModelConfig, parameter: Parameter, dtype: np.dtype | Scheme, mesh: Mesh) -> Any:
    seed = zlib.crc32(".".join(parameter.path).encode())
    rng = np.random.default_rng(seed)
    weight, shape = parameter.abstract(dtype, mesh), parameter.shape
    leaf = jax.tree.leaves(weight)[0]
    axis = COLUMNS if parameter.kind is Kind.SMALL else ROWS
    index = np.arange(shape[axis])  # for each index of the sharded array along that axis, its unsharded one
    if parameter.split == axis:
        index = np.concatenate([own for rank in range(mesh.size) for own in parameter.shard(rank, mesh.size)])

    def put(values: np.ndarray, like: jax.ShapeDtypeStruct) -> jax.Array:
        return jax.device_put(values.astype(like.dtype), like.sharding)

    if parameter.kind is Kind.SMALL:
        initial = np.asarray(parameter.init(jax.random.key(0), shape, FLOAT32))
        return put((initial + rng.normal(0, 0.1, shape))[..., index], leaf)
    uniform = functools.partial(_uniform(leaf), np.uint32(seed), index.astype(np.uint32))
    bound = math.sqrt(3) * _deviation(config, parameter)
    if isinstance(dtype, Scheme):
        groups, middle = (*shape[:-2], weight.scales.shape[-2], shape[-2]), dtype.code.zero
        scales = put(rng.uniform(0.75, 1.25, groups)[..., index] * bound / middle, weight.scales)
        zeros = put(rng.integers(middle - 1, middle + 1, groups)[..., index], weight.zeros)
        return weight.replace(q=uniform(None), scales=scales, zeros=zeros)
    if dtype != FP8:
        return uniform(np.float32(bound))
    if parameter.kind is Kind.TABLE:
        return RowFP8(uniform(np.float32(FP8_MAX)), put(np.full(weight.scale.shape, bound / FP8_MAX), weight.scale))
    blocks = rng.uniform(0.75, 1.25, scale_shape(shape))[..., index[::FP8_BLOCK] // FP8_BLOCK, :]
    return BlockFP8(uniform(np.float32(FP8_MAX)), put(blocks * bound / FP8_MAX, weight.scale))


def _deviation(config: ModelConfig, parameter: Parameter) -> float:
    """A matrix's standard deviation. Layers add little to the embedding, so that tokens stay distinct at any depth."""
    if parameter.kind is Kind.TABLE or (parameter.path == ("embed",) and not config.tie_word_embeddings):
        return 1.0
    gain = config.num_hidden_layers**-0.5 if parameter.split == COLUMNS else 1.0
    return gain / math.sqrt(parameter.shape[-1])


@functools.lru_cache(maxsize=64)
def _uniform(leaf: jax.ShapeDtypeStruct) -> jax.stages.Wrapped:
    def uniform(seed: jax.Array, rows: jax.Array, bound: jax.Array | None) -> jax.Array:
        key = mix(seed + rows)[:, None]
        if leaf.ndim == 3:
            key = mix(key + jnp.arange(leaf.shape[0], dtype=jnp.uint32)[:, None, None])
        bits = mix(key + jnp.arange(leaf.shape[-1], dtype=jnp.uint32))
        return (bits if bound is None else signed_unit(bits) * bound).astype(leaf.dtype)

    return jax.jit(uniform, out_shardings=leaf.sharding)
