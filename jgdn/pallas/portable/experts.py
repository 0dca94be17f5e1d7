"""The mixture-of-experts block, as a grouped GEMM on tokens that are sorted by expert and padded to whole tiles."""

from typing import Any

import jax
import jax.numpy as jnp

from jgdn.common.sizes import GROUP
from jgdn.pallas.activation import Activation
from jgdn.pallas.common import expert_routing, expert_sort, lora
from jgdn.pallas.common.groups import activation_needs
from jgdn.pallas.grouped import Grouped
from jgdn.pallas.portable import linear
from jgdn.pallas.portable.matmul import MOST, matmul
from jgdn.pallas.weights import Adapted, Dense, Experts, Mlp, Shrunk, Weight, typed, unadapted


def _needs(a: Activation, count: int, top_k: int, *mlps: Mlp) -> dict[str, bool]:
    return activation_needs(a) | {
        "a multiple of 32 experts": count % 32 == 0,
        f"fewer than {expert_routing.CHOICES} of them a token": top_k < expert_routing.CHOICES,
        "whole tiles of weights": all(mlp.down.shape[-1] % GROUP == 0 for mlp in mlps),
    }


def experts_needs(a: Activation, moe: Experts, live: jax.Array, *, top_k: int) -> dict[str, bool]:
    return _needs(a, len(moe.router), top_k, moe.routed, moe.shared)


def lora_experts_needs(a: Activation, logits: Any, routed: Mlp, live: Any, *, top_k: int) -> dict[str, bool]:
    return _needs(a, logits.shape[1], top_k, routed)


def _input(x: jax.Array, w: Weight, owners: jax.Array) -> jax.Array:
    if not isinstance(w, Grouped) or w.order is None:
        return x
    return jnp.take_along_axis(x.reshape(len(owners), -1, x.shape[1]), w.order[owners], axis=2).reshape(x.shape)


def experts(a: Activation, moe: Experts, live: jax.Array, *, top_k: int) -> jax.Array:
    logits = jnp.einsum("td,ed->te", a.dense(), moe.router.astype(a.dtype), preferred_element_type=jnp.float32)
    return routed_by(logits, a, moe, live, top_k)


def _sorted(
    logits: jax.Array, x: jax.Array, shared_gate: Any, live: jax.Array, top_k: int
) -> tuple[expert_routing.Routes, expert_sort.Sorted]:
    routes = expert_routing.choose(logits[None], x, shared_gate, live, top_k)
    tile = next((rows for rows in (8, 16, 32, 64) if rows >= 1.75 * len(x) * top_k / logits.shape[1]), MOST)
    return routes, expert_sort.dispatch(expert_routing.Tokens(x), routes, top_k, tile, run=tile, shared=False)


def routed_by(logits: jax.Array, a: Activation, moe: Experts, live: jax.Array, top_k: int) -> jax.Array:
    """Partial sums [2, T, D]: the routed experts', and the shared one's, which may have another format."""
    x, (gate_up, down) = a.dense(), moe.routed
    routes, ordered = _sorted(logits, x, moe.shared_gate, live, top_k)
    y, rows, owners = ordered.tokens.values, ordered.rows, ordered.tiles.owner

    y = matmul(_input(y, gate_up, owners), gate_up, gated=True, owners=owners)[0]
    y = matmul(_input(y, down, owners), down, owners=owners)[0]
    shared = linear.linear(linear.swiglu(a, moe.shared.gate_up, fp8=False), moe.shared.down)
    return jnp.stack(
        [expert_sort.combine(y, rows, routes.weight), (routes.weight[:, top_k, None] * shared).astype(x.dtype)]
    )


def lora_experts(a: Activation, logits: jax.Array, routed: Mlp, live: jax.Array, *, top_k: int) -> jax.Array:
    """An expert's A is one more grouped matmul, and its B an expand over the same tiles."""
    routes, ordered = _sorted(logits, a.dense(), None, live, top_k)
    rows, owners = ordered.rows, ordered.tiles.owner

    def times(x: jax.Array, w: Any, gated: bool) -> jax.Array:
        base = typed(unadapted(w))
        if not isinstance(w, Adapted):
            return matmul(_input(x, base, owners), base, gated=gated, owners=owners)[0]
        y, h = matmul(_input(x, base, owners), base, owners=owners), matmul(x, Dense(w.updates.a), owners=owners)
        columns = jnp.zeros((len(x), w.updates.b.shape[-1]), x.dtype)
        columns = columns.at[rows].set(w.updates.columns[:, None], mode="drop", wrap_negative_indices=False)
        shrunk = Shrunk(y, h, w.updates.replace(columns=columns))
        return lora.expand(shrunk, gated=gated, fp8=False, owners=owners)[0].values

    y = times(times(ordered.tokens.values, routed.gate_up, gated=True), routed.down, gated=False)
    return expert_sort.combine(y, rows, routes.weight)[None]
