"""Tensor parallelism: which part of each parameter a device holds.

The model runs under one `shard_map`, and each device sees the whole parameter tree at the shapes of `config.shard(n)`.
Products into a mixer or an MLP are split by rows and products out of it by columns, so a layer needs two all-reduces.
A fused matrix is laid out share by share, [q0 k0 v0 | q1 k1 v1], which makes each device's slice a fused matrix too.
"""

from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, PartitionSpec

from jgdn.model.config import FP8_BLOCK, ModelConfig
from jgdn.pallas.grouped import Grouped

AXIS = "tp"
ROWS, COLUMNS = -2, -1

# The axis that is split, by the parameter's name. Every device holds the others whole.
_SPLIT = {
    **dict.fromkeys(("embed", "head", "qkvz", "ba", "qkv", "gate_up"), ROWS),
    **dict.fromkeys(("conv", "A_log", "dt_bias", "out", "down"), COLUMNS),
}


def make_mesh(n: int) -> Mesh:
    devices = jax.local_devices()
    if not 1 <= n <= len(devices):
        raise ValueError(f"tensor_parallel_size is {n}, but JAX sees {len(devices)} {devices[0].platform} device(s)")
    return Mesh(np.array(devices[:n]), (AXIS,), axis_types=(AxisType.Auto,))


def split_axis(path: tuple[str, ...]) -> int | None:
    """ROWS, COLUMNS or None. All the arrays of a quantised weight are split alike."""
    return _SPLIT.get(path[-1])


def partition_spec(path: tuple[str, ...], ndim: int, transposed: bool = False) -> PartitionSpec:
    if (axis := split_axis(path)) is None:
        return PartitionSpec()
    return PartitionSpec(*[None] * (ndim + (ROWS + COLUMNS - axis if transposed else axis)), AXIS)


def parameter_specs(params: Any) -> Any:
    """A PartitionSpec for each leaf of a parameter tree, concrete or abstract."""

    def spec(path: Any, leaf: Any) -> PartitionSpec:
        place = tuple(key.key for key in path if isinstance(key, jax.tree_util.DictKey))
        return partition_spec(place, leaf.ndim, getattr(path[-1], "name", None) in Grouped.TRANSPOSED)

    return jax.tree.map_with_path(spec, params)


def share(config: ModelConfig, path: tuple[str, ...], size: int, device: int, n: int) -> list[range]:
    """The stretches of an unsharded parameter's split axis, `size` long, that one of n devices holds, in order."""
    stretches, offset = [], 0
    for count, width in _sections(config, path[-1], size):
        first = device * count // n  # with fewer KV heads than devices, neighbours hold the same one
        stretches.append(range(offset + first * width, offset + (first + max(1, count // n)) * width))
        offset += count * width
    return stretches


def _sections(config: ModelConfig, name: str, size: int) -> list[tuple[int, int]]:
    """The parts that are fused along the split axis, each as (units that may be dealt out, a unit's width)."""
    keys = config.linear_num_key_heads, config.linear_key_head_dim
    values = config.linear_num_value_heads, config.linear_value_head_dim
    kv = config.num_key_value_heads, config.head_dim
    match name:
        case "qkvz":
            return [keys, keys, values, values]
        case "conv":
            return [keys, keys, values]
        case "qkv":
            return [(config.num_attention_heads, 2 * config.head_dim), kv, kv]
        case "ba" | "gate_up":
            return [(size // 2, 1)] * 2
    return [(size, 1)]


def check_size(config: ModelConfig, n: int, quantized: bool) -> None:
    """Refuses a number of devices that does not divide the model, and names those that do."""
    if reason := obstacle(config, n, quantized):
        sizes = [str(m) for m in range(1, config.num_attention_heads + 1) if not obstacle(config, m, quantized)]
        advice = f"Sizes that work: {', '.join(sizes)}." if sizes else "No size works for quantised weights."
        raise ValueError(f"tensor_parallel_size {n} does not fit this model: {reason}. {advice}")


def obstacle(config: ModelConfig, n: int, quantized: bool) -> str | None:
    """Why n devices cannot share the model, if they cannot."""
    if n < 1:
        return "it must be at least 1"
    mlps = ["moe_intermediate_size", "shared_expert_intermediate_size"] if config.num_experts else ["intermediate_size"]
    for field in ("num_attention_heads", "linear_num_key_heads", "linear_num_value_heads", "vocab_size", *mlps):
        if getattr(config, field) % n:
            return f"{field} is {getattr(config, field)}"
    if config.num_key_value_heads % n and n % config.num_key_value_heads:
        return f"num_key_value_heads is {config.num_key_value_heads}"
    if quantized:
        part = config.shard(n)
        widths = {
            "hidden_size": part.hidden_size,
            "query heads": part.num_attention_heads * part.head_dim,
            "KV heads": part.num_key_value_heads * part.head_dim,
            "delta-rule key heads": part.linear_num_key_heads * part.linear_key_head_dim,
            "delta-rule value heads": part.linear_num_value_heads * part.linear_value_head_dim,
            **{field: getattr(part, field) for field in mlps},
        }
        for name, width in widths.items():
            if width % FP8_BLOCK:
                return f"a width of {width} ({name}) is not a whole number of quantised blocks of {FP8_BLOCK}"
    return None
