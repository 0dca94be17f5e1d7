"""A mixture-of-experts block that reads only the experts that were chosen.

    y = Σ_e p_e expert_e(x) + sigmoid(shared_gate · x) shared(x)

The sum runs over the top k of the router's logits, and p is the softmax of those k.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jgdn.model.config import ModelConfig
from jgdn.pallas import expert_products, expert_routing
from jgdn.pallas.activation import FP8, Activation, with_fp8
from jgdn.pallas.linear import Linear, linear_reference, swiglu_reference
from jgdn.pallas.registers import TILE
from jgdn.pallas.sizes import GROUP

FEW = 32  # tokens that one tile holds without being sorted


def _mlp(x: jax.Array, gate_up: Linear, down: Linear) -> jax.Array:
    return linear_reference(swiglu_reference(Activation(x), gate_up, quantize=False), down).astype(jnp.float32)


def experts_reference(a: Activation, moe: dict[str, Any], live: jax.Array, *, top_k: int) -> jax.Array:
    """Routes the tokens [T, D] for which `live` [T] holds. The others' outputs are unspecified."""
    x, count = a.values, len(moe["router"])
    gates = jnp.concatenate([moe["router"], moe["shared_gate"]]).astype(x.dtype)
    logits = jnp.einsum("td,ed->te", x, gates, precision="highest", preferred_element_type=jnp.float32)
    best, chosen = lax.top_k(logits[:, :count], top_k)

    # Sorted by expert, dead tokens last, the choices are served a tile at a time.
    tile = min(128, max(8, len(x) * top_k // count))
    chosen = jnp.where(live[:, None], chosen, count).ravel()
    ordered = lax.sort((chosen, jnp.arange(chosen.size) // top_k, jax.nn.softmax(best).ravel()))
    table = [jnp.pad(column, (0, tile), constant_values=count) for column in ordered]

    def serve(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        start, out = carry
        expert, token, share = (lax.dynamic_slice_in_dim(column, start, tile) for column in table)
        mine = expert == expert[0]
        y = _mlp(x[token], *jax.tree.map(lambda w: w[expert[0]], (moe["gate_up"], moe["down"])))
        return start + mine.sum(), out.at[jnp.where(mine, token, len(x))].add(share[:, None] * y, mode="drop")

    shared = jax.nn.sigmoid(logits[:, count:]) * _mlp(x, **moe["shared"])
    _, out = lax.while_loop(lambda carry: carry[0] < live.sum() * top_k, serve, (jnp.int32(0), shared))
    return out.astype(x.dtype)


def _require_supported(x: jax.Array, moe: dict[str, Any], top_k: int) -> None:
    (count, width, inner), shared = moe["down"]["w"].shape, moe["shared"]["down"]["w"]
    types = {mlp[name]["w"].dtype for mlp in (moe, moe["shared"]) for name in ("gate_up", "down")}
    needs = {
        "bfloat16 tokens, a multiple of 8": x.dtype == jnp.bfloat16 and len(x) % 8 == 0,
        "all weights in bfloat16 or all in FP8": types in ({jnp.dtype(jnp.bfloat16)}, {jnp.dtype(FP8)}),
        f"a multiple of {TILE} experts": count % TILE == 0,
        f"fewer than {expert_routing.CHOICES} of them a token": top_k < expert_routing.CHOICES,
        "whole tiles of weights": width % GROUP == 0 and inner % (GROUP if shared.dtype == FP8 else TILE) == 0,
        "a shared expert of the others' size": shared.shape == (width, inner),
    }
    if unmet := [need for need, met in needs.items() if not met]:
        raise ValueError(f"experts needs {' and '.join(unmet)}")


def _tile(load: float) -> int:
    """Rows of a tile, when an expert gets `load` tokens on average: most experts should need only one."""
    return next((rows for rows in (8, 16, 32, 64) if rows >= 1.75 * load), 96)


def experts_kernel(a: Activation, moe: dict[str, Any], live: jax.Array, *, top_k: int) -> jax.Array:
    """Returns partial sums [shares, T, D], which the norm that follows adds up as it reads them.

    A few tokens fit one tile, so each chosen expert multiplies all of them and nothing is moved. More are first copied
    into expert order.
    """
    x, count = a.values, len(moe["router"])
    _require_supported(x, moe, top_k)
    router, (gate_up, down) = moe["router"].astype(x.dtype), ((moe[n], moe["shared"][n]) for n in ("gate_up", "down"))
    tokens = expert_routing.Tokens(x)
    if "scale" in moe["gate_up"]:
        a = with_fp8(a)
        tokens = expert_routing.Tokens(a.fp8, a.scale)
    choose = functools.partial(expert_routing.choose, x=x, shared_gate=moe["shared_gate"], live=live, top_k=top_k)

    if len(x) <= FEW:
        routes = choose(expert_routing.partial_logits(x, router))
        return expert_products.few_tokens(tokens, gate_up, down, routes, top_k + 1)

    routes = choose(jnp.einsum("td,ed->te", x, router, preferred_element_type=jnp.float32)[None])
    tile = _tile(len(x) * top_k / count)
    rows, owners = expert_routing.arrange(routes.expert[:, : top_k + 1], count + 1, tile)
    y = expert_products.sorted_tokens(expert_routing.dispatch(tokens, rows, len(owners) * tile), gate_up, down, owners)
    return expert_routing.combine(y, rows, routes.share)[None]


def random_experts(count: int, width: int, inner: int, *, fp8: bool) -> dict[str, Any]:
    """Parameters for checks and benchmarks, cut from one short run of noise so that they are quick to compile."""
    noise = jnp.asarray(np.random.default_rng(0).standard_normal(10_007, np.float32))

    def normal(start: int, *shape: int) -> jax.Array:
        place = lax.iota(jnp.uint32, int(np.prod(shape))).reshape(shape) + start
        return noise[(place * place // 7 + place // shape[-1]) % len(noise)]

    def linear(start: int, *shape: int) -> Linear:
        if not fp8:
            return {"w": (normal(start, *shape) * shape[-1] ** -0.5).astype(jnp.bfloat16)}
        scale = jnp.exp(0.3 * normal(start + 500, *shape[:-2], shape[-2] // GROUP, shape[-1] // GROUP))
        return {"w": normal(start, *shape).astype(FP8), "scale": scale * shape[-1] ** -0.5}

    def mlp(start: int, *leading: int) -> dict[str, Linear]:
        return {"gate_up": linear(start, *leading, 2 * inner, width), "down": linear(3 * start, *leading, width, inner)}

    gates = (normal(777, count + 1, width) * width**-0.5).astype(jnp.bfloat16)
    return {"router": gates[1:], "shared_gate": gates[:1], **mlp(1_000, count), "shared": mlp(70_001)}


def experts_check(config: ModelConfig, op: Callable[..., jax.Array]) -> tuple[Any, Any]:
    """Few tokens and many, through narrow FP8 experts."""
    got: list[jax.Array] = []
    want: list[jax.Array] = []
    moe = random_experts(min(config.num_experts, TILE), 2 * GROUP, GROUP, fp8=True)
    for tokens in (8, 64):
        x = jnp.asarray(np.random.default_rng(1).standard_normal((tokens, 2 * GROUP)), jnp.bfloat16)
        for outputs, function in ((got, op), (want, experts_reference)):
            y = function(Activation(x), moe, jnp.ones(tokens, bool), top_k=config.num_experts_per_tok)
            outputs.append(y.astype(jnp.float32).reshape(-1, *x.shape).sum(0))
    return got, want
