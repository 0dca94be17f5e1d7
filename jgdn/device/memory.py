"""Divides each device's memory at start-up: weights, working space, states, and KV pages in what is left."""

from dataclasses import dataclass
from typing import Any

import jax

from jgdn.common.sizes import BLOCK, GIB, pages_for
from jgdn.common.table import DEFAULT_MAX_LOGPROBS, Bucket
from jgdn.device.cache import CacheLayout
from jgdn.device.paging import pages_for_state
from jgdn.errors import EngineError
from jgdn.model.config import ModelConfig
from jgdn.model.mixer import CacheSizes
from jgdn.model.numerics import FAST, Numerics
from jgdn.model.parameter import bytes_on_device

STAGING_SLOTS = 4  # a state that a prompt leaves for the prefix cache waits in a free slot until its step ends


class DoesNotFit(EngineError):
    pass


@dataclass(frozen=True)
class Memory:
    """Sizes are bytes on each device."""

    weights: int
    for_images: int
    workspace: int
    rows: int  # requests that run together
    slots: int  # one for each running request, and a few more
    slot_size: int
    pages: int
    page_size: int
    state_pages: int  # that a state takes in the prefix cache
    max_model_len: int

    def __str__(self) -> str:
        return (
            f"weights {self.weights / GIB:.2f} GiB, {_images(self.for_images)}"
            f"working space {self.workspace / GIB:.2f} GiB, "
            f"{self.slots} states {self.slots * self.slot_size / GIB:.2f} GiB, "
            f"{self.pages} KV pages {self.pages * self.page_size / GIB:.2f} GiB ({self.pages * BLOCK} tokens, "
            f"or a cached state in each {self.state_pages}); "
            f"longest context {self.max_model_len} tokens"
        )


def _images(size: int) -> str:
    return f"the vision tower and its largest image {size / GIB:.2f} GiB, " if size else ""


def divide(
    config: ModelConfig,
    buckets: list[Bucket],
    dtype: Any,
    weights: int,
    total: int,
    *,
    for_images: int = 0,
    devices: int = 1,
    draft_layers: int = 1,
    prefix_caching: bool = True,
    fp8_pages: bool = False,
    numerics: Numerics = FAST,
    max_logprobs: int = DEFAULT_MAX_LOGPROBS,
    max_model_len: int | None = None,
    pages: int | None = None,
    kv_bytes: int | None = None,
    cpu: bool = False,
) -> Memory:
    """Divides `total` bytes on each device.

    `max_model_len` and `pages` are the most that fit, unless they are given. `kv_bytes` gives the pages by their size.
    """
    width, rows = max(bucket.width for bucket in buckets), buckets[-1].rows
    layouts = [
        CacheLayout(config, CacheSizes(n, 1, width, dtype, fp8_pages), devices, draft_layers, numerics) for n in (1, 2)
    ]
    one, two = (jax.eval_shape(layout.empty) for layout in layouts)
    vocab, config = config.vocab_size, config.shard(devices)
    page_size, state_pages = bytes_on_device(one.pages.pools), pages_for_state(layouts[0])
    slot_size = bytes_on_device(two) - bytes_on_device(one)
    history = 4 * pages_for(max_model_len or config.max_position_embeddings) * BLOCK * any(b.is_tree for b in buckets)
    slots = rows + min(STAGING_SLOTS, rows + 1) * prefix_caching

    expert = config.moe_intermediate_size + config.hidden_size
    widest = max(2 * config.intermediate_size, 2 * config.conv_channels, 2 * config.num_experts_per_tok * expert)
    widest = max(widest, 2 * config.hc_count * config.hidden_size)
    # Each bucket keeps its own logits and hidden states. Sampling makes a few more of the largest logits.
    scored = [bucket.rows * bucket.width for bucket in buckets]
    workspace = (
        4 * vocab * (sum(scored) + 4 * max(*scored, *(bucket.scored_at_once for bucket in buckets)))
        + 12 * buckets[-1].tokens * widest
    )
    workspace += 4 * sum(bucket.tokens for bucket in buckets) * config.hidden_state_size
    workspace += sum(kind.workspace(config, rows, dtype) for kind in layouts[0].kinds.values())
    context = max_model_len or config.max_position_embeddings
    workspace += max(numerics.workspace(config, bucket, context) for bucket in buckets)
    workspace += bytes_on_device(one) - slot_size - page_size  # what the cache holds beside its slots and pages
    workspace += slots * history
    # Values and ids, for two steps at a time. The default's few are within the scratch.
    workspace += 16 * max(0, max_logprobs - DEFAULT_MAX_LOGPROBS) * (buckets[-1].tokens + max(scored))
    workspace += total // 64  # the allocator's gaps, and the libraries' scratch

    longest = config.max_position_embeddings
    if max_model_len and max_model_len > longest:
        raise EngineError(f"max_model_len is {max_model_len}, but the model has only {longest} positions.")
    if kv_bytes and not (pages := kv_bytes // page_size):
        raise EngineError(f"kv_cache_memory_bytes is {kv_bytes}, but one KV page takes {page_size} bytes.")
    left = total - weights - for_images - workspace - slots * slot_size
    if left < page_size * (pages or 1):
        raise DoesNotFit(
            f"The model does not fit in {total / GIB:.2f} GiB a device: its weights take {weights / GIB:.2f} GiB, "
            f"{_images(for_images)}working space {workspace / GIB:.2f} GiB, "
            f"{slots} states {slots * slot_size / GIB:.2f} GiB, "
            f"and {(pages or 1) * BLOCK} tokens of KV {(pages or 1) * page_size / GIB:.2f} GiB."
        )
    one_context = pages_for(max_model_len or longest)
    useful = rows * (8 * (one_context + 2 * state_pages) if prefix_caching else one_context)
    if cpu:  # other programs need this memory too
        useful = min(useful, max(one_context, GIB // 4 // page_size) + 2 * rows * state_pages * prefix_caching)
    pages = pages or min(left // page_size, useful)
    if max_model_len and one_context > pages:
        raise DoesNotFit(f"max_model_len is {max_model_len}, but the KV pages that fit hold {pages * BLOCK} tokens.")
    max_model_len = max_model_len or min(longest, pages * BLOCK)
    return Memory(weights, for_images, workspace, rows, slots, slot_size, pages, page_size, state_pages, max_model_len)
