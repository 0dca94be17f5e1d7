"""From a checkpoint and options to a runner that is ready: kernels chosen, memory divided, programs compiled."""

import logging
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jgdn.checkpoint import Checkpoint
from jgdn.device import memory
from jgdn.device.cache import Cache, empty_cache
from jgdn.device.compiler import Compiler, cache_folder
from jgdn.device.draft_head import build_draft_head, shortlist
from jgdn.device.programs import programs, shardings
from jgdn.device.runner import Runner
from jgdn.device.step import Step, output_head
from jgdn.device.table import ladder
from jgdn.engine.loop import Loop
from jgdn.engine.options import Options
from jgdn.errors import EngineError
from jgdn.model.sharding import AXIS, cache_specs, check_size, make_mesh
from jgdn.pallas.backend import choose
from jgdn.pallas.sizes import pages_for
from jgdn.schedule.pool import Pool
from jgdn.schedule.scheduler import Scheduler
from jgdn.schedule.stats import Stats

log = logging.getLogger("jgdn")
MAX_DRAFTS = 15


def drafts_per_step(checkpoint: Checkpoint, asked: int | None) -> int:
    if asked and not checkpoint.config.mtp:
        raise EngineError(f"num_speculative_tokens is {asked}, but the checkpoint has no MTP head: see mtp_model.")
    if asked and asked > MAX_DRAFTS:
        raise EngineError(f"num_speculative_tokens must be at most {MAX_DRAFTS}, not {asked}.")
    return (8 if checkpoint.config.mtp else 0) if asked is None else asked


def placed(mesh: Mesh, shapes: Any, specs: Any) -> Any:
    return jax.tree.map(
        lambda leaf, spec: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, spec)),
        shapes,
        specs,
    )


def cache_maker(step: Step, slots: int, pages: int, dtype: Any) -> tuple[Callable[[], Cache], Cache]:
    """What makes each device's share of an empty cache, and the shapes of the whole."""
    share = partial(empty_cache, step.config, slots, pages, step.width, dtype)
    specs = cache_specs(jax.eval_shape(share))
    make = jax.shard_map(share, mesh=step.mesh, in_specs=(), out_specs=specs, check_vma=False)
    return make, placed(step.mesh, jax.eval_shape(make), specs)


def abstract_head(mesh: Mesh, params: Any, ids: Any) -> Any:
    head = jax.eval_shape(build_draft_head, output_head(params), ids)
    return placed(mesh, head, head.replace(w=P(AXIS), scale=P(AXIS), ids=P()))


def start(
    checkpoint: Checkpoint, options: Options, step_type: type[Step], message_start: int | None
) -> tuple[Loop, memory.Memory]:
    devices, quantized = options.tensor_parallel_size, checkpoint.quantized or options.quantization == "fp8"
    width = 1 + drafts_per_step(checkpoint, options.num_speculative_tokens)
    check_size(checkpoint.config, devices, quantized)
    # XLA walks all of a program's kernels before it replays their graph. This has it do so on a thread of its own.
    os.environ.setdefault("PJRT_GPU_ENABLE_ASYNC_DISPATCH", "1")
    memory.reserve(options.gpu_memory_utilization)
    mesh, config = make_mesh(devices), checkpoint.config.shard(devices)
    device = mesh.devices.flat[0]
    cpu = device.platform == "cpu"
    dtype = jnp.dtype(("float32" if cpu else "bfloat16") if options.dtype == "auto" else options.dtype)
    buckets = ladder(
        options.max_num_seqs, options.max_num_batched_tokens or (512 if cpu else 2048), width, 4 if cpu else 2
    )

    params = checkpoint.abstract(dtype, options.quantization, mesh, mtp=width > 1)
    ids = shortlist(config.vocab_size, options.draft_vocab_size, devices)
    head = abstract_head(mesh, params, ids) if width > 1 else None
    total = memory.available(device, options.gpu_memory_utilization) // (devices if cpu else 1)
    sizes = memory.divide(config, options, buckets, width, dtype, memory.bytes_on_device((params, head)), total, cpu)

    folder, whole = cache_folder(), NamedSharding(mesh, P())
    compiler = Compiler(mesh, exact=dtype == jnp.float32, store=folder / "programs" if folder and not cpu else None)

    def build(name: str, function: Callable[[], Any], outputs: Any = whole) -> Callable[[], Any]:
        compiled = compiler.start(repr((name, config)), function, out_shardings=outputs)
        return lambda: compiled.result()()

    def build_check(name: str, check: Callable[[], Any]) -> Callable[[], Any]:
        return build(name, jax.shard_map(check, mesh=mesh, in_specs=(), out_specs=P(), check_vma=False))

    try:
        step = step_type(config, choose(options.kernels, config, device, dtype, build_check), mesh, width)
        log.info(
            "%d × %s, %s, kernels: %s, drafts a step: %d",
            devices,
            device.device_kind,
            dtype,
            step.kernels.backend,
            width - 1,
        )
        log.info("Memory on each device: %s", sizes)
        if quantized and "linear" in step.kernels.fallen_back:
            log.warning("FP8 weights stay FP8 in memory, and are widened to %s at each use, which is slow.", dtype)
        make_cache, cache = cache_maker(step, sizes.slots, sizes.pages, dtype)
        make_cache = build(f"cache {sizes.slots} {sizes.pages} {width} {dtype}", make_cache, shardings(cache))
        max_pages = pages_for(sizes.max_model_len)
        runner = Runner(step, compiler, programs(step, buckets, max_pages, params, head, cache), max_pages)
        if options.warmup:
            runner.compile_all()  # while the weights load
        runner.params = checkpoint.load(dtype, options.quantization, mesh, mtp=width > 1)
        runner.head = head and jax.jit(build_draft_head, out_shardings=shardings(head))(output_head(runner.params), ids)
        runner.cache = make_cache()
        runner.leave_gaps()
        if options.warmup:
            runner.warm_up(buckets)
    except BaseException:
        compiler.close()
        raise
    scheduler = Scheduler(
        Pool(sizes.slots, sizes.pages),
        buckets,
        Stats(accepted_by_position=[0] * (width - 1)),
        width=width,
        max_prompt_tokens=options.max_num_batched_tokens or buckets[-1].tokens,
        prefix_caching=options.enable_prefix_caching,
        message_start=message_start,
    )
    return Loop(runner, scheduler, options.step_timeout or (600 if cpu else 60)), sizes
