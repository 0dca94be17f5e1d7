"""Divides each device's memory at start-up: weights, working space, states, and KV pages in what is left."""

import math
import os
from dataclasses import dataclass
from typing import Any

import jax
import psutil

from jgdn.device.cache import empty_cache
from jgdn.device.table import Bucket
from jgdn.engine.options import Options
from jgdn.errors import EngineError
from jgdn.model.config import ModelConfig
from jgdn.pallas.sizes import BLOCK, pages_for

GIB = 2**30
_FRACTION = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


def reserve(share: float) -> None:
    """JAX takes 75% of a GPU when it starts, unless told otherwise before."""
    if not jax._src.xla_bridge.backends_are_initialized() and not any(name in os.environ for name in _FRACTION):
        os.environ[_FRACTION[1]] = str(share)


def available(device: Any, share: float) -> int:
    """Bytes that the engine may use on this device."""
    if device.platform == "cpu":
        return int(psutil.virtual_memory().available * share)
    stats = device.memory_stats()
    fraction = float(next((os.environ[name] for name in _FRACTION if name in os.environ), 0.75))
    budget = min(stats["bytes_limit"] * share / fraction, stats["bytes_limit"] - stats["bytes_in_use"])
    return int(budget) >> 26 << 26  # rounded, so that each start gets the same shapes and finds its programs cached


def bytes_on_device(tree: Any) -> int:
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape) if leaf.sharding else leaf.shape) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(tree)
    )


@dataclass(frozen=True)
class Memory:
    """Sizes are bytes on each device."""

    weights: int
    workspace: int
    slots: int  # one for each running request, and the prefix cache's
    slot_size: int
    pages: int
    page_size: int
    max_model_len: int

    def __str__(self) -> str:
        return (
            f"weights {self.weights / GIB:.2f} GiB, working space {self.workspace / GIB:.2f} GiB, "
            f"{self.slots} states {self.slots * self.slot_size / GIB:.2f} GiB, "
            f"{self.pages} KV pages {self.pages * self.page_size / GIB:.2f} GiB ({self.pages * BLOCK} tokens); "
            f"longest context {self.max_model_len} tokens"
        )


def divide(
    config: ModelConfig,
    options: Options,
    buckets: list[Bucket],
    width: int,
    dtype: Any,
    weights: int,
    total: int,
    cpu: bool,
) -> Memory:
    """For one device's `config`, out of `total` bytes."""

    def cache_size(slots: int, pages: int) -> int:
        return bytes_on_device(jax.eval_shape(lambda: empty_cache(config, slots, pages, width, dtype)))

    slot_size, page_size = cache_size(2, 1) - cache_size(1, 1), max(cache_size(1, 2) - cache_size(1, 1), 1)
    expert = config.moe_intermediate_size + config.hidden_size
    widest = max(2 * config.intermediate_size, 2 * config.conv_channels, 2 * config.num_experts_per_tok * expert)
    # Each bucket keeps its own logits and hidden states. Sampling makes a few more of the largest logits.
    logits = 4 * config.vocab_size * (sum(b.rows for b in buckets) * width + 4 * max(buckets[-1].rows * width, 256))
    workspace = logits + 4 * sum(b.tokens for b in buckets) * config.hidden_size + 12 * buckets[-1].tokens * widest
    workspace += total // 64  # the allocator's gaps, and the libraries' scratch

    longest = config.max_position_embeddings
    if options.max_model_len and options.max_model_len > longest:
        raise EngineError(f"max_model_len is {options.max_model_len}, but the model has only {longest} positions.")
    left = total - weights - workspace - options.max_num_seqs * slot_size
    needed = pages_for(options.max_model_len or 1) * page_size
    # Checkpoints also live in idle requests' slots. These few more keep some under full load.
    spare = min(options.max_num_seqs, max(1, min(left // 10, left - needed) // slot_size))
    spare = spare if options.enable_prefix_caching else 0
    left -= spare * slot_size
    if left < page_size:
        raise EngineError(
            f"The model does not fit in {total / GIB:.2f} GiB a device: its weights take {weights / GIB:.2f} GiB, "
            f"working space {workspace / GIB:.2f} GiB and each request's state {slot_size / GIB:.2f} GiB. Raise "
            "gpu_memory_utilization or tensor_parallel_size, lower max_num_seqs, or use quantization='fp8'."
        )
    one_context = pages_for(options.max_model_len or longest)
    pages = min(left // page_size, (options.max_num_seqs + spare) * one_context)
    if cpu:  # other programs need this memory too
        pages = min(pages, max(one_context, GIB // 4 // page_size))
    pages = options.num_gpu_blocks_override or pages
    if options.max_model_len and one_context > pages:
        raise EngineError(
            f"max_model_len is {options.max_model_len}, but the KV pages that fit hold {pages * BLOCK} tokens. Lower "
            "it or max_num_seqs, or raise gpu_memory_utilization or tensor_parallel_size."
        )
    max_model_len = options.max_model_len or min(longest, pages * BLOCK)
    return Memory(weights, workspace, options.max_num_seqs + spare, slot_size, pages, page_size, max_model_len)
