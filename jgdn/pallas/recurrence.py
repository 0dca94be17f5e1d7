"""The delta rule under `deterministic`: token by token, so that no bit depends on where a token is cached.

With M the recurrent state after the token's parent, and the rest as in `delta_decode.py`:

    w = round(r(k) β (v − r(k) α (M k)))        o = r(q) (α (M q) + w (k · q)) / √K        M ← α M + w kᵀ

A decode row's tokens stay pending as their (α, w, k), from which a later step makes the same update.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jgdn.common.sizes import BLOCK
from jgdn.pallas.common import recurrence as common
from jgdn.pallas.delta_chunk import delta_chunk, gates
from jgdn.pallas.delta_decode import delta_decode
from jgdn.pallas.delta_state import HALVES, L2_EPSILON, DeltaState, DeltaWeights
from jgdn.pallas.isolation import isolated
from jgdn.pallas.noise import Noise
from jgdn.pallas.op import Example, Op, on_every_card
from jgdn.pallas.rows import DecodeRows, PrefillRows
from jgdn.pallas.tree import chain, parents_of


@isolated
def _read(state: Array, qkv: Array, ba: Array, weights: DeltaWeights) -> tuple[Array, Array, Array]:
    """One token's output [Hv V], and for each half of a head its α and its k and w, [2 Hv, K + V / 2]."""
    heads, value_dim, key_dim = state.shape
    qk, v = jnp.split(qkv.astype(jnp.float32), [len(qkv) - heads * value_dim])
    qk = qk.reshape(2, -1, key_dim)
    q, k = jnp.repeat(qk, heads // qk.shape[1], axis=1)
    g, beta = (x[:, None] for x in gates(ba, weights))
    q_norm, k_norm = (lax.rsqrt((x * x).sum(axis=1, keepdims=True) + L2_EPSILON) for x in (q, k))
    of_q, of_k = (jnp.exp(g) * (state * x[:, None]).sum(axis=2) for x in (q, k))
    w = (k_norm * beta * (v.reshape(heads, value_dim) - k_norm * of_k)).astype(qkv.dtype)
    o = q_norm * key_dim**-0.5 * (of_q + w * (q * k).sum(axis=1, keepdims=True))
    update = jnp.concatenate([jnp.repeat(k.astype(qkv.dtype), HALVES, axis=0), w.reshape(heads * HALVES, -1)], axis=1)
    return o.ravel().astype(qkv.dtype), jnp.repeat(jnp.exp(g), HALVES), update


@isolated
def _updated(state: Array, decay: Array, update: Array) -> Array:
    k, w = jnp.split(update.astype(jnp.float32), [state.shape[2]], axis=1)
    halves = state.reshape(len(decay), -1, state.shape[2])
    return (decay[:, None, None] * halves + w[:, :, None] * k[:, None]).reshape(state.shape)


def recurrence_prefill_reference(
    qkv: Array, ba: Array, weights: DeltaWeights, state: DeltaState, rows: PrefillRows, out: Array
) -> tuple[Array, DeltaState]:
    """From convolved tokens [T, 2 Hk K + Hv V] and their gates [T, 2 Hv], `out` [T, Hv V] with the rows' replaced."""
    layer, (owned,) = state.layer[0], jnp.nonzero(rows.owner >= 0, size=rows.owner.size)

    def next_token(token: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        out, own = carry
        o, *update = _read(own, qkv[token], ba[token], weights)
        return out.at[token].set(o), _updated(own, *update)

    def next_block(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (out, recurrent), block = carry, owned[index]
        row, first = rows.owner[block], block * BLOCK
        slot, end = rows.slot[row], jnp.minimum(first + BLOCK, rows.start[row] + rows.length[row])
        source = jnp.where(first == rows.start[row], rows.source[row], slot)
        out, own = lax.fori_loop(first, end, next_token, (out, jnp.where(source >= 0, recurrent[layer, source], 0)))
        snapshot = jnp.where(rows.snapshot[block] >= 0, rows.snapshot[block], slot)
        return out, recurrent.at[layer, jnp.stack([slot, snapshot])].set(own)

    out, recurrent = lax.fori_loop(0, jnp.sum(rows.owner >= 0), next_block, (out, state.recurrent))
    return out, state.replace(recurrent=recurrent)


def recurrence_decode_reference(
    qkv: Array, ba: Array, weights: DeltaWeights, state: DeltaState, rows: DecodeRows
) -> tuple[Array, DeltaState]:
    """The new tokens are left pending after the accepted ones, or first in the list if the row folds."""
    layer, (heads, value_dim), live = state.layer[0], state.recurrent.shape[2:4], rows.slot >= 0
    parents = parents_of(rows.tree.ancestors if rows.tree else jnp.tile(chain(rows.width), (len(live), 1)))
    at, (live_rows,) = jnp.where(rows.fold > 0, 0, rows.pending), jnp.nonzero(live, size=len(live))

    def next_row(index: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        (out, recurrent, update, decay), r = carry, live_rows[index]
        own = layer, rows.slot[r]
        before, listed, decays = lax.optimization_barrier((recurrent[own], update[own], decay[own]))

        def replay(line: Array, state: Array) -> Array:
            return _updated(state, decays[:, line], listed[:, line].reshape(heads * HALVES, -1))

        def next_node(node: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            """`states` has the one before the root, and then the one after each node."""
            (out, states, listed, decays), token, line = carry, r * rows.width + node, at[r] + node
            parent = states[parents[r, node] + 1]
            o, alpha, new = _read(parent, qkv[token], ba[token], weights)
            listed, decays = listed.at[:, line].set(new.reshape(heads, -1)), decays.at[:, line].set(alpha)
            return out.at[token].set(o), states.at[node + 1].set(_updated(parent, alpha, new)), listed, decays

        base = lax.fori_loop(0, rows.pending[r], replay, before)
        states = jnp.broadcast_to(base, (rows.width + 1, *base.shape))
        out, _, listed, decays = lax.fori_loop(0, rows.count[r], next_node, (out, states, listed, decays))
        kept = jnp.where(rows.fold[r] > 0, base, before)
        return out, recurrent.at[own].set(kept), update.at[own].set(listed), decay.at[own].set(decays)

    start = jnp.zeros((len(qkv), heads * value_dim), qkv.dtype), state.recurrent, state.update, state.decay
    out, recurrent, update, decay = lax.fori_loop(0, live.sum(), next_row, start)
    return out, state.replace(recurrent=recurrent, update=update, decay=decay)


def _prefill_example(noise: Noise, qkv: Any, ba: Any, weights: Any, state: DeltaState, rows: Any, out: Any) -> Example:
    arguments, defined = delta_chunk.example(noise, qkv, ba, weights, state, rows)
    return Example((*arguments, jnp.zeros((len(arguments[0]), out.shape[1]), out.dtype)), defined)


recurrence_prefill = Op(
    "recurrence_prefill",
    recurrence_prefill_reference,
    on_every_card(common.recurrence_prefill, common.recurrence_needs),
    example=_prefill_example,
    variant=delta_chunk.variant,
)
recurrence_decode = Op(
    "recurrence_decode",
    recurrence_decode_reference,
    on_every_card(common.recurrence_decode, common.recurrence_needs),
    example=delta_decode.example,
    variant=delta_decode.variant,
)
