"""Normalise and rotate the queries and keys of an attention layer, and put the keys and values into their pages."""

from typing import Any

import jax
import jax.numpy as jnp

from jgdn.pallas.common import kv_write as common
from jgdn.pallas.noise import Noise
from jgdn.pallas.norm import normalize
from jgdn.pallas.op import Example, Op, on_every_card
from jgdn.pallas.pages import Pages


def norm_and_rotate(heads: jax.Array, weight: jax.Array, cos: jax.Array, sin: jax.Array, eps: float) -> jax.Array:
    """RMSNorm and then RoPE, of heads [T, H, d]."""
    x, half = normalize(heads, eps) * (1 + weight), cos.shape[1]
    a, b, c, s = x[..., :half], x[..., half : 2 * half], cos[:, None], sin[:, None]
    return jnp.concatenate([a * c - b * s, b * c + a * s, x[..., 2 * half :]], -1).astype(heads.dtype)


def rotated_heads(
    qkv: jax.Array, q_norm: jax.Array, k_norm: jax.Array, cos: jax.Array, sin: jax.Array, kv_heads: int, eps: float
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """q, k and v, each [T, H, d]."""
    heads = qkv.reshape(len(qkv), -1, len(q_norm))
    q, k, v = heads[:, : -2 * kv_heads : 2], heads[:, -2 * kv_heads : -kv_heads], heads[:, -kv_heads:]
    return norm_and_rotate(q, q_norm, cos, sin, eps), norm_and_rotate(k, k_norm, cos, sin, eps), v


def kv_write_reference(
    qkv: jax.Array,  # [T, (2Hq + 2Hkv) * d]  each head's query then its gate | k | v
    q_norm: jax.Array,  # f32[d]
    k_norm: jax.Array,  # f32[d]
    cos: jax.Array,  # f32[T, rotary / 2]
    sin: jax.Array,
    destination: jax.Array,  # i32[T]  page * page_size + offset, or -1 for nowhere
    pages: Pages,
    *,
    eps: float,
) -> tuple[jax.Array, Pages]:
    """Returns the queries [T, Hq*d] and the pages."""
    return write_heads(rotated_heads(qkv, q_norm, k_norm, cos, sin, pages.heads, eps), destination, pages)


def write_heads(heads: tuple[jax.Array, ...], destination: jax.Array, pages: Pages) -> tuple[jax.Array, Pages]:
    (q, k, v), (_, count, _, kv_heads, page_size, d) = heads, pages.data.shape
    page, offset = jnp.divmod(destination[:, None], page_size)
    line = ((pages.layer * count + page) * 2 * kv_heads + jnp.arange(2 * kv_heads)) * page_size + offset
    line = jnp.where(destination[:, None] >= 0, line, pages.data.size // d)
    return q.reshape(len(q), -1), pages.with_rows(line.ravel(), pages.stored(jnp.concatenate([k, v], 1).reshape(-1, d)))


def _as_values(like: Pages, widened: Pages) -> jax.Array:
    """A check turns every output into float32, FP8's bytes too."""
    return like.values(widened.data.astype(like.data.dtype))


def _example(noise: Noise, qkv: Any, q_norm: Any, k_norm: Any, cos: Any, sin: Any, _: Any, pages: Pages) -> Example:
    """Tokens on both sides of a page boundary, and some that go nowhere."""
    destination = jnp.array([190, 191, 64, 65, -1, 3, 4, -1] + [-1] * 7 + [100])
    angles = noise((len(destination), cos.shape[1]), jnp.float32, 2)
    pages = Pages(jnp.zeros((2, 3, *pages.data.shape[2:]), pages.data.dtype), jnp.ones(1, jnp.int32))
    tokens, norms = noise((len(destination), qkv.shape[1]), qkv.dtype), [noise.like(x, 0.3) for x in (q_norm, k_norm)]
    return Example(
        (tokens, *norms, jnp.cos(angles), jnp.sin(angles), destination, pages),
        lambda out: (out[0], _as_values(pages, out[1])),
    )


kv_write = Op(
    "kv_write",
    kv_write_reference,
    on_every_card(common.kv_write, common.kv_write_needs),
    example=_example,
    variant=lambda qkv, *_: qkv.shape[1],
)
