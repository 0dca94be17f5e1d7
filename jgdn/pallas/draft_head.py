"""The drafter's logits, from an FP8 copy of the output head with one scale a row."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgdn.model.config import ModelConfig
from jgdn.pallas import tilings
from jgdn.pallas.activation import FP8, Activation, with_fp8
from jgdn.pallas.matmul import Operands
from jgdn.pallas.products import row_scaled_product
from jgdn.pallas.sizes import GROUP


def draft_logits_reference(h: jax.Array, w: jax.Array, scale: jax.Array) -> jax.Array:
    return jnp.einsum("td,nd->tn", h, w.astype(h.dtype), preferred_element_type=jnp.float32) * scale


def draft_logits_kernel(h: jax.Array, w: jax.Array, scale: jax.Array) -> jax.Array:
    if len(w) % GROUP:
        raise ValueError(f"the draft head needs a multiple of {GROUP} rows, not {len(w)}")
    a = with_fp8(Activation(h))
    source = Operands(w, a.fp8, None, a.scale)
    return row_scaled_product(source, scale, tilings.for_head(source))


def draft_logits_check(config: ModelConfig, op: Callable[..., Any]) -> tuple[Any, Any]:
    random, width = np.random.default_rng(0), min(config.hidden_size, 4 * GROUP)
    h = jnp.asarray(random.normal(size=(8, width)), jnp.bfloat16)
    w = jnp.asarray(random.normal(size=(2 * GROUP, width)).astype(FP8))
    scale = jnp.asarray(random.uniform(0.5, 2, size=len(w)), jnp.float32)
    return op(h, w, scale), draft_logits_reference(h, w, scale)
