"""`jgdn.load`: a checkpoint as a Flax module and its parameters."""

import os

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jgdn.checkpoint.opening import open_checkpoint
from jgdn.checkpoint.vision import Tower, open_tower
from jgdn.model.architectures import model_class
from jgdn.model.parameter import Params
from jgdn.model.transformer import Transformer


def load(model: str | os.PathLike[str] = "demo", *, dtype: DTypeLike = "auto") -> tuple[Transformer, Params]:
    """The Flax module and the parameters of "demo", a folder or a hub id. `auto` is bfloat16, or float32 on a CPU."""
    if isinstance(dtype, str) and dtype == "auto":
        dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    if dtype not in ("bfloat16", "float32", jnp.bfloat16, jnp.float32, np.float32):
        raise ValueError(f"dtype must be one of auto, bfloat16, float32, not {dtype!r}")
    checkpoint = open_checkpoint(model)
    config, params = checkpoint.config, checkpoint.dense(dtype)
    if isinstance(tower := open_tower(checkpoint.folder, config), Tower):
        config, params = tower.config, params | {"visual": tower.load(dtype)}
    return model_class(config)(config, jnp.dtype(dtype)), params
