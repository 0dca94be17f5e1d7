"""The gated delta rule over whole sequences of packed documents, with its gradient.

The kernels' forward pass is `delta_chunk`'s, with a row for each sequence. A document's first token gets a decay that
forgets all, and the states that the gradient needs are the scan's snapshots.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgdn.common.sizes import BLOCK
from jgdn.pallas.common.delta_backward import scan_backward, token_gradients
from jgdn.pallas.common.delta_factors import (
    HEAD,
    LEAST_LOG2_DECAY,
    Factors,
    Solution,
    delta_factors,
    factors_and_solution,
)
from jgdn.pallas.delta_chunk import advance, gates
from jgdn.pallas.delta_state import DeltaState, DeltaWeights
from jgdn.pallas.documents import flat_positions, positions
from jgdn.pallas.families import family
from jgdn.pallas.noise import Noise
from jgdn.pallas.op import Example, Gradient, Op, on_every_card
from jgdn.pallas.rows import PrefillRows

_FORGET = -1e4  # a log-decay whose exp is exactly 0. Infinity would give NaN in the matmul that sums the decays
_FORGETTING_GATE = 1e20  # an `a` that gives any head the least decay
_LEAST_BETA = 1e-6  # near the least that float16 holds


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


def _flattened(qkv: Array, ba: Array, position: Array) -> tuple[Array, Array]:
    """[T, ...], with the gates that start the documents."""
    forgets = (flat_positions(position)[:, None] == 0) & (jnp.arange(ba.shape[2]) >= ba.shape[2] // 2)
    return qkv.reshape(position.size, -1), jnp.where(forgets, _FORGETTING_GATE, ba.reshape(position.size, -1))


def _rows(position: Array, *, snapshots: bool) -> PrefillRows:
    """For a pool with a slot for each sequence, or with `snapshots` for each block."""
    (count, length), block = position.shape, jnp.arange(position.size // BLOCK)
    row, slots = jnp.arange(count), length // BLOCK if snapshots else 1
    return PrefillRows(
        start=row * length,
        length=jnp.full(count, length),
        position=jnp.zeros_like(row),
        source=jnp.full(count, -1),
        slot=(row + 1) * slots - 1,
        owner=block // (length // BLOCK),
        snapshot=block if snapshots else jnp.full_like(block, -1),
    )


def _scan(qkv: Array, factors: Factors, states: Array, rows: PrefillRows) -> tuple[Array, Array]:
    pool = states.reshape(1, -1, factors.scales.shape[1], HEAD, HEAD)
    out, state = family().delta_scan(qkv, factors, DeltaState(None, pool, None, None, jnp.zeros(1, jnp.int32)), rows)
    return out.reshape(len(rows.start), -1, out.shape[1]), state.recurrent.reshape(states.shape)


def delta_forward(qkv: Array, ba: Array, weights: DeltaWeights, position: Array, *, key_dim: int) -> Array:
    (qkv, ba), rows = _flattened(qkv, ba, position), _rows(position, snapshots=False)
    factors = delta_factors(qkv, ba, weights.A_log, weights.dt_bias, rows, family().instructions)
    return _scan(qkv, factors, jnp.zeros((len(position), len(weights.A_log), HEAD, HEAD), qkv.dtype), rows)[0]


def delta_keeping(
    qkv: Array, ba: Array, weights: DeltaWeights, position: Array, *, key_dim: int
) -> tuple[Array, tuple[Factors, Solution]]:
    (qkv, ba), rows = _flattened(qkv, ba, position), _rows(position, snapshots=True)
    factors, solution = factors_and_solution(qkv, ba, weights.A_log, weights.dt_bias, rows, family().instructions)
    out, states = _scan(qkv, factors, solution.states, rows)
    return out, (factors, solution._replace(states=states))


def delta_backward(
    kept: Any, d_out: Array, qkv: Array, ba: Array, weights: DeltaWeights, position: Array, *, key_dim: int
) -> tuple[Any, ...]:
    (factors, solution), use = kept, family().instructions
    (qkv, ba), d_out = _flattened(qkv, ba, position), d_out.reshape(position.size, -1)
    d_qkv, d_states = scan_backward(qkv, d_out, factors, len(position), use)
    d_qkv, sums = token_gradients(qkv, d_out, solution, d_states, d_qkv, use)

    (g, beta), through_gates = jax.vjp(gates, ba, weights)
    d_g = lax.cumsum(sums.net, axis=2, reverse=True) + sums.carried.sum(axis=2, keepdims=True)
    d_g, own = (x.swapaxes(1, 2).reshape(g.shape) for x in (d_g, sums.own))
    d_g = jnp.where(g > LEAST_LOG2_DECAY * math.log(2), d_g, 0)
    d_ba, d_weights = through_gates((d_g, own / jnp.maximum(beta, _LEAST_BETA) ** 2))
    return d_qkv.reshape(*position.shape, -1), d_ba.reshape(*position.shape, -1), d_weights, None


def _needs(qkv: Array, ba: Array, weights: DeltaWeights, _: Array, *, key_dim: int) -> dict[str, bool]:
    return {
        "bfloat16": qkv.dtype == ba.dtype == jnp.bfloat16,
        f"heads of {HEAD} × {HEAD}": key_dim == weights.norm.shape[0] == HEAD,
    }


def _example(noise: Noise, qkv: Any, ba: Any, weights: DeltaWeights, _: Any) -> Example:
    position = positions()
    tokens = (noise((*position.shape, x.shape[2]), x.dtype) for x in (qkv, ba))
    return Example((*tokens, weights.random(noise), position))


delta_sequences = Op(
    "delta_sequences",
    delta_sequences_reference,
    on_every_card(delta_forward, _needs, Gradient(delta_keeping, delta_backward)),
    example=_example,
    variant=lambda qkv, ba, *_: (qkv.shape[2], ba.shape[2]),
)
