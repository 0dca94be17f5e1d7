"""Whether an engine takes images, and the room that it keeps for them."""

import logging
from dataclasses import replace

import jax
import jax.numpy as jnp

from jgdn.checkpoint import Checkpoint
from jgdn.checkpoint.vision import Tower, open_tower
from jgdn.device import memory
from jgdn.device.platform import start_jax
from jgdn.device.step import Step
from jgdn.device.tower import image_ladder, working_bytes
from jgdn.engine.options import Options
from jgdn.engine.plan import Plan, plan
from jgdn.errors import EngineError
from jgdn.text.image_options import BOUNDS, bounded, most_images, unread
from jgdn.text.messages import TEXT_ONLY

log = logging.getLogger("jgdn")


def chosen_tower(checkpoint: Checkpoint, options: Options) -> Tower | str:
    """Or a sentence that says why there is none."""
    if options.language_model_only:
        return "The engine was started with language_model_only."
    if not most_images(options.limit_mm_per_prompt):
        return "The engine's limit_mm_per_prompt allows none."
    dummy, settings = options.load_format == "dummy", options.mm_processor_kwargs or {}
    tower = open_tower(checkpoint.folder, checkpoint.config, dummy=dummy, overrides=options.hf_overrides)
    if not isinstance(tower, Tower):
        return tower or TEXT_ONLY
    for name in unread(settings):
        log.warning("%s's %s has no effect.", BOUNDS, name)
    return replace(tower, config=replace(tower.config, vision=bounded(tower.vision, settings)))


def plan_with_tower(checkpoint: Checkpoint, tower: Tower, options: Options, step_type: type[Step]) -> Plan:
    start_jax(options.gpu_memory_utilization, options.kv_offloading_size)
    cpu = jax.local_devices()[0].platform == "cpu"
    dtype = jnp.dtype(("float32" if cpu else "bfloat16") if options.dtype == "auto" else options.dtype)
    most = min(tower.vision.most_tokens, options.max_model_len or tower.config.max_position_embeddings)
    params = tower.abstract(dtype)
    weights = memory.bytes_on_device(params)
    space = working_bytes(tower.config, dtype, most, options.max_num_batched_tokens or 2048)
    taken = (
        f"The vision tower takes {weights / memory.GIB:.2f} GiB, and room for an image of {most} tokens "
        f"{space / memory.GIB:.2f} GiB. Lower max_pixels in {BOUNDS} to need less, or set language_model_only."
    )
    try:
        planned = plan(checkpoint, options, step_type, reserved=weights + space)
    except EngineError as error:
        raise EngineError(f"{error} {taken}" if " fit" in str(error) else str(error)) from None
    log.info(taken)
    shapes, sizes = planned.shapes, image_ladder(min(most, planned.sizes.max_model_len), cpu)
    params = jax.tree.map(lambda leaf: shapes.array(leaf.dtype, *leaf.shape), params)
    config = replace(shapes.config, vision=tower.vision)
    return planned._replace(shapes=replace(shapes, config=config, tower=params, image_sizes=sizes))
