"""Training's ops for the experts and the losses. Their gradients take memory that is linear in the tokens."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jgdn.pallas.experts import apply_mlp, route
from jgdn.pallas.linear import matmul
from jgdn.pallas.op import Op
from jgdn.pallas.weights import Experts, Weight

QUERY_CHUNK = 256  # queries whose attention scores are held at once
LOGIT_CHUNK = 1024  # rows of logits that are held at once
_NORMALISER = "normaliser"  # of a softmax. It is kept for the gradient, which would else read the logits twice more


def in_chunks(function: Callable[..., Array], most: int, *arrays: Any) -> Array:
    """`function` of at most so many rows of the arrays at a time. Its gradient computes each chunk again."""
    rows = len(jax.tree.leaves(arrays)[0])
    chunks = -(-rows // most)

    def chunked(x: Array) -> Array:
        return jnp.pad(x, [(0, -rows % chunks)] + [(0, 0)] * (x.ndim - 1)).reshape(chunks, -1, *x.shape[1:])

    policy = jax.checkpoint_policies.save_only_these_names(_NORMALISER)
    one_chunk = jax.checkpoint(lambda chunk: function(*chunk), prevent_cse=False, policy=policy)
    out = lax.map(one_chunk, jax.tree.map(chunked, arrays))
    return out.reshape(-1, *out.shape[2:])[:rows]


def experts_sequences_reference(x: Array, moe: Experts, *, top_k: int) -> tuple[Array, Array]:
    """The mixture of experts for x [T, D]: its output [T, D], and the router's logits f32[T, E].

    Each expert's tokens are dealt into tiles as large as an expert's mean load, and the tiles are one batched matmul.
    However uneven the routing, no token is dropped, and padding at most doubles the work. `lax.ragged_dot` would be
    shorter, but XLA runs it as every expert on every token.
    """
    logits, chosen, weights, shared = route(x, moe, top_k)
    chosen, count = chosen.ravel(), len(moe.router)
    tile = -(-len(chosen) // count)
    tiles = (len(chosen) + min(count, len(chosen)) * (tile - 1)) // tile

    loads = jnp.bincount(chosen, length=count)
    padding = -loads % tile
    place = jnp.argsort(jnp.argsort(chosen)) + (padding.cumsum() - padding)[chosen]  # of each choice among the tiles
    token = jnp.full(tiles * tile, len(x)).at[place].set(jnp.arange(len(chosen)) // top_k)
    expert = jnp.zeros(tiles, chosen.dtype).at[place // tile].set(chosen)

    rows = x.at[token.reshape(tiles, tile)].get(mode="fill", fill_value=0)
    y = jax.vmap(apply_mlp)(rows, jax.tree.map(lambda w: jnp.asarray(w)[expert], moe.routed))
    routed = y.reshape(-1, x.shape[1])[place.reshape(weights.shape)]
    return (shared + (weights[..., None] * routed).sum(axis=1)).astype(x.dtype), logits


@jax.custom_jvp
def _logits(hidden: Array, head: Array) -> Array:
    """In float32, but differentiated in the type of `hidden`: or the gradient's matmuls would be in float32."""
    return matmul(hidden, head, jnp.float32)


_logits.defjvps(
    lambda tangent, _, hidden, head: matmul(tangent, head).astype(jnp.float32),
    lambda tangent, _, hidden, head: matmul(hidden, tangent).astype(jnp.float32),
)


@jax.custom_jvp
def _logsumexp(logits: Array) -> Array:
    return jax.nn.logsumexp(logits, axis=-1, keepdims=True)


@_logsumexp.defjvp
def _logsumexp_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    total = checkpoint_name(_logsumexp(*primals), _NORMALISER)
    return total, (jnp.exp(primals[0] - total) * tangents[0]).sum(axis=-1, keepdims=True)


def token_logprobs_reference(hidden: Array, head: Weight, ids: Array) -> Array:
    """f32[T]: the log-probability of each id under the logits of its hidden state [T, D]."""

    def logprobs(hidden: Array, ids: Array) -> Array:
        logits = _logits(hidden, head.dense(hidden.dtype))
        chosen = jnp.arange(logits.shape[1]) == ids[:, None]  # a gather's gradient would be one more array of logits
        return (logits * chosen).sum(axis=1) - _logsumexp(logits)[:, 0]

    return in_chunks(logprobs, LOGIT_CHUNK, hidden, ids)


def draft_divergence_reference(hidden: Array, drafts: Array, head: Weight) -> Array:
    """f32[T, N]: KL(model ‖ draft), from the model's hidden states [T, D] and those of N drafts [T, N, D]."""

    def divergence(hidden: Array, drafts: Array) -> Array:
        logits = (_logits(x, head.dense(x.dtype)) for x in (hidden[:, None], drafts))
        wanted, got = (x - _logsumexp(x) for x in logits)
        return (jnp.exp(wanted) * (wanted - got)).sum(axis=-1)

    return in_chunks(divergence, max(1, LOGIT_CHUNK // drafts.shape[1]), hidden, drafts)


experts_sequences = Op("experts_sequences", experts_sequences_reference, ())
token_logprobs = Op("token_logprobs", token_logprobs_reference, ())
draft_divergence = Op("draft_divergence", draft_divergence_reference, ())
