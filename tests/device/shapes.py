"""An engine's programs for a shape and a number of devices, with no weights made."""

import jax.numpy as jnp

from jgdn.checkpoint import Checkpoint
from jgdn.device.drafter import Drafter
from jgdn.device.mtp_drafter import MTPDrafter
from jgdn.device.programs import Shapes, abstract_draft_weights, programs
from jgdn.model.adapter_slots import AdapterSlots
from jgdn.model.architectures import parameters
from jgdn.model.parameter import Kind
from jgdn.model.sharding import make_mesh


def abstract_programs(
    config, buckets, *, devices=1, mesh=None, dtype=jnp.bfloat16, quantization=None, adapters=0, **features
):
    mesh, drafts = mesh or make_mesh(devices), any(bucket.width > 1 for bucket in buckets)
    adapted = (p for p in parameters(config) if p.kind in (Kind.LINEAR, Kind.MATRIX) and not p.in_mtp)
    slots = AdapterSlots(
        adapters, 16, tuple(p for p in adapted if adapters and len(p.shape) == 2 and p.path[-1] != "router")
    )
    params = Checkpoint(config, adapter_slots=slots).abstract(dtype, quantization, mesh, mtp=drafts)
    drafter = MTPDrafter() if drafts else Drafter()
    drafting = drafter, abstract_draft_weights(drafter, mesh, params)
    sizes = {"slots": 33, "pages": 512, "max_pages": 256, "adapter_rank": 16}
    return programs(Shapes(config, mesh, jnp.dtype(dtype), params, *drafting, buckets, **sizes | features))
