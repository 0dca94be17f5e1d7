"""An engine's programs for a shape and a number of devices, with no weights made."""

import jax.numpy as jnp

from jgdn.checkpoint import Checkpoint
from jgdn.device.draft_head import draftable
from jgdn.device.programs import Shapes, abstract_head, programs
from jgdn.model.sharding import make_mesh


def abstract_programs(config, buckets, *, devices=1, mesh=None, dtype=jnp.bfloat16, quantization=None, **features):
    mesh, drafts = mesh or make_mesh(devices), any(bucket.width > 1 for bucket in buckets)
    params = Checkpoint(config).abstract(dtype, quantization, mesh, mtp=drafts)
    head = abstract_head(mesh, params, len(draftable(config.vocab_size, None, mesh.size))) if drafts else None
    sizes = {"slots": 33, "pages": 512, "max_pages": 256}
    return programs(Shapes(config, mesh, jnp.dtype(dtype), params, head, buckets, **sizes | features))
