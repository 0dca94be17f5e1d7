"""What an engine will be, settled from its options and the device before any weight is read."""

import logging
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jgdn.checkpoint import Checkpoint
from jgdn.common.sizes import GIB, pages_for
from jgdn.device import memory
from jgdn.device.drafter import Drafter
from jgdn.device.platform import start_jax
from jgdn.device.programs import Shapes
from jgdn.device.step import MAX_MULTI_STEP
from jgdn.engine.drafts import asked_drafts
from jgdn.engine.fit import SIZES, MemoryPlanner, can_draft, numerics_for
from jgdn.engine.options import Options
from jgdn.errors import EngineError
from jgdn.model.architectures import without_tables
from jgdn.model.config import ModelConfig
from jgdn.model.parameter import bytes_on_device
from jgdn.model.sharding import make_mesh
from jgdn.pallas.cards import Card
from jgdn.pallas.kernels import kernel_card, obstacle

log = logging.getLogger("jgdn")
SLOW_STEP_BYTES = 20e9  # a step that reads more weights than this outlasts the host's work for it


def activation_type(options: Options, cpu: bool) -> Any:
    return jnp.dtype(("float32" if cpu else "bfloat16") if options.dtype == "auto" else options.dtype)


def host_gib(config: ModelConfig, options: Options) -> float:
    """The most of the host's memory that may be pinned for offloaded pages and n-gram tables."""
    values = sum(sum(each.sizes) for each in config.ngrams.hashes) * config.ngrams.head_dim if config.ngrams else 0
    return options.kv_offloading_size + 4 * values / GIB


def _most_steps(options: Options, config: ModelConfig, params: Any, on_kernels: bool) -> int:
    """The most steps in one multi-step call."""
    if (asked := options.num_scheduler_steps) and asked > MAX_MULTI_STEP:
        raise EngineError(f"num_scheduler_steps must be at most {MAX_MULTI_STEP}, not {asked}.")
    routed = config.num_experts_per_tok / (config.num_experts or 1)
    read = sum(bytes_on_device(leaf) * (routed if leaf.ndim == 3 else 1) for leaf in jax.tree.leaves(params))
    return asked or (MAX_MULTI_STEP if on_kernels and read < SLOW_STEP_BYTES else 1)


class StartupPlan(NamedTuple):
    shapes: Shapes
    sizes: memory.Memory
    card: Card | None  # whose kernels are to run, or None for XLA alone
    host_pages: int
    most_steps: int


def plan(checkpoint: Checkpoint, options: Options, drafter: Drafter, for_images: int = 0) -> StartupPlan:
    """`for_images` is the bytes on each device that are kept for the vision tower."""
    config, devices, caching = checkpoint.config, options.tensor_parallel_size, options.enable_prefix_caching
    asked_drafts(options, can_draft(config, drafter), 1)  # these two refuse what is wrong whatever the device
    checkpoint.dtypes("float32", options.quantization, devices, mtp=True)
    platform = start_jax(options.gpu_memory_utilization, devices, host_gib(config, options))
    mesh = make_mesh(devices)
    device = mesh.devices.flat[0]
    cpu = device.platform == "cpu"
    dtype = activation_type(options, cpu)
    card = kernel_card(options.kernels, device, dtype)

    total, could_use_more = platform.available(list(mesh.devices.flat), options.gpu_memory_utilization)
    where = device.device_kind, card is not None
    planner = MemoryPlanner(checkpoint, options, mesh, dtype, total, for_images, cpu, drafter, could_use_more, *where)
    params, drafter, draft_weights, buckets, sizes = planner.fit()
    host_pages = math.floor(options.kv_offloading_size * GIB / (sizes.page_size * devices)) * caching
    most_steps = _most_steps(options, config, without_tables(config, params), card is not None)
    shapes = Shapes(
        *(config, mesh, dtype, params, drafter, draft_weights, buckets, sizes.slots, sizes.pages),
        max_pages=pages_for(sizes.max_model_len),
        multi_step=most_steps > 1,
        segmented=card is not None,
        prefix_caching=caching,
        offloading=host_pages > 0,
        fp8_pages=options.kv_cache_dtype.startswith("fp8"),
        numerics=numerics_for(options),
        max_logprobs=max(1, options.most_logprobs(config.vocab_size)),
    )
    return StartupPlan(shapes, sizes, card, host_pages, most_steps)


def announce(planned: StartupPlan, checkpoint: Checkpoint, options: Options) -> None:
    shapes, sizes, card = planned[:3]
    buckets, dtype, device = shapes.buckets, shapes.dtype, shapes.mesh.devices.flat[0]
    if device.platform == "gpu" and card is None and options.kernels == "auto":
        log.warning("Running on XLA, which is much slower than the Pallas kernels: %s.", obstacle(device, dtype))
    log.info("Memory on each device: %s", sizes)
    if shapes.tables_on_host:
        log.warning("The n-gram table does not fit on the device, so each step fetches its rows from the host.")
    if not options.max_num_seqs and sizes.rows < SIZES[0][0]:
        log.info(
            "To leave room for context, %d requests run together, in steps of %d tokens.",
            sizes.rows,
            buckets[-1].tokens,
        )
    if card is None and (checkpoint.quantized or checkpoint.schemes or options.quantization):
        log.warning("Quantised weights stay so in memory, and are widened to %s at each use, which is slow.", dtype)
