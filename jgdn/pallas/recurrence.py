"""The delta rule under `deterministic`: token by token, so that no bit depends on where a token is cached.

With M the recurrent state after the token's parent, and the rest as in `delta_decode.py`:

    w = r(k) β (v − r(k) α (M k))        o = r(q) (α (M q) + w (k · q)) / √K        M ← α M + w kᵀ

M is kept as s N, so that a decay changes one number: s ← α s and N ← N + (w / s) kᵀ, and it is w / s that is rounded.
When s falls below `LEAST_SCALE`, N takes it in and it starts again from 1.

A decode row's tokens stay pending as their (α, w / s, k), from which a later step makes the same update.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgdn.common.sizes import BLOCK
from jgdn.pallas.common import recurrence as common
from jgdn.pallas.delta_chunk import delta_chunk, gates
from jgdn.pallas.delta_decode import delta_decode
from jgdn.pallas.delta_state import HALVES, L2_EPSILON, LEAST_SCALE, DeltaState, DeltaWeights
from jgdn.pallas.isolation import isolated
from jgdn.pallas.noise import Noise
from jgdn.pallas.op import Example, Op, on_every_card
from jgdn.pallas.rows import DecodeRows, PrefillRows
from jgdn.pallas.tree import chain, parents_of


class _Scaled(NamedTuple):
    """One slot's recurrent state, or with more axes in front, the pool's."""

    recurrent: Array  # f32[Hv, V, K]
    scale: Array  # f32[2 Hv]

    def get(self, *index: Any) -> "_Scaled":
        return _Scaled(*(x[index] for x in self))

    def set(self, *index: Any, to: "_Scaled") -> "_Scaled":
        return _Scaled(*(x.at[index].set(new) for x, new in zip(self, to, strict=True)))

    def where(self, condition: Array, other: Any) -> "_Scaled":
        return _Scaled(*(jnp.where(condition, *pair) for pair in zip(self, other, strict=True)))


@isolated
def _read(state: _Scaled, qkv: Array, ba: Array, weights: DeltaWeights) -> tuple[Array, Array, Array]:
    """One token's output [Hv V], and for each half of a head its α and its k and w / s, [2 Hv, K + V / 2]."""
    (heads, value_dim, key_dim), halves = state.recurrent.shape, len(state.scale)
    qk, v = jnp.split(qkv.astype(jnp.float32), [len(qkv) - heads * value_dim])
    qk = qk.reshape(2, -1, key_dim)
    q, k = jnp.repeat(qk, halves // qk.shape[1], axis=1)
    g, beta = (jnp.repeat(x, HALVES)[:, None] for x in gates(ba, weights))
    q_norm, k_norm = (lax.rsqrt((x * x).sum(axis=1, keepdims=True) + L2_EPSILON) for x in (q, k))
    decayed, rows = state.scale[:, None] * jnp.exp(g), state.recurrent.reshape(halves, -1, key_dim)
    of_q, of_k = (decayed * (rows * x[:, None]).sum(axis=2) for x in (q, k))
    scale = jnp.where(decayed < LEAST_SCALE, 1, decayed)
    w = (k_norm * beta / scale * (v.reshape(halves, -1) - k_norm * of_k)).astype(qkv.dtype)
    o = q_norm * key_dim**-0.5 * (of_q + scale * w * (q * k).sum(axis=1, keepdims=True))
    return o.ravel().astype(qkv.dtype), jnp.exp(g[:, 0]), jnp.concatenate([k.astype(qkv.dtype), w], axis=1)


@isolated
def _updated(state: _Scaled, decay: Array, update: Array) -> _Scaled:
    shape, decayed = state.recurrent.shape, state.scale * decay
    k, w = jnp.split(update.astype(jnp.float32), [shape[2]], axis=1)
    is_small = decayed < LEAST_SCALE
    rows = jnp.where(is_small, decayed, 1)[:, None, None] * state.recurrent.reshape(len(decay), -1, shape[2])
    return _Scaled((rows + w[:, :, None] * k[:, None]).reshape(shape), jnp.where(is_small, 1, decayed))


def recurrence_prefill_reference(
    qkv: Array, ba: Array, weights: DeltaWeights, state: DeltaState, rows: PrefillRows, out: Array
) -> tuple[Array, DeltaState]:
    """From convolved tokens [T, 2 Hk K + Hv V] and their gates [T, 2 Hv], `out` [T, Hv V] with the rows' replaced."""
    layer, (owned,) = state.layer[0], jnp.nonzero(rows.owner >= 0, size=rows.owner.size)

    def next_token(token: Array, carry: tuple[Array, _Scaled]) -> tuple[Array, _Scaled]:
        out, own = carry
        o, *update = _read(own, qkv[token], ba[token], weights)
        return out.at[token].set(o), _updated(own, *update)

    def next_block(index: Array, carry: tuple[Array, _Scaled]) -> tuple[Array, _Scaled]:
        (out, pool), block = carry, owned[index]
        row, first = rows.owner[block], block * BLOCK
        slot, end = rows.slot[row], jnp.minimum(first + BLOCK, rows.start[row] + rows.length[row])
        source = jnp.where(first == rows.start[row], rows.source[row], slot)
        out, own = lax.fori_loop(first, end, next_token, (out, pool.get(layer, source).where(source >= 0, (0, 1))))
        snapshot = jnp.where(rows.snapshot[block] >= 0, rows.snapshot[block], slot)
        return out, pool.set(layer, jnp.stack([slot, snapshot]), to=own)

    out, pool = lax.fori_loop(0, jnp.sum(rows.owner >= 0), next_block, (out, _Scaled(state.recurrent, state.scale)))
    return out, state.replace(**pool._asdict())


def recurrence_decode_reference(
    qkv: Array, ba: Array, weights: DeltaWeights, state: DeltaState, rows: DecodeRows
) -> tuple[Array, DeltaState]:
    """The new tokens are left pending after the accepted ones, or first in the list if the row folds."""
    layer, (heads, value_dim), live = state.layer[0], state.recurrent.shape[2:4], rows.slot >= 0
    parents = parents_of(rows.tree.ancestors if rows.tree else jnp.tile(chain(rows.width), (len(live), 1)))
    at, (live_rows,) = jnp.where(rows.fold > 0, 0, rows.pending), jnp.nonzero(live, size=len(live))

    def next_row(index: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        (out, pool, update, decay), r = carry, live_rows[index]
        own = layer, rows.slot[r]
        before, listed, decays = lax.optimization_barrier((pool.get(*own), update[own], decay[own]))

        def replay(line: Array, state: _Scaled) -> _Scaled:
            return _updated(state, decays[:, line], listed[:, line].reshape(heads * HALVES, -1))

        def next_node(node: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            """`states` has the one before the root, and then the one after each node."""
            (out, states, listed, decays), token, line = carry, r * rows.width + node, at[r] + node
            parent = states.get(parents[r, node] + 1)
            o, alpha, new = _read(parent, qkv[token], ba[token], weights)
            listed, decays = listed.at[:, line].set(new.reshape(heads, -1)), decays.at[:, line].set(alpha)
            return out.at[token].set(o), states.set(node + 1, to=_updated(parent, alpha, new)), listed, decays

        base = lax.fori_loop(0, rows.pending[r], replay, before)
        states = jax.tree.map(lambda x: lax.broadcast(x, (rows.width + 1,)), base)
        out, _, listed, decays = lax.fori_loop(0, rows.count[r], next_node, (out, states, listed, decays))
        kept = base.where(rows.fold[r] > 0, before)
        return out, pool.set(*own, to=kept), update.at[own].set(listed), decay.at[own].set(decays)

    out, pool = jnp.zeros((len(qkv), heads * value_dim), qkv.dtype), _Scaled(state.recurrent, state.scale)
    out, pool, update, decay = lax.fori_loop(0, live.sum(), next_row, (out, pool, state.update, state.decay))
    return out, state.replace(**pool._asdict(), update=update, decay=decay)


def _prefill_example(noise: Noise, qkv: Any, ba: Any, weights: Any, state: DeltaState, rows: Any, out: Any) -> Example:
    """It compares s N, since rounding may decide at which token N takes in s."""
    arguments, defined = delta_chunk.example(noise, qkv, ba, weights, state, rows)

    def multiplied(outputs: tuple[Array, DeltaState]) -> Any:
        o, state = outputs
        halves = state.recurrent.reshape(*state.scale.shape, -1)
        return defined((o, state.replace(recurrent=state.scale[..., None] * halves)))

    return Example((*arguments, jnp.zeros((len(arguments[0]), out.shape[1]), out.dtype)), multiplied)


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
