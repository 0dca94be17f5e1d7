"""The largest defaults that fit a device's memory, and what would help when nothing does."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from jgdn.checkpoint import Checkpoint
from jgdn.common import machine
from jgdn.common.sizes import GIB
from jgdn.common.table import Bucket, make_buckets
from jgdn.device import memory
from jgdn.device.drafter import Drafter
from jgdn.device.mtp_drafter import MTPDrafter
from jgdn.device.platform import MOST_OF_A_CARD
from jgdn.device.programs import abstract_draft_weights
from jgdn.engine.drafts import StepCost, asked_drafts, row_shapes
from jgdn.engine.options import MOST_REQUESTS, Options
from jgdn.model.architectures import layer_kinds, without_tables
from jgdn.model.config import ModelConfig
from jgdn.model.deterministic import DETERMINISTIC
from jgdn.model.numerics import FAST, Numerics
from jgdn.model.parameter import bytes_on_device
from jgdn.model.sharding import make_mesh

MANY_REQUESTS = (MOST_REQUESTS, 64)  # that run together on a GPU with memory to spare
# Otherwise: requests that run together and tokens in a step, from the most down.
SIZES = ((32, 2048), (16, 2048), (8, 2048), (8, 1024), (4, 1024), (4, 512), (2, 512), (1, 512), (1, 256))
EXPERT_STEP = 4096  # tokens. A step reads nearly every expert, so a long prompt is quicker in fewer of them
# Those are given up for the first of these contexts that can be had. It holds a prompt of 32,768 and a short reply.
CONTEXTS = (32_768 + 256, 16_384, 8_192, 4_096, 1)
MOST_OF_THE_HOST = 0.8  # of its free memory, that n-gram tables may take


def numerics_for(options: Options) -> Numerics:
    return DETERMINISTIC if options.deterministic else FAST


def can_draft(config: ModelConfig, drafter: Drafter) -> bool:
    return config.mtp or not drafter.USES_MTP


def is_long_enough(sizes: memory.Memory, config: ModelConfig, options: Options) -> bool:
    asked = options.max_model_len or options.num_gpu_blocks_override or options.kv_cache_memory_bytes
    return bool(asked) or sizes.max_model_len >= min(CONTEXTS[0], config.max_position_embeddings)


def is_roomy(sizes: memory.Memory, config: ModelConfig, options: Options) -> bool:
    """Whether the longest context fits. With many requests, their states must also take less than the KV pages."""
    is_crowded = sizes.rows > (options.max_num_seqs or SIZES[0][0])
    whole = sizes.max_model_len == (options.max_model_len or config.max_position_embeddings)
    return whole and not (is_crowded and sizes.slots * sizes.slot_size > sizes.pages * sizes.page_size)


class Layout(NamedTuple):
    params: Any
    drafter: Drafter
    draft_weights: Any
    buckets: list[Bucket]
    sizes: memory.Memory


@dataclass(frozen=True)
class MemoryPlanner:
    """Chooses the buckets, slots and pages that fit on each device beside the weights."""

    checkpoint: Checkpoint
    options: Options
    mesh: Mesh
    dtype: Any
    total: int  # bytes on each device
    for_images: int = 0  # of those: the vision tower, and room for the largest image
    cpu: bool = False
    drafter: Drafter = field(default_factory=MTPDrafter)  # unless the options ask for no drafts
    could_use_more: bool = True  # whether a higher gpu_memory_utilization would raise `total`
    device_kind: str = "cpu"
    on_kernels: bool = False

    def fit(self) -> Layout:
        try:
            return self._largest()
        except memory.DoesNotFit as error:
            helps = [", ".join(f"{name}={value!r}" for name, value in change.items()) for change in self._remedies()]
            advice = f"It fits with: {'; or '.join(helps)}." if helps else "It needs a larger card, or more of them."
            raise memory.DoesNotFit(f"{error} {advice}") from None

    def _largest(self) -> Layout:
        """N-gram tables go to the host's memory only if the device has no room for them beside a long context."""
        if not self._host_can_hold_tables():
            return self._largest_as_placed()
        with contextlib.suppress(memory.DoesNotFit):
            if is_long_enough((layout := self._largest_as_placed()).sizes, self.checkpoint.config, self.options):
                return layout
        return replace(self, checkpoint=replace(self.checkpoint, tables_on_host=True))._largest_as_placed()

    def _host_can_hold_tables(self) -> bool:
        if self.cpu or not self.checkpoint.config.ngrams:
            return False
        params = self.checkpoint.abstract(self.dtype, self.options.quantization, self.mesh)
        each = bytes_on_device(params) - bytes_on_device(without_tables(self.checkpoint.config, params))
        needed = each * self.mesh.size + self.options.kv_offloading_size * GIB
        return needed < MOST_OF_THE_HOST * machine.available_host_memory()

    def _largest_as_placed(self) -> Layout:
        config, options = self.checkpoint.config, self.options
        asked = asked_drafts(options, can_draft(config, self.drafter), options.max_num_seqs or MOST_REQUESTS)
        drafter = self.drafter if set(asked) != {0} else Drafter()
        params = self.checkpoint.abstract(self.dtype, options.quantization, self.mesh, mtp=drafter.USES_MTP)
        draft_weights = abstract_draft_weights(drafter, self.mesh, params)
        weights, found = bytes_on_device((params, draft_weights)), []
        multiplied = without_tables(config, params)
        cost = StepCost(config.shard(self.mesh.size), multiplied, draft_weights, self.device_kind, self.on_kernels)
        kinds, growth = layer_kinds(config, numerics_for(options)).values(), 4 if self.cpu else 2
        trees = drafter.MAKES_TREES and all(kind.VERIFIES_TREES for kind in kinds)

        def layout(requests: int, tokens: int) -> Layout:
            shapes = row_shapes(asked[: options.max_num_seqs or requests], cost, growth, trees)
            buckets = make_buckets(shapes, options.max_num_batched_tokens or tokens, growth)
            return Layout(params, drafter, draft_weights, buckets, self._divide(buckets, weights, drafter))

        for requests in () if self.cpu else (*MANY_REQUESTS, SIZES[0][0]):
            with contextlib.suppress(memory.DoesNotFit):
                large = layout(requests, EXPERT_STEP if config.num_experts else SIZES[0][1])
                if is_roomy(large.sizes, config, options):
                    return large
        for requests, tokens in SIZES:
            try:
                found.append(layout(requests, min(tokens, 512) if self.cpu else tokens))
            except memory.DoesNotFit:
                if (requests, tokens) == SIZES[-1] and not found:
                    raise
                continue
            if is_long_enough(found[-1].sizes, config, options):
                return found[-1]
        return next(each for context in CONTEXTS for each in found if each.sizes.max_model_len >= context)

    def _divide(self, buckets: list[Bucket], weights: int, drafter: Drafter) -> memory.Memory:
        return memory.divide(
            *(self.checkpoint.config, buckets, self.dtype, weights, self.total),
            for_images=self.for_images,
            devices=self.mesh.size,
            draft_layers=drafter.ATTENTION_LAYERS,
            prefix_caching=self.options.enable_prefix_caching,
            fp8_pages=self.options.kv_cache_dtype.startswith("fp8"),
            numerics=numerics_for(self.options),
            max_logprobs=self.options.most_logprobs(self.checkpoint.config.vocab_size),
            max_model_len=self.options.max_model_len,
            pages=self.options.num_gpu_blocks_override,
            kv_bytes=self.options.kv_cache_memory_bytes,
            cpu=self.cpu,
        )

    def _changes(self) -> Iterator[dict[str, Any]]:
        """Those that cost least come first."""
        cache_sizes = "num_gpu_blocks_override", "kv_cache_memory_bytes"
        for name in ("max_model_len", "max_num_seqs", "max_num_batched_tokens", *cache_sizes):
            if getattr(self.options, name):
                yield {name: None}
        if self.could_use_more and self.options.gpu_memory_utilization < MOST_OF_A_CARD:
            yield {"gpu_memory_utilization": MOST_OF_A_CARD}
        if self.for_images:
            yield {"language_model_only": True}
        yield from ({"kv_cache_dtype": "fp8"}, {"num_speculative_tokens": 0})
        yield from ({"quantization": name} for name in ("fp8", "int4"))
        yield from ({"tensor_parallel_size": n} for n in (2, 4, 8) if self.mesh.size < n <= jax.local_device_count())

    def _remedies(self) -> list[dict[str, Any]]:
        """The changes that work alone. If none does, as few as work together."""
        changes = [change for change in self._changes() if "tensor_parallel_size" not in change or not self.cpu]
        if alone := [change for change in changes if self._fits_with(change)]:
            return alone
        together = {name: value for change in changes for name, value in change.items()}
        if not self._fits_with(together):
            return []
        for name in reversed(list(together)):
            if self._fits_with(fewer := {other: value for other, value in together.items() if other != name}):
                together = fewer
        return [together]

    def _fits_with(self, change: dict[str, Any]) -> bool:
        """With a context worth having."""
        options = replace(self.options, **change)
        total = int(self.total * options.gpu_memory_utilization / self.options.gpu_memory_utilization)
        for_images, mesh = (
            0 if options.language_model_only else self.for_images,
            make_mesh(options.tensor_parallel_size),
        )
        with contextlib.suppress(memory.DoesNotFit, ValueError):  # the model may not divide, or not be quantised
            sizes = replace(self, options=options, mesh=mesh, total=total, for_images=for_images)._largest().sizes
            return sizes.max_model_len >= (
                options.max_model_len or min(4096, self.checkpoint.config.max_position_embeddings)
            )
        return False
