"""From a checkpoint and options to a loop that is ready: weights loaded and programs compiled."""

import contextlib
import gc
import inspect
import logging
import sys
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

import jax.numpy as jnp

from jgdn.checkpoint import Checkpoint
from jgdn.checkpoint.vision import Tower
from jgdn.device import memory
from jgdn.device.compiler import Compiler
from jgdn.device.drafter import Drafter
from jgdn.device.mtp_drafter import MTPDrafter
from jgdn.device.programs import Shapes
from jgdn.device.runner import Runner
from jgdn.device.store import open_store
from jgdn.device.tower import block_steps
from jgdn.engine.drafts import describe_drafts
from jgdn.engine.loop import Loop
from jgdn.engine.multi_step import StepCounter
from jgdn.engine.options import Options
from jgdn.engine.plan import announce, plan
from jgdn.engine.vision import plan_with_tower
from jgdn.pallas.cards import Card
from jgdn.schedule.images import TowerCost
from jgdn.schedule.pool import Pool
from jgdn.schedule.prefix_cache import PrefixCache
from jgdn.schedule.scheduler import Scheduler
from jgdn.text.tokenizer import Tokenizer

log = logging.getLogger("jgdn")
SELDOM = 50_000  # new objects between two collections


def _compiler(shapes: Shapes, card: Card | None, strict: bool) -> Compiler:
    # A drafter may be defined outside the package, whose source is all that the store knows.
    source = inspect.getsource(sys.modules[type(shapes.drafter).__module__])
    logprobs = shapes.max_logprobs, shapes.processed_logprobs
    identity = repr((shapes.config, shapes.numerics, logprobs, shapes.drafter, source, shapes.tables_on_host))
    exact = shapes.dtype == jnp.float32
    return Compiler(
        shapes.mesh,
        exact=exact,
        xla_options=shapes.numerics.xla_options,
        card=card,
        strict=strict,
        store=open_store(list(shapes.mesh.devices.flat)),
        identity=identity,
    )


@contextlib.contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Tracing makes objects so fast that Python's default would spend an eighth of its time looking for cycles."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], SELDOM), *usual[1:])
    try:
        yield
    finally:
        if usual[0] < SELDOM:  # or another start raised it, and puts it back
            gc.set_threshold(*usual)


@_collecting_seldom()
def start(
    checkpoint: Checkpoint, tower: Tower | None, options: Options, drafter: Drafter | None, tokenizer: Future[Tokenizer]
) -> tuple[Loop, memory.Memory]:
    """The `tokenizer` is loaded meanwhile. Any error in it is raised before the weights are read."""
    drafter = drafter or MTPDrafter(options.draft_vocab_size)
    planned = plan_with_tower(checkpoint, tower, options, drafter) if tower else plan(checkpoint, options, drafter)
    announce(planned, checkpoint, options)
    shapes, sizes, card, host_pages, most_steps = planned
    processed = options.logprobs_mode == "processed_logprobs"
    shapes = replace(shapes, processed_logprobs=processed, adapter_rank=checkpoint.adapter_slots.rank)
    mesh, dtype, buckets = shapes.mesh, shapes.dtype, shapes.buckets
    device, checkpoint = mesh.devices.flat[0], replace(checkpoint, tables_on_host=shapes.tables_on_host)
    compiler = _compiler(shapes, card, strict=options.kernels != "auto")
    try:
        runner = Runner(shapes, compiler)
        # Without a warm-up, the programs of a first short request still show whether the kernels can be used.
        first = buckets[0], next(bucket for bucket in buckets if bucket.prefill)
        segments = [("segment", first[1], layers) for layers in shapes.segments(first[1])[:-1]]
        early = [*segments, *((name, bucket) for bucket in first for name in ("forward", "finish"))] if card else []
        runner.compile("empty_cache")
        compiling = runner.compile_all() if options.warmup else [runner.compile(*key) for key in early]
        message_start = tokenizer.result().message_start
        runner.fill(lambda: checkpoint.load(dtype, options.quantization, mesh, mtp=shapes.drafter.USES_MTP))
        if tower:
            runner.fill_tower(partial(tower.load, dtype))
        if options.warmup:
            runner.warm_up()
        for future in compiling:
            future.result()
    except BaseException:
        compiler.close()
        raise
    log.info(
        "%d × %s, %s, kernels: %s, drafts a step: %s",
        mesh.size,
        device.device_kind,
        dtype,
        runner.backend,
        describe_drafts(buckets),
    )

    block_cost = partial(block_steps, shapes.config, shapes.image_sizes, buckets[-1].tokens // mesh.size)
    marked = tower.vision.video_token_id if tower and shapes.config.ngrams else None
    pool = Pool(sizes.slots, sizes.pages)
    scheduler = Scheduler(
        pool,
        PrefixCache(pool, sizes.state_pages, host_pages, patience=sizes.rows) if shapes.prefix_caching else None,
        buckets,
        max_prompt_tokens=options.max_num_batched_tokens or buckets[-1].tokens,
        most_steps=most_steps,
        message_start=message_start,
        tower=TowerCost(tower.vision.depth, block_cost, marked) if tower else None,
        adapters=checkpoint.adapter_slots.columns,
    )
    counter = StepCounter(most_steps, fixed=options.num_scheduler_steps is not None)
    return Loop(runner, scheduler, counter, options.step_timeout or (600 if device.platform == "cpu" else 60)), sizes
