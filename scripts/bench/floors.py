"""The least work that a step can do, counted from the shapes of the weights."""

import math
from typing import Any

import jax

from jgdn.model.config import ModelConfig


def _read(config: ModelConfig, weights: Any, tokens: int) -> tuple[float, float]:
    """Bytes read and operations done by one pass of `tokens` tokens. Only the experts that they choose count."""
    share = config.num_experts_per_tok / max(config.num_experts, 1)
    moved = operations = 0.0
    for leaf in jax.tree.leaves(weights):
        routed, size = leaf.ndim == 3, math.prod(leaf.shape)
        moved += size * leaf.dtype.itemsize * (1 - (1 - share) ** tokens if routed else 1)
        operations += 2 * tokens * size * (share if routed else 1)
    return moved, operations


def _layers(params: Any) -> Any:
    return [weights for name, weights in params.items() if name.startswith("layers_")]


def state_bytes(config: ModelConfig) -> int:
    """One request's recurrent state and convolution history, as plain decoding needs them."""
    memory = 4 * config.linear_num_value_heads * config.linear_value_head_dim * config.linear_key_head_dim
    history = 2 * (config.linear_conv_kernel_dim - 1) * config.conv_channels
    return config.layer_types.count("linear_attention") * (memory + history)


def decode_work(
    config: ModelConfig, params: Any, head: Any, rows: int, drafts: int, context: int
) -> tuple[float, float]:
    """Bytes and operations: the weights once, each state read and written once, the KV cache, and each draft."""
    moved, operations = _read(config, (_layers(params), params.get("head", params["embed"])), rows * (drafts + 1))
    if drafts:
        one_moved, one_operations = _read(config, (params["mtp"], head), rows)
        moved, operations = moved + drafts * one_moved, operations + drafts * one_operations
    cached = (
        2 * 2 * config.num_key_value_heads * config.head_dim * (config.layer_types.count("full_attention") + drafts)
    )
    return moved + rows * (2 * state_bytes(config) + context * cached), operations


def prefill_work(config: ModelConfig, params: Any, tokens: int) -> tuple[float, float]:
    """The layers' matrix products alone."""
    return _read(config, _layers(params), tokens)
