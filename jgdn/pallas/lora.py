"""Matmuls in which each token has a LoRA adapter of its own, or none:

    y = x Wᵀ + ((x Aᵀ) ⊙ columns) Bᵀ

A and B hold every adapter on the device, side by side along the rank, and `columns` keeps a token's own. So both steps
are dense matmuls of static shapes, however the adapters are mixed. As in Punica, the first is the shrink and the second
the expand.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.pallas import portable
from jgdn.pallas.activation import Activation
from jgdn.pallas.common import lora as common
from jgdn.pallas.experts import add_routed
from jgdn.pallas.hopper import CARDS
from jgdn.pallas.hopper import linear as hopper
from jgdn.pallas.linear import gate, linear, matmul, output_projection, project, swiglu
from jgdn.pallas.noise import Noise
from jgdn.pallas.op import ROUNDED, Candidate, Example, Op, on_every_card, random_like
from jgdn.pallas.portable import experts as any_card
from jgdn.pallas.weights import Adapted, Dense, Mlp, Shrunk, Updates, Weight, typed, unadapted


def matmul_with_updates(part: Any, op: Op, x: Activation, *weights: Any, **constants: Any) -> Any:
    """What an op of `linear.py` gives, where some of its weights are `Adapted`. The model's `part` runs each step."""
    bases, split = tuple(typed(unadapted(w)) for w in weights), op is output_projection
    adapted = {index: w.updates for index, w in enumerate(weights) if isinstance(w, Adapted)}
    factors = tuple(Dense(updates.a) for updates in adapted.values())
    if part.has_kernel(lora_shrink, x, bases, factors, split=split):
        ys, hs = part.run(lora_shrink, x, bases, factors, split=split)
    else:
        outputs = part.run(linear if op is swiglu else op, x, *bases)
        ys = [y if split else y[None] for y in jax.tree.leaves(outputs)]
        hs = [part.run(output_projection, x, a) for a in factors]
    shrunk = [Shrunk(ys[index], h, updates) for (index, updates), h in zip(adapted.items(), hs, strict=True)]
    if op is swiglu:
        return part.run(lora_swiglu, *shrunk, **constants)
    expanded = dict(zip(adapted, part.run(lora_expand, *shrunk), strict=True))
    results = [expanded.get(index, y[0]) for index, y in enumerate(ys)]
    return results[0][None] if split else results[0] if op is linear else tuple(results)


def lora_shrink_reference(a: Activation, bases: tuple[Weight, ...], factors: tuple[Dense, ...], *, split: bool) -> Any:
    """Partial sums [splits, T, N] of x Wᵀ for each base, which are only one unless they may `split`, and of x Aᵀ."""
    return tuple(tuple(project(a.dense(), w)[None] for w in weights) for weights in (bases, factors))


def _update(h: jax.Array, updates: Updates) -> jax.Array:
    """f32[T, N], from x Aᵀ."""
    own = [jnp.where(updates.columns != 0, each, 0) for each in jnp.split(h, len(updates.parts), axis=1)]
    rows = itertools.pairwise(itertools.accumulate(updates.parts, initial=0))
    terms = [matmul(each, updates.b[start:end], jnp.float32) for each, (start, end) in zip(own, rows, strict=True)]
    return jnp.concatenate(terms, axis=1)


def _expanded(y: jax.Array, h: jax.Array, updates: Updates) -> jax.Array:
    update = _update(h.sum(0, dtype=jnp.float32).astype(h.dtype), updates)
    return (y.sum(0, dtype=jnp.float32) + update).astype(y.dtype)


def lora_expand_reference(*matmuls: Shrunk) -> list[jax.Array]:
    """[T, N] for each."""
    return [_expanded(*each) for each in matmuls]


def lora_swiglu_reference(gate_up: Shrunk, *, fp8: bool) -> Activation:
    return Activation(gate(_expanded(*gate_up)))


def lora_logits_reference(x: jax.Array, w: jax.Array, updates: Updates | None) -> jax.Array:
    """f32[T, N] for a router, or the shared expert's gate."""
    logits = matmul(x, w, jnp.float32)
    return logits if updates is None else logits + _update(matmul(x, updates.a), updates)


def of_tokens(w: Any, token: jax.Array) -> Any:
    """A weight, for these of the step's tokens."""
    return w.replace(updates=w.updates.replace(columns=w.updates.columns[token])) if isinstance(w, Adapted) else w


def lora_experts_reference(a: Activation, logits: jax.Array, routed: Mlp, live: jax.Array, *, top_k: int) -> jax.Array:
    """The routed experts' part of `experts`, given the router's logits. Each expert has factors of its own."""
    x, (best, chosen) = a.dense(), lax.top_k(logits, top_k)

    def through(expert: jax.Array, token: jax.Array) -> jax.Array:
        def times(x: jax.Array, w: Any) -> jax.Array:
            y = project(x, jax.tree.map(lambda each: each[expert], typed(unadapted(w))))
            if not isinstance(w, Adapted):
                return y
            own = of_tokens(w, token).updates
            return _expanded(y[None], matmul(x, own.a[expert])[None], own.replace(b=own.b[expert]))

        return times(gate(times(x[token], routed.gate_up)), routed.down).astype(jnp.float32)

    return add_routed(through, logits.shape[1], x, live, chosen, jax.nn.softmax(best), jnp.zeros(x.shape, jnp.float32))


def _random_updates(noise: Noise, like: Updates) -> Updates:
    """About half of the columns are each token's, and the update is as large as the base's result."""
    a, b = (noise.like(x, x.shape[-1] ** -0.5) for x in (like.a, like.b))
    return like.replace(a=a, b=b, columns=(noise.like(like.columns) > 0).astype(like.columns.dtype))


def _shrink_example(noise: Noise, *arguments: Any) -> Example:
    return Example(random_like(noise, *arguments), lambda outputs: jax.tree.map(lambda y: y.sum(0), outputs))


def _expand_example(noise: Noise, *matmuls: Shrunk) -> Example:
    return Example(tuple(Shrunk(noise.like(y), noise.like(h), _random_updates(noise, each)) for y, h, each in matmuls))


def _experts_example(noise: Noise, a: Activation, logits: Any, routed: Mlp, live: Any) -> Example:
    def weight(w: Any) -> Any:
        base = typed(unadapted(w)).random(noise)
        return w.replace(base=base, updates=_random_updates(noise, w.updates)) if isinstance(w, Adapted) else base

    arguments = a.random(noise), noise.like(logits), Mlp(*map(weight, routed)), jnp.ones(live.shape, bool)
    return Example(arguments, lambda partials: partials.sum(0))


def on_xla(reference: Callable[..., Any]) -> Candidate:
    return Candidate(reference, portable.CARDS, lambda *_: {})


lora_shrink = Op(
    "lora_shrink",
    lora_shrink_reference,
    (Candidate(hopper.lora_shrink, CARDS, hopper.shrink_needs),),
    ROUNDED,
    _shrink_example,
)
lora_expand = Op(
    "lora_expand",
    lora_expand_reference,
    on_every_card(common.lora_expand, common.expand_needs),
    example=_expand_example,
)
lora_swiglu = Op(
    "lora_swiglu",
    lora_swiglu_reference,
    on_every_card(common.lora_swiglu, common.swiglu_needs),
    ROUNDED,
    _expand_example,
)
lora_logits = Op("lora_logits", lora_logits_reference, (on_xla(lora_logits_reference),))
lora_experts = Op(
    "lora_experts",
    lora_experts_reference,
    (Candidate(any_card.lora_experts, portable.CARDS, any_card.lora_experts_needs),),
    ROUNDED,
    _experts_example,
)
