"""Roofline floors: the least work that a step can do, counted from the shapes of the weights."""

import math
from dataclasses import astuple, dataclass
from typing import Any

import jax
import numpy as np

from jgdn.common.table import Bucket
from jgdn.engine.engine import Engine
from jgdn.model.architectures import without_tables
from jgdn.model.config import ATTENTION, DELTA, ModelConfig
from jgdn.model.parameter import bytes_on_device
from jgdn.pallas.weights import BlockFP8, Weight
from scripts.bench.timing import ceilings


@dataclass(frozen=True)
class Work:
    bytes_moved: float = 0
    bf16_operations: float = 0
    fp8_operations: float = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def floor(self) -> float:
        """The least time, in seconds. Each operation is charged at the rate of the type that it runs in."""
        card = ceilings()
        computing = self.bf16_operations / card.flops + self.fp8_operations / card.fp8_flops
        return max(self.bytes_moved / card.bandwidth, computing)


def _matmuls(config: ModelConfig, weights: Any, tokens: int) -> Work:
    """The matmuls of one pass over `tokens` tokens. Only the experts that uniform routing would choose count."""
    chosen, work = config.num_experts_per_tok / max(config.num_experts, 1), Work()
    for weight in jax.tree.leaves(weights, is_leaf=lambda node: isinstance(node, Weight)):
        routed = len(weight.shape) == 3
        operations = 2 * tokens * math.prod(weight.shape) * (chosen if routed else 1)
        moved = bytes_on_device(weight) * (1 - (1 - chosen) ** tokens if routed else 1)
        work += Work(moved, 0, operations) if isinstance(weight, BlockFP8) else Work(moved, operations)
    return work


def attention_work(config: ModelConfig, layers: int, queries: int, context: int, kv_bytes: int = 2) -> Work:
    """That of a request's last `queries` tokens, in so many layers. A sparse layer scores every group's key, and
    attends to its budget of tokens at most."""
    seen, index = np.arange(context - queries, context) + 1.0, Work()
    if indexer := config.indexer:
        groups, each = seen // indexer.group_size * (seen > indexer.budget), 2 * layers * indexer.head_dim
        seen, index = seen.clip(max=indexer.budget), Work(each * groups[-1], each * indexer.heads * groups.sum())
    each = 2 * layers * config.head_dim
    moved = each * config.num_key_value_heads * kv_bytes * seen[-1]
    return index + Work(moved, 2 * each * config.num_attention_heads * seen.sum())


def _layers(config: ModelConfig, params: Any) -> Any:
    return [weights for name, weights in without_tables(config, params).items() if name.startswith("layers_")]


def state_bytes(config: ModelConfig) -> int:
    """One request's recurrent state and convolution history, as plain decoding needs them."""
    state = 4 * config.linear_num_value_heads * config.linear_value_head_dim * config.linear_key_head_dim
    history = 2 * (config.linear_conv_kernel_dim - 1) * config.conv_channels
    return config.layer_types.count(DELTA) * (state + history)


def decode_work(engine: Engine, bucket: Bucket, rows: int, context: int) -> Work:
    """A decode step: the weights once, each recurrent state read once, the KV cache, and each pass of the drafter."""
    config, runner = engine.config, engine._loop.runner
    params, kv_bytes = runner.params, runner.cache.pages.data.dtype.itemsize
    work = _matmuls(config, (_layers(config, params), params.get("head", params["embed"])), rows * bucket.width)
    each = attention_work(config, config.layer_types.count(ATTENTION), bucket.width, context, kv_bytes)
    each += Work(state_bytes(config))
    for _ in range(bucket.passes):
        work += _matmuls(config, (params["mtp"], runner.draft_weights), rows)
        each += attention_work(config, 1, 1, context, kv_bytes)
    return sum([each] * rows, work)


def prefill_work(engine: Engine, tokens: int) -> Work:
    """A prefill: the layers' matmuls, and causal attention."""
    config, layers = engine.config, _layers(engine.config, engine._loop.runner.params)
    attention = attention_work(config, config.layer_types.count(ATTENTION), tokens, tokens)
    return _matmuls(config, layers, tokens) + attention
