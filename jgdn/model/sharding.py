"""Tensor parallelism: the mesh, and which numbers of devices divide a model.

The model runs under one `shard_map`, and each device sees the whole parameter tree at the shapes of `config.shard(n)`.
As in Megatron-LM, matmuls into a mixer or an MLP are split by output and those out of it by input, so a layer needs two
all-reduces. Each `Parameter` says how it is split.
"""

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from jgdn.model.config import FP8_BLOCK, ModelConfig

AXIS = "tp"


def make_mesh(n: int) -> Mesh:
    devices = jax.local_devices()
    if not 1 <= n <= len(devices):
        raise ValueError(f"tensor_parallel_size is {n}, but JAX sees {len(devices)} {devices[0].platform} device(s)")
    return Mesh(np.array(devices[:n]), (AXIS,), axis_types=(AxisType.Auto,))


def check_size(config: ModelConfig, n: int, quantized: bool) -> None:
    """Refuses a number of devices that does not divide the model, and names those that do."""
    if reason := why_indivisible(config, n, quantized):
        sizes = [str(m) for m in range(1, config.num_attention_heads + 1) if not why_indivisible(config, m, quantized)]
        advice = f"Sizes that work: {', '.join(sizes)}." if sizes else "No size works for quantised weights."
        raise ValueError(f"tensor_parallel_size {n} does not fit this model: {reason}. {advice}")


def why_indivisible(config: ModelConfig, n: int, quantized: bool) -> str | None:
    """Why n devices cannot divide the model, if they cannot."""
    if n < 1:
        return "it must be at least 1"
    mlps = ["moe_intermediate_size", "shared_expert_intermediate_size"] if config.num_experts else ["intermediate_size"]
    for field in ("num_attention_heads", "linear_num_key_heads", "linear_num_value_heads", "vocab_size", *mlps):
        if getattr(config, field) % n:
            return f"{field} is {getattr(config, field)}"
    if config.num_key_value_heads % n and n % config.num_key_value_heads:
        return f"num_key_value_heads is {config.num_key_value_heads}"
    if config.ngrams and config.ngrams.head_dim % n:
        return f"a row of the n-gram table has {config.ngrams.head_dim} values"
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
