"""An engine's programs for a shape and a number of devices, with no weights made."""

import jax
import jax.numpy as jnp

from jgdn.checkpoint import Checkpoint
from jgdn.device.draft_head import shortlist
from jgdn.device.programs import programs
from jgdn.device.step import Step
from jgdn.engine.startup import abstract_head, cache_maker
from jgdn.model.sharding import make_mesh
from jgdn.pallas.backend import Kernels


def abstract_programs(config, buckets, *, kind, devices=1, width=9, dtype=jnp.bfloat16, quantization=None):
    mesh = make_mesh(devices)
    params = Checkpoint(config).abstract(dtype, quantization, mesh, mtp=width > 1)
    head = abstract_head(mesh, params, shortlist(config.vocab_size, None, devices)) if width > 1 else None
    step = Step(config.shard(devices), Kernels.of(kind), mesh, width)
    cache = cache_maker(step, 33, 512, dtype)[1]
    return {program.key: program for program in programs(step, buckets, 256, params, head, cache)}


def lower(program, platform):
    function = jax.jit(program.function, out_shardings=program.outputs, donate_argnums=program.donated)
    return function.trace(*program.arguments).lower(lowering_platforms=(platform,))
