"""A Gated DeltaNet layer's mixer for decode rows: the convolution, the delta rule and the gated norm.

With a head's recurrent state M [V, K], a decay α, and q and k as convolved, before their L2 norms r(q) and r(k):

    M ← α M        w = r(k) β (v − r(k) M k)        M ← M + w kᵀ        o = r(q) M q / √K

A step leaves its tokens' (α, w, k) pending, and M as it was. Rolling back is then only counting fewer of them. The
next step folds the accepted ones into a copy of M, and stores that copy only if it is told to, as when the list is
full: so most steps read M and do not write it.

The new tokens never need M itself, only M q and M k. Those are one matmul, and the recurrence then runs on them:
M x ← α M x + w (k · x). In a tree of drafts a token changes those of its descendants alone, so one M serves all paths.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.sizes import MAX_ACCEPTED
from jgdn.pallas import portable
from jgdn.pallas.activation import Activation
from jgdn.pallas.common.delta_decode import FEW_ROWS, delta_decode_needs
from jgdn.pallas.conv_prefill import convolve
from jgdn.pallas.delta_chunk import gates
from jgdn.pallas.delta_state import HISTORY, L2_EPSILON, DeltaState, DeltaWeights
from jgdn.pallas.hopper import CARDS
from jgdn.pallas.hopper import delta_decode as hopper
from jgdn.pallas.noise import Noise
from jgdn.pallas.norm import gate_heads
from jgdn.pallas.op import ROUNDED, Candidate, Example, Op
from jgdn.pallas.portable.delta_decode import delta_decode as portable_kernel
from jgdn.pallas.rows import DecodeRows
from jgdn.pallas.tree import TreeRows, chain, predecessors


def _einsum(subscripts: str, *operands: jax.Array) -> jax.Array:
    return jnp.einsum(subscripts, *operands, precision="highest")


def _fold(recurrent: jax.Array, update: jax.Array, decay: jax.Array, count: jax.Array) -> jax.Array:
    """One slot's recurrent state [Hv, V, K] after the first `count` of its pending tokens."""
    accepted = jnp.arange(decay.shape[1]) < count
    k, w = jnp.split(jnp.where(accepted[:, None], update, 0).astype(jnp.float32), [recurrent.shape[2]], axis=2)
    decay = jnp.pad(jnp.where(accepted, decay, 1), ((0, 0), (0, 1)), constant_values=1)
    since = lax.cumprod(decay, axis=1, reverse=True)[..., None]  # [Hv, W + 1, 1]  the decay from each token on
    return since[:, :1] * recurrent + _einsum("hwv,hwk->hvk", since[:, 1:] * w, k)


def _verify(
    recurrent: jax.Array, qkv: jax.Array, decay: jax.Array, beta: jax.Array, ancestors: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """One row's outputs [W, Hv * V] and its updates [Hv, W, K + V]. `decay` and `beta` are [W, Hv]."""
    (heads, value_dim, key_dim), width = recurrent.shape, len(qkv)
    qk, v = jnp.split(qkv.astype(jnp.float32), [qkv.shape[1] - heads * value_dim], axis=1)
    qk = qk.reshape(width, 2, -1, key_dim)
    qk = jnp.repeat(qk, heads // qk.shape[2], axis=2)  # [W, 2, Hv, K]
    norms = lax.rsqrt(jnp.sum(qk * qk, axis=3, keepdims=True) + L2_EPSILON)
    gram = _einsum("ihk,jchk->ijch", qk[:, 1], qk)[..., None]

    def token(recalled: jax.Array, inputs: Any) -> tuple[jax.Array, Any]:
        i, v, decay, beta, (q_norm, k_norm), dots = inputs
        decayed = decay * recalled  # [W, 2, Hv, V]  M q and M k of every token
        w = (k_norm * beta * (v - k_norm * decayed[i, 1])).astype(qkv.dtype)
        after, follows = decayed + dots * w, (ancestors >> i) & 1
        return jnp.where(follows[:, None, None, None], after, recalled), (q_norm * key_dim**-0.5 * after[i, 0], w)

    inputs = (jnp.arange(width), v.reshape(width, heads, value_dim), decay[..., None], beta[..., None], norms, gram)
    _, (out, w) = lax.scan(token, _einsum("hvk,wchk->wchv", recurrent, qk), inputs)
    update = jnp.concatenate([qk[:, 1].astype(qkv.dtype), w], axis=2)
    return out.reshape(width, -1).astype(qkv.dtype), update.swapaxes(0, 1)


def delta_decode_reference(
    qkvz: jax.Array,  # [T, C + Hv * V]
    ba: jax.Array,  # [T, 2 * Hv]
    weights: DeltaWeights,
    state: DeltaState,
    rows: DecodeRows,
    *,
    eps: float,
    fp8: bool,
    gate: str = "silu",
) -> tuple[Activation, DeltaState]:
    """The new tokens are left pending after the accepted ones, or first in the list if the row folds."""
    layer, (slots, ring, channels), live = state.layer[0], state.window.shape[1:], rows.slot >= 0
    each = jnp.arange(len(live))[:, None]
    x, own_ba = (x[: len(live) * rows.width].reshape(len(live), rows.width, -1) for x in (qkvz[:, :channels], ba))
    window, decay = state.window[layer, rows.slot], state.decay[layer, rows.slot]
    places = (rows.position[:, None] + jnp.arange(-HISTORY, rows.width)) % ring
    ancestors = rows.tree.ancestors if rows.tree else jnp.tile(chain(rows.width), (len(live), 1))
    inputs = jnp.concatenate([window[each, places[:, :HISTORY]], x], axis=1)
    taps = [*(inputs[each, HISTORY + node] for node in predecessors(ancestors, HISTORY)), x]
    qkv = convolve(jnp.stack(taps, axis=2), weights.conv)[:, :, 0]
    g, beta = gates(own_ba, weights)
    at, (live_rows,) = jnp.where(rows.fold > 0, 0, rows.pending), jnp.nonzero(live, size=len(live))

    def row(i: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        (out, recurrent, update, window, decay), r = carry, live_rows[i]
        own = layer, rows.slot[r]
        folded = _fold(recurrent[own], update[own], decay[r], rows.pending[r])
        o, new = _verify(folded, qkv[r], jnp.exp(g[r]), beta[r], ancestors[r])
        # Without this, the writes do not depend on the last reads, and XLA copies the whole pool to be safe.
        o, kept, new = lax.optimization_barrier((o, jnp.where(rows.fold[r] > 0, folded, recurrent[own]), new))
        window = window.at[r, places[r, HISTORY:]].set(x[r])
        decay = lax.dynamic_update_slice(decay, jnp.exp(g[r]).T[None], (r, 0, at[r]))
        update = lax.dynamic_update_slice(update, new[None, None], (*own, 0, at[r], 0))
        return (
            lax.dynamic_update_slice_in_dim(out, o, r * rows.width, 0),
            recurrent.at[own].set(kept),
            update,
            window,
            decay,
        )

    out = jnp.zeros((len(qkvz), qkvz.shape[1] - channels), qkvz.dtype)
    out, recurrent, update, window, decay = lax.fori_loop(
        0, live.sum(), row, (out, state.recurrent, state.update, window, decay)
    )
    own = layer, jnp.where(live, rows.slot, slots)
    window = state.window.at[own].set(window, mode="drop")
    decay = state.decay.at[own].set(decay, mode="drop")
    return Activation(gate_heads(out, qkvz, weights.norm, eps, gate)), DeltaState(
        window, recurrent, update, decay, state.layer
    )


def _example(noise: Noise, qkvz: Any, ba: Any, weights: DeltaWeights, state: DeltaState, rows: DecodeRows) -> Example:
    """A row that folds a full list, one that adds to its list, and one that has none, unless the call has few."""
    width, room = rows.width, state.decay.shape[3] - rows.width
    table = jnp.array([[2, 0, 1], [70, 2, 11], [MAX_ACCEPTED, min(3, room), 0], [1, 0, 0]])
    slot, position, pending, fold = table[:, :FEW_ROWS] if len(rows.slot) <= FEW_ROWS else table
    tree = rows.tree and TreeRows.example(position, width)
    rows = DecodeRows(slot, position, jnp.full(len(slot), width, jnp.int32), pending, fold, width, tree)
    tokens = (noise((8 * width, x.shape[1]), x.dtype) for x in (qkvz, ba))
    arguments = *tokens, weights.random(noise), state.example(noise, 3), rows
    return Example(arguments, lambda outputs: (outputs[0][: len(slot) * width], outputs[1]))


delta_decode = Op(
    "delta_decode",
    delta_decode_reference,
    (
        Candidate(hopper.delta_decode, CARDS, delta_decode_needs),
        Candidate(portable_kernel, portable.CARDS, delta_decode_needs),
    ),
    ROUNDED,
    _example,
    variant=lambda qkvz, *rest: (qkvz.shape[1], rest[-1].width, rest[-1].tree is None, len(rest[-1].slot) <= FEW_ROWS),
)
