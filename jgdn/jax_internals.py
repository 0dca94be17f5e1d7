"""Every use of JAX's private parts, each with its reason. `tests/test_jax_internals.py` fails when one changes."""

from collections.abc import Sequence

import jax
import numpy as np
from jax._src import xla_bridge
from jax._src.interpreters import pxla


def backends_are_initialized() -> bool:
    """Whether JAX has started. Any public way to ask would start it, and fix its memory settings."""
    return xla_bridge.backends_are_initialized()


def put_replicated(array: np.ndarray, sharding: jax.sharding.Sharding, devices: Sequence[jax.Device]) -> jax.Array:
    """The call that `jax.device_put` ends in. The way there takes twice as long, and a first token waits for it."""
    kind = jax.core.ShapedArray(array.shape, array.dtype)
    return pxla.batched_device_put(kind, sharding, [array] * len(devices), devices)
