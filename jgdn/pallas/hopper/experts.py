"""The mixture-of-experts block: which routing and matmul kernels it takes, by the number of tokens."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.sizes import GROUP
from jgdn.pallas.activation import Activation
from jgdn.pallas.common import expert_routing, expert_sort
from jgdn.pallas.common.groups import activation_needs, with_fp8
from jgdn.pallas.common.prefetch import Prefetch, from_the_start, whole
from jgdn.pallas.common.registers import TILE, f32
from jgdn.pallas.hopper import crowded_experts, tilings
from jgdn.pallas.hopper.fused_experts import Format, fused_experts
from jgdn.pallas.hopper.matmul import gated_matmul, matmul
from jgdn.pallas.hopper.pipeline import TOKEN_RUN, Operands
from jgdn.pallas.hopper.router import partial_logits
from jgdn.pallas.weights import BlockFP8, Dense, Experts, Mlp

FEW = 32  # tokens that one tile holds without being sorted
CROWDED = 32  # tokens of an expert, on average, from which gathering them is quicker than copying them
MANY = 512  # with more, cuBLAS is quicker at the router's matmul


def is_mixed(moe: Experts) -> bool:
    """Whether only the shared expert is dense, as in Qwen4's FP8 release."""
    return {type(w) for w in moe.routed} == {BlockFP8} and {type(w) for w in moe.shared} == {Dense}


def experts_needs(a: Activation, moe: Experts, live: jax.Array, *, top_k: int) -> dict[str, bool]:
    (count, width, inner), formats = moe.routed.down.shape, {type(w) for w in (*moe.routed, *moe.shared)}
    return activation_needs(a) | {
        "all weights dense or all in block FP8": formats in ({Dense}, {BlockFP8}) or is_mixed(moe),
        f"a multiple of {TILE} experts": count % TILE == 0,
        f"at most {expert_routing.CHOICES - 2} of them a token": top_k <= expert_routing.CHOICES - 2,
        "whole tiles of weights": inner % (GROUP if BlockFP8 in formats else TILE) == 0,
        "a shared expert of the others' size": moe.shared.down.shape == (width, inner),
    }


def experts(a: Activation, moe: Experts, live: jax.Array, *, top_k: int) -> jax.Array:
    """Returns partial sums [splits, T, D], which the norm that follows adds up as it reads them.

    A few tokens fit one tile, so each chosen expert multiplies all of them and nothing is moved. More are first sorted
    by expert.
    """
    x = a.dense()
    choose = functools.partial(expert_routing.choose, x=x, shared_gate=moe.shared_gate, live=live, top_k=top_k)
    if len(x) > MANY:
        routes = choose(jnp.einsum("td,ed->te", x, moe.router, preferred_element_type=jnp.float32)[None])
        return sorted_experts(a, moe, routes, top_k)
    if len(x) > FEW:  # most experts will be chosen, so the first are asked for meanwhile
        first, second, third = (from_the_start(moe.routed.gate_up, turn) for turn in range(3))
        routes = choose(partial_logits(x, moe.router, first), prefetch=second)
        return sorted_experts(a, moe, routes, top_k, third)
    first, second = map(whole, moe.shared)  # the one expert that is sure to be chosen
    tokens, routes = _tokens(a, moe), choose(partial_logits(x, moe.router, first), prefetch=second, ranked=False)
    if not is_mixed(moe):
        return fused_experts([Format(tokens, *zip(moe.routed, moe.shared, strict=True))], routes, top_k + 1)
    routed = Format(tokens, *zip(moe.routed, _unread_shared(moe), strict=True))
    shared = Format(expert_routing.Tokens(x), *((Dense(w.w[None]), w) for w in moe.shared))
    return fused_experts([routed, shared], routes, top_k + 1)


def _unread_shared(moe: Experts) -> Mlp:
    """A shared expert in the routed ones' format, for kernels that take its shape and give it no tokens."""
    return jax.tree.map(lambda w: lax.empty(w.shape[1:], w.dtype), moe.routed)


def sorted_experts(
    a: Activation, moe: Experts, routes: expert_routing.Routes, top_k: int, prefetch: Prefetch | None = None
) -> jax.Array:
    ordered = sort_tokens(a, moe, routes, top_k, prefetch)
    shared = None
    if is_mixed(moe):  # it is cuBLAS's
        gate, up = jnp.split(f32(a.dense() @ moe.shared.gate_up.w.T), 2, axis=1)
        shared = (jax.nn.silu(gate) * up).astype(a.dtype) @ moe.shared.down.w.T
        moe = moe._replace(shared=_unread_shared(moe))
    y = sorted_matmuls(ordered, moe, mean_load(a, moe, top_k))
    return expert_sort.combine(y, ordered.rows, routes.weight, shared)[None]


def mean_load(a: Activation, moe: Experts, top_k: int) -> float:
    """How many tokens a routed expert gets."""
    return a.shape[0] * top_k / len(moe.router)


def sort_tokens(
    a: Activation, moe: Experts, routes: expert_routing.Routes, top_k: int, prefetch: Prefetch | None = None
) -> expert_sort.Sorted:
    """Crowded experts in FP8 have matmuls of their own, which gather the tokens."""
    load, shared = mean_load(a, moe, top_k), not is_mixed(moe)
    gathers = load >= CROWDED and moe.routed.down.takes_fp8 and a.shape[1] % (2 * GROUP) == 0
    tile = crowded_experts.TOKENS if gathers else tilings.expert_tile(load)
    return expert_sort.dispatch(
        _tokens(a, moe), routes, top_k, tile, TOKEN_RUN, prefetch, shared=shared, copies=not gathers
    )


def sorted_matmuls(ordered: expert_sort.Sorted, moe: Experts, load: float) -> jax.Array:
    """Each row through its expert's MLP."""
    if ordered.origin is not None:
        return crowded_experts.crowded_matmuls(ordered, moe)
    fp8 = moe.shared.down.takes_fp8

    def source(x: jax.Array, x_scale: Any, routed: Any, shared: Any) -> Operands:
        return Operands(shared.w, x, shared.scale if fp8 else None, x_scale, routed, ordered.tiles)

    first = source(ordered.tokens.values, ordered.tokens.scale, moe.routed.gate_up, moe.shared.gate_up)
    if moe.shared.down.shape[1] % GROUP:  # less than a gated matmul's tile
        gate, up = jnp.split(f32(matmul(first, tilings.for_experts(first, load))[0]), 2, axis=1)
        hidden = Activation((jax.nn.silu(gate) * up).astype(first.x.dtype))
    else:
        hidden = gated_matmul(first, tilings.for_experts(first, load, parts=2), fp8)
    second = source(hidden.fp8 if fp8 else hidden.values, hidden.scale, moe.routed.down, moe.shared.down)
    return matmul(second, tilings.for_experts(second, load))[0]


def _tokens(a: Activation, moe: Experts) -> expert_routing.Tokens:
    if not moe.routed.gate_up.takes_fp8:
        return expert_routing.Tokens(a.dense())
    a = with_fp8(a)
    return expert_routing.Tokens(a.fp8, a.scale)
