"""Causal attention over whole sequences of packed documents, with its gradient.

The kernels attend to the first pass. A draft's own chain is one key from each later pass, and is left to XLA.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jgdn.pallas.common.attention_sequences import Tokens, Upstream, attend, gradient
from jgdn.pallas.common.flash import HEAD, SCORE_SCALE
from jgdn.pallas.common.registers import f32
from jgdn.pallas.documents import flat_positions, positions
from jgdn.pallas.families import family
from jgdn.pallas.noise import Noise
from jgdn.pallas.op import Example, Gradient, Op, on_every_card
from jgdn.pallas.sequences import QUERY_CHUNK, in_chunks

KeysAndValues = tuple[Array, Array]


def attention_sequences_reference(
    q: Array, passes: tuple[KeysAndValues, ...], position: Array, chosen: Array | None = None, *, group_size: int = 1
) -> Array:
    """Causal attention: q [B, length, Hkv, G, d], and keys and values [B, length, Hkv, d] -> the shape of q.

    The model has one pass, and the MTP head one for each draft. As when decoding, a token's draft sees the first pass
    up to that token, and then its own chain of drafts. Sparse attention gives the groups that it has `chosen`.
    """
    index, scale, dtype = jnp.arange(q.shape[1]), q.shape[-1] ** -0.5, q.dtype
    exact = "highest" if dtype == jnp.float32 else None

    def einsum(subscripts: str, *operands: Array) -> Array:
        narrow = (x.astype(dtype) for x in operands)
        return jnp.einsum(subscripts, *narrow, precision=exact, preferred_element_type=jnp.float32)

    def one_sequence(q: Array, passes: tuple[KeysAndValues, ...], position: Array, chosen: Any) -> Array:
        keys, values = (x.astype(jnp.float32) for x in passes[0])  # so that their gradients add up in float32

        def attend(q: Array, chain: tuple[KeysAndValues, ...], first: Array, last: Array, chosen: Any) -> Array:
            seen = (first[:, None] <= index) & (index <= last[:, None])
            if chosen is not None:
                starts = jnp.zeros_like(seen).at[jnp.arange(len(seen))[:, None], chosen].set(True, mode="drop")
                seen &= starts[:, index - position % group_size]
            causal = jnp.where(seen, einsum("thgd,shd->hgts", q, keys), -jnp.inf)
            chained = [einsum("thgd,thd->hgt", q, key)[..., None] for key, _ in chain]
            weights = jax.nn.softmax(jnp.concatenate([causal, *chained], axis=-1) * scale)
            o = einsum("hgts,shd->thgd", weights[..., : len(index)], values)
            for draft, (_, value) in enumerate(chain):
                o += einsum("hgt,thd->thgd", weights[..., len(index) + draft], value)
            return o.astype(dtype)

        return in_chunks(attend, QUERY_CHUNK, q, passes[1:], index - position, index, chosen)

    return jax.vmap(one_sequence)(q, passes, position, chosen)


def _tokens(q: Array, passes: tuple[KeysAndValues, ...], position: Array) -> Tokens:
    q, k, v = (x.reshape(position.size, -1) for x in (q, *passes[0]))
    return Tokens(q, k, v, jnp.arange(position.size) - flat_positions(position))


def _dot(grouped: Array, x: Array) -> Array:
    """[B, length, Hkv, G, d] by [B, length, Hkv, d] -> f32[B, length, Hkv, G, 1]"""
    return (f32(grouped) * f32(x)[..., None, :]).sum(axis=-1, keepdims=True)


def _chained_score(q: Array, key: Array) -> Array:
    return _dot(q, key) * SCORE_SCALE


def attention_forward(*arguments: Any) -> Array:
    return attention_keeping(*arguments)[0]


def attention_keeping(
    q: Array, passes: tuple[KeysAndValues, ...], position: Array, _: None = None
) -> tuple[Array, tuple[Array, Array]]:
    out, mass = attend(_tokens(q, passes, position), family().instructions)
    out, mass = out.reshape(q.shape), mass.T.reshape(*q.shape[:-1], 1)
    for key, value in passes[1:]:
        score, before = _chained_score(q, key), mass
        mass = jnp.logaddexp2(before, score)
        out = out * jnp.exp2(before - mass) + value[..., None, :] * jnp.exp2(score - mass)
    out = out.astype(q.dtype)
    return out, (out, mass)


def attention_backward(
    kept: tuple[Array, Array], d_out: Array, q: Array, passes: tuple[KeysAndValues, ...], position: Array, *others: None
) -> tuple[Any, ...]:
    (out, mass), tokens, use = kept, _tokens(q, passes, position), family().instructions
    along = (f32(d_out) * f32(out)).sum(axis=-1, keepdims=True)
    upstream = Upstream(d_out.reshape(position.size, -1), *(x.reshape(position.size, -1).T for x in (mass, along)))
    d_q, d_k, d_v = (f32(gradient(of, tokens, upstream, use)).reshape(q.shape) for of in "qkv")
    by_query_head = [(d_k, d_v)]
    for key, value in passes[1:]:
        weight = jnp.exp2(_chained_score(q, key) - mass)
        d_score = weight * (_dot(d_out, value) - along) * HEAD**-0.5
        d_q += d_score * key[..., None, :]
        by_query_head.append((d_score * q, weight * d_out))
    d_passes = jax.tree.map(lambda x: x.sum(axis=-2).astype(q.dtype), tuple(by_query_head))
    return d_q.astype(q.dtype), d_passes, None, *others


def _needs(q: Array, passes: Any, position: Array, chosen: Array | None = None, **_: Any) -> dict[str, bool]:
    return {
        "bfloat16": q.dtype == jnp.bfloat16,
        f"heads of {HEAD}": q.shape[-1] == HEAD,
        "dense attention": chosen is None,
    }


def _example(noise: Noise, q: Any, passes: Any, _: Any, *others: None) -> Example:
    position = positions()
    q, passes = jax.tree.map(lambda x: noise((*position.shape, *x.shape[2:]), x.dtype, 1.5), (q, passes))
    return Example((q, passes, position, *others))


attention_sequences = Op(
    "attention_sequences",
    attention_sequences_reference,
    on_every_card(attention_forward, _needs, Gradient(attention_keeping, attention_backward)),
    example=_example,
    variant=lambda q, *_: q.shape[2:],
)
