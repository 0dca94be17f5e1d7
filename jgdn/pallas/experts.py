"""A mixture-of-experts block that reads only the experts that were chosen.

    y = Σ_e p_e expert_e(x) + sigmoid(shared_gate · x) shared(x)

The sum runs over the top k of the router's logits, and p is the softmax of those k.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.pallas import portable
from jgdn.pallas.activation import Activation
from jgdn.pallas.hopper import CARDS
from jgdn.pallas.hopper import experts as hopper
from jgdn.pallas.linear import gate, matmul, project
from jgdn.pallas.noise import Noise
from jgdn.pallas.op import ROUNDED, Candidate, Example, Op, random_like
from jgdn.pallas.portable import experts as any_card
from jgdn.pallas.weights import Experts, Mlp


def apply_mlp(x: jax.Array, mlp: Mlp) -> jax.Array:
    return project(gate(project(x, mlp.gate_up)), mlp.down).astype(jnp.float32)


def route(x: jax.Array, moe: Experts, top_k: int) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """The router's logits f32[T, E], each token's experts i32[T, k], their routing weights f32[T, k], and the shared
    expert's part of the output."""
    if moe.shared_gate is None:
        best, chosen = lax.top_k(logits := matmul(x, moe.router, jnp.float32), top_k)
        return logits, chosen, jax.nn.softmax(best), jnp.zeros(x.shape, jnp.float32)
    logits = matmul(x, jnp.concatenate([moe.router, moe.shared_gate]), jnp.float32)
    best, chosen = lax.top_k(routed := logits[:, :-1], top_k)
    return routed, chosen, jax.nn.softmax(best), jax.nn.sigmoid(logits[:, -1:]) * apply_mlp(x, moe.shared)


def experts_reference(a: Activation, moe: Experts, live: jax.Array, *, top_k: int) -> jax.Array:
    """Partial sums [splits, T, D], for the tokens of which `live` [T] holds. The others' outputs are unspecified."""
    x = a.dense()

    def through(expert: jax.Array, token: jax.Array) -> jax.Array:
        return apply_mlp(x[token], jax.tree.map(lambda w: w[expert], moe.routed))

    return add_routed(through, len(moe.router), x, live, *route(x, moe, top_k)[1:])


def add_routed(
    through: Callable[[jax.Array, jax.Array], jax.Array],
    count: int,
    x: jax.Array,
    live: jax.Array,
    chosen: jax.Array,
    weights: jax.Array,
    shared: jax.Array,
) -> jax.Array:
    """`shared` plus the chosen experts' outputs. `through(expert, tokens)` runs one of the `count` on those rows of x.

    Sorted by expert, dead tokens last, the choices are served a tile at a time.
    """
    top_k = chosen.shape[1]
    tile = min(128, max(8, len(x) * top_k // count))
    chosen = jnp.where(live[:, None], chosen, count).ravel()
    choices = lax.sort((chosen, jnp.arange(chosen.size) // top_k, weights.ravel()))
    table = [jnp.pad(column, (0, tile), constant_values=count) for column in choices]

    def serve(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        start, out = carry
        expert, token, weight = (lax.dynamic_slice_in_dim(column, start, tile) for column in table)
        mine = expert == expert[0]
        y = through(expert[0], token)
        return start + mine.sum(), out.at[jnp.where(mine, token, len(x))].add(weight[:, None] * y, mode="drop")

    _, out = lax.while_loop(lambda carry: carry[0] < live.sum() * top_k, serve, (jnp.int32(0), shared))
    return out.astype(x.dtype)[None]


def _example(noise: Noise, a: Activation, moe: Experts, live: Any) -> Example:
    """Tokens and router are small multiples of powers of two, so the logits are exact and no near-tie can flip."""
    unit = 2.0 ** -(moe.router.shape[1].bit_length() // 2 + 3)
    router, shared_gate = (
        x if x is None else jnp.round(noise.like(x, 8)) * unit for x in (moe.router, moe.shared_gate)
    )
    x = jnp.round(noise(a.shape, size=8)) / 8
    arguments = (
        a.holding(x),
        Experts(router, shared_gate, *random_like(noise, moe.routed, moe.shared)),
        jnp.ones(live.shape, bool),
    )
    return Example(arguments, lambda partials: partials.sum(0))


experts = Op(
    "experts",
    experts_reference,
    (
        Candidate(hopper.experts, CARDS, hopper.experts_needs),
        Candidate(any_card.experts, portable.CARDS, any_card.experts_needs),
    ),
    ROUNDED,
    _example,
)
