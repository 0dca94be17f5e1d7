"""The mixture-of-experts block: its routing and its products, put together."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jgdn.common.sizes import GROUP
from jgdn.pallas.activation import Activation
from jgdn.pallas.hopper import expert_order, expert_products, expert_routing, tilings
from jgdn.pallas.hopper.groups import activation_needs, with_fp8
from jgdn.pallas.hopper.matmul import TOKEN_RUN, Operands
from jgdn.pallas.hopper.products import gated_product, product
from jgdn.pallas.hopper.read_ahead import Ahead, from_the_start
from jgdn.pallas.hopper.registers import TILE, f32
from jgdn.pallas.weights import BlockFP8, Dense, Experts

FEW = 32  # tokens that one tile holds without being sorted
MANY = 512  # with more, cuBLAS is quicker at the router's product


def experts_needs(a: Activation, moe: Experts, live: jax.Array, *, top_k: int) -> dict[str, bool]:
    (count, width, inner), formats = moe.routed.down.shape, {type(w) for w in (*moe.routed, *moe.shared)}
    return activation_needs(a) | {
        "all weights dense or all in block FP8": formats in ({Dense}, {BlockFP8}),
        f"a multiple of {TILE} experts": count % TILE == 0,
        f"at most {expert_routing.CHOICES - 2} of them a token": top_k <= expert_routing.CHOICES - 2,
        "whole tiles of weights": inner % (GROUP if BlockFP8 in formats else TILE) == 0,
        "a shared expert of the others' size": moe.shared.down.shape == (width, inner),
    }


def experts(a: Activation, moe: Experts, live: jax.Array, *, top_k: int) -> jax.Array:
    """Returns partial sums [shares, T, D], which the norm that follows adds up as it reads them.

    A few tokens fit one tile, so each chosen expert multiplies all of them and nothing is moved. More are first copied
    into expert order.
    """
    x = a.dense()
    choose = functools.partial(expert_routing.choose, x=x, shared_gate=moe.shared_gate, live=live, top_k=top_k)
    if len(x) > MANY:
        routes = choose(jnp.einsum("td,ed->te", x, moe.router, preferred_element_type=jnp.float32)[None])
        return in_expert_order(a, moe, routes, top_k)
    if len(x) > FEW:  # most experts will be chosen, so the first are asked for meanwhile
        first, second, third = (from_the_start(moe.routed.gate_up, turn) for turn in range(3))
        routes = choose(expert_routing.partial_logits(x, moe.router, first), ahead=second)
        return in_expert_order(a, moe, routes, top_k, third)
    tokens, (gate_up, down) = _tokens(a, moe), zip(moe.routed, moe.shared, strict=True)
    routes = choose(expert_routing.partial_logits(x, moe.router), ranked=False)
    return expert_products.few_tokens(tokens, gate_up, down, routes, top_k + 1)


def in_expert_order(
    a: Activation, moe: Experts, routes: expert_routing.Routes, top_k: int, ahead: Ahead | None = None
) -> jax.Array:
    ordered = sort_tokens(a, moe, routes, top_k, ahead)
    y = sorted_products(ordered, moe, mean_load(a, moe, top_k))
    return expert_order.combine(y, ordered.rows, routes.share)[None]


def mean_load(a: Activation, moe: Experts, top_k: int) -> float:
    """How many tokens a routed expert gets."""
    return a.shape[0] * top_k / len(moe.router)


def sort_tokens(
    a: Activation, moe: Experts, routes: expert_routing.Routes, top_k: int, ahead: Ahead | None = None
) -> expert_order.Sorted:
    tile = tilings.expert_tile(mean_load(a, moe, top_k))
    return expert_order.dispatch(_tokens(a, moe), routes, top_k, tile, TOKEN_RUN, ahead, shared=True)


def sorted_products(ordered: expert_order.Sorted, moe: Experts, load: float) -> jax.Array:
    """Each row through its expert's MLP."""
    fp8 = moe.shared.down.takes_fp8

    def source(x: jax.Array, x_scale: Any, routed: Any, shared: Any) -> Operands:
        return Operands(shared.w, x, shared.scale if fp8 else None, x_scale, routed, ordered.tiles)

    first = source(*ordered.tokens, moe.routed.gate_up, moe.shared.gate_up)
    if moe.shared.down.shape[1] % GROUP:  # less than a gated product's tile
        gate, up = jnp.split(f32(product(first, tilings.for_experts(first, load))[0]), 2, axis=1)
        hidden = Activation((jax.nn.silu(gate) * up).astype(first.x.dtype))
    else:
        hidden = gated_product(first, tilings.for_experts(first, load, parts=2), fp8)
    second = source(hidden.fp8 if fp8 else hidden.values, hidden.scale, moe.routed.down, moe.shared.down)
    return product(second, tilings.for_experts(second, load))[0]


def _tokens(a: Activation, moe: Experts) -> expert_routing.Tokens:
    if not moe.routed.gate_up.takes_fp8:
        return expert_routing.Tokens(a.dense())
    a = with_fp8(a)
    return expert_routing.Tokens(a.fp8, a.scale)
