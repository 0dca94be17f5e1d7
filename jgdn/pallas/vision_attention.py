"""Attention within one image: every patch sees every other."""

from typing import Any

import jax
import jax.numpy as jnp

from jgdn.pallas import portable
from jgdn.pallas.common.vision import needs
from jgdn.pallas.hopper import CARDS
from jgdn.pallas.hopper import vision_attention as hopper
from jgdn.pallas.noise import Noise
from jgdn.pallas.op import Candidate, Example, Op
from jgdn.pallas.portable import vision_attention as any_card

SCORES = 2**25  # the most that the reference holds at once


def vision_attention_reference(q: jax.Array, k: jax.Array, v: jax.Array, length: jax.Array) -> jax.Array:
    """q, k and v [N, H, d] -> o [N, H, d]. Patches from `length` i32[1] on are padding, which must be finite.

    Nothing sees the padding, and its own outputs are finite.
    """
    patches, heads, d = q.shape
    options: dict[str, Any] = {"preferred_element_type": jnp.float32}
    options["precision"] = "highest" if q.dtype == jnp.float32 else None
    real, k, v = jnp.arange(patches) < length[0], k.swapaxes(0, 1), v.swapaxes(0, 1)

    @jax.checkpoint  # or a gradient would keep every score
    def attend(query: jax.Array) -> jax.Array:
        scores = jnp.einsum("hd,hnd->hn", query, k, **options) * d**-0.5
        weights = jax.nn.softmax(jnp.where(real, scores, -jnp.inf)).astype(v.dtype)
        return jnp.einsum("hn,hnd->hd", weights, v, **options).astype(q.dtype)

    return jax.lax.map(attend, q, batch_size=min(patches, max(1, SCORES // (heads * patches))))


def _example(noise: Noise, q: Any, *_: Any) -> Example:
    """An image that ends inside a tile, with whole tiles of padding after it."""
    shape, length = (512, *q.shape[1:]), 300
    q, k, v = (noise(shape, q.dtype, scale) for scale in (2, 2, 1))
    return Example((q, k, v, jnp.array([length], jnp.int32)), lambda o: o[:length])


vision_attention = Op(
    "vision_attention",
    vision_attention_reference,
    (
        Candidate(hopper.vision_attention, CARDS, needs),
        Candidate(any_card.vision_attention, portable.CARDS, needs),
    ),
    example=_example,
    variant=lambda q, *_: q.shape[1:],
)
