"""The mixture-of-experts block, as a grouped GEMM on tokens that are sorted by expert and padded to whole tiles."""

import jax
import jax.numpy as jnp

from jgdn.common.sizes import GROUP
from jgdn.pallas.activation import Activation
from jgdn.pallas.common import expert_routing, expert_sort
from jgdn.pallas.common.groups import activation_needs
from jgdn.pallas.grouped import Grouped
from jgdn.pallas.portable import linear
from jgdn.pallas.portable.matmul import MOST, matmul
from jgdn.pallas.weights import Experts, Weight


def experts_needs(a: Activation, moe: Experts, live: jax.Array, *, top_k: int) -> dict[str, bool]:
    return activation_needs(a) | {
        "a multiple of 32 experts": len(moe.router) % 32 == 0,
        f"fewer than {expert_routing.CHOICES} of them a token": top_k < expert_routing.CHOICES,
        "whole tiles of weights": all(mlp.down.shape[-1] % GROUP == 0 for mlp in (moe.routed, moe.shared)),
    }


def _input(x: jax.Array, w: Weight, owners: jax.Array) -> jax.Array:
    if not isinstance(w, Grouped) or w.order is None:
        return x
    return jnp.take_along_axis(x.reshape(len(owners), -1, x.shape[1]), w.order[owners], axis=2).reshape(x.shape)


def experts(a: Activation, moe: Experts, live: jax.Array, *, top_k: int) -> jax.Array:
    logits = jnp.einsum("td,ed->te", a.dense(), moe.router.astype(a.dtype), preferred_element_type=jnp.float32)
    return routed_by(logits, a, moe, live, top_k)


def routed_by(logits: jax.Array, a: Activation, moe: Experts, live: jax.Array, top_k: int) -> jax.Array:
    """Partial sums [2, T, D]: the routed experts', and the shared one's, which may have another format."""
    x, count, (gate_up, down) = a.dense(), len(moe.router), moe.routed
    routes = expert_routing.choose(logits[None], x, moe.shared_gate, live, top_k)
    tile = next((rows for rows in (8, 16, 32, 64) if rows >= 1.75 * len(x) * top_k / count), MOST)
    ordered = expert_sort.dispatch(expert_routing.Tokens(x), routes, top_k, tile, run=tile, shared=False)
    y, rows, owners = ordered.tokens.values, ordered.rows, ordered.tiles.owner

    y = matmul(_input(y, gate_up, owners), gate_up, gated=True, owners=owners)[0]
    y = matmul(_input(y, down, owners), down, owners=owners)[0]
    shared = linear.linear(linear.swiglu(a, moe.shared.gate_up, fp8=False), moe.shared.down)
    return jnp.stack(
        [expert_sort.combine(y, rows, routes.weight), (routes.weight[:, top_k, None] * shared).astype(x.dtype)]
    )
