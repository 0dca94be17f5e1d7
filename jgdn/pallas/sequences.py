"""The ops that read whole sequences, for training. Each can be differentiated, in memory that is linear in the tokens.

A sequence may hold several documents. `position` is each token's index in its own, so a 0 starts a new one, and no
token sees past that. These ops have no kernels. A kernel for one would be a `jax.custom_vjp` with its signature.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgdn.common.sizes import BLOCK
from jgdn.pallas.delta_chunk import advance, gates
from jgdn.pallas.delta_state import HISTORY, DeltaWeights
from jgdn.pallas.experts import apply_mlp, route
from jgdn.pallas.linear import head_logits_reference
from jgdn.pallas.op import Op
from jgdn.pallas.weights import Experts, Weight

QUERY_CHUNK = 256  # queries whose attention scores are held at once
LOGIT_CHUNK = 1024  # rows of logits that are held at once
_FORGET = -1e4  # a log-decay whose exp is exactly 0. Infinity would give NaN in the matmul that sums the decays

KeysAndValues = tuple[Array, Array]


def in_chunks(function: Callable[..., Array], most: int, *arrays: Any) -> Array:
    """`function` of at most so many rows of the arrays at a time. Its gradient computes each chunk again."""
    rows = len(jax.tree.leaves(arrays)[0])
    chunks = -(-rows // most)

    def chunked(x: Array) -> Array:
        return jnp.pad(x, [(0, -rows % chunks)] + [(0, 0)] * (x.ndim - 1)).reshape(chunks, -1, *x.shape[1:])

    out = lax.map(jax.checkpoint(lambda chunk: function(*chunk), prevent_cse=False), jax.tree.map(chunked, arrays))
    return out.reshape(-1, *out.shape[2:])[:rows]


def conv_sequences_reference(x: Array, weight: Array, position: Array) -> Array:
    """The causal convolution with SiLU, of x [B, length, C]."""
    length, padded = x.shape[1], jnp.pad(x, ((0, 0), (HISTORY, 0), (0, 0)))
    mixed = sum(
        weight[tap] * jnp.where(position[..., None] >= HISTORY - tap, padded[:, tap : tap + length], 0)
        for tap in range(HISTORY + 1)
    )
    return jax.nn.silu(mixed).astype(x.dtype)


def delta_sequences_reference(qkv: Array, ba: Array, weights: DeltaWeights, position: Array, *, key_dim: int) -> Array:
    """The chunked delta rule: convolved tokens [B, length, 2 Hk K + Hv V] -> [B, length, Hv V]."""
    g, beta = gates(ba, weights)
    g = jnp.where(position[..., None] == 0, _FORGET, g)
    empty = jnp.zeros((g.shape[-1], len(weights.norm), key_dim), jnp.float32)
    step = jax.checkpoint(lambda state, block: advance(state, *block), prevent_cse=False)  # keeps only its state

    def one_sequence(*inputs: Array) -> Array:
        o = lax.scan(step, empty, [x.reshape(-1, BLOCK, x.shape[1]) for x in inputs])[1]
        return o.reshape(-1, o.shape[2])

    return jax.vmap(one_sequence)(qkv, g, beta)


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


def token_logprobs_reference(hidden: Array, head: Weight, ids: Array) -> Array:
    """f32[T]: the log-probability of each id under the logits of its hidden state [T, D]."""

    def logprobs(hidden: Array, ids: Array) -> Array:
        logits = head_logits_reference(hidden, head)
        return jnp.take_along_axis(logits, ids[:, None], axis=1)[:, 0] - jax.nn.logsumexp(logits, axis=1)

    return in_chunks(logprobs, LOGIT_CHUNK, hidden, ids)


def draft_divergence_reference(hidden: Array, drafts: Array, head: Weight) -> Array:
    """f32[T, N]: KL(model ‖ draft), from the model's hidden states [T, D] and those of N drafts [T, N, D]."""

    def divergence(hidden: Array, drafts: Array) -> Array:
        wanted, got = (jax.nn.log_softmax(head_logits_reference(x, head)) for x in (hidden[:, None], drafts))
        return (jnp.exp(wanted) * (wanted - got)).sum(axis=-1)

    return in_chunks(divergence, max(1, LOGIT_CHUNK // drafts.shape[1]), hidden, drafts)


conv_sequences = Op("conv_sequences", conv_sequences_reference, ())
delta_sequences = Op("delta_sequences", delta_sequences_reference, ())
attention_sequences = Op("attention_sequences", attention_sequences_reference, ())
experts_sequences = Op("experts_sequences", experts_sequences_reference, ())
token_logprobs = Op("token_logprobs", token_logprobs_reference, ())
draft_divergence = Op("draft_divergence", draft_divergence_reference, ())
