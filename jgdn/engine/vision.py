"""Whether an engine takes images, and the room that it keeps for them."""

import logging
from dataclasses import replace

import jax

from jgdn.checkpoint import Checkpoint
from jgdn.checkpoint.vision import Tower, open_tower
from jgdn.device import memory
from jgdn.device.drafter import Drafter
from jgdn.device.platform import start_jax
from jgdn.device.tower import image_buckets, working_bytes
from jgdn.engine.fit import EXPERT_STEP, SIZES, is_long_enough
from jgdn.engine.options import Options
from jgdn.engine.plan import StartupPlan, activation_type, host_gib, plan
from jgdn.model.parameter import bytes_on_device
from jgdn.text.image_options import BOUNDS, bounded, most_media, unsupported_keys
from jgdn.text.messages import TEXT_ONLY

log = logging.getLogger("jgdn")
SMALLER_IMAGES = (4096, 2048)  # tokens. The last still holds a screen of 1920 × 1080


def chosen_tower(checkpoint: Checkpoint, options: Options) -> Tower | str:
    """The vision tower to load, or a sentence that says why there is none."""
    if options.language_model_only:
        return "The engine was started with language_model_only."
    if not any(most_media(options.limit_mm_per_prompt)):
        return "The engine's limit_mm_per_prompt allows none."
    dummy, settings = options.load_format == "dummy", options.mm_processor_kwargs or {}
    tower = open_tower(checkpoint.folder, checkpoint.config, dummy=dummy, overrides=options.hf_overrides)
    if not isinstance(tower, Tower):
        return tower or TEXT_ONLY
    for name in unsupported_keys(settings):
        log.warning("%s's %s has no effect.", BOUNDS, name)
    return replace(tower, config=replace(tower.config, vision=bounded(tower.vision, settings)))


def plan_with_tower(checkpoint: Checkpoint, tower: Tower, options: Options, drafter: Drafter) -> StartupPlan:
    """Unless the largest image has been chosen, it is made smaller where that buys a long context."""
    plans, chosen, each = [], options.mm_processor_kwargs, tower.vision.token_side**2
    smaller = [
        size * each for size in SMALLER_IMAGES if tower.vision.min_pixels <= size * each < tower.vision.max_pixels
    ]
    visions = [tower.vision, *(replace(tower.vision, max_pixels=pixels) for pixels in smaller if not chosen)]
    for vision in visions:
        try:
            plans.append(
                _plan(checkpoint, replace(tower, config=replace(tower.config, vision=vision)), options, drafter)
            )
        except memory.DoesNotFit:
            if vision is visions[-1]:
                raise
            continue
        if is_long_enough(plans[-1].sizes, tower.config, options):
            break
    if vision is not tower.vision:
        log.warning(
            "To leave room for context, images are scaled down to %d pixels: see %s.", vision.max_pixels, BOUNDS
        )
    return plans[-1]


def _plan(checkpoint: Checkpoint, tower: Tower, options: Options, drafter: Drafter) -> StartupPlan:
    start_jax(options.gpu_memory_utilization, options.tensor_parallel_size, host_gib(tower.config, options))
    cpu = jax.local_devices()[0].platform == "cpu"
    dtype = activation_type(options, cpu)
    most = min(tower.vision.most_tokens, options.max_model_len or tower.config.max_position_embeddings)
    params = tower.abstract(dtype)
    step = options.max_num_batched_tokens or (EXPERT_STEP if tower.config.num_experts else SIZES[0][1])
    space = working_bytes(tower.config, dtype, most, step)
    planned = plan(checkpoint, options, drafter, for_images=bytes_on_device(params) + space)
    shapes, sizes = planned.shapes, image_buckets(min(most, planned.sizes.max_model_len), cpu)
    params = jax.tree.map(lambda leaf: shapes.array(leaf.dtype, *leaf.shape), params)
    config = replace(shapes.config, vision=tower.vision)
    return planned._replace(shapes=replace(shapes, config=config, tower=params, image_sizes=sizes))
