"""The matmuls y = x Wᵀ of the linear layers, for a weight in any format."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jgdn.pallas import portable
from jgdn.pallas.activation import Activation
from jgdn.pallas.grouped import Grouped
from jgdn.pallas.hopper import CARDS
from jgdn.pallas.hopper import linear as hopper
from jgdn.pallas.noise import Noise
from jgdn.pallas.op import ROUNDED, Candidate, Example, Op, random_like
from jgdn.pallas.portable import linear as any_card
from jgdn.pallas.weights import Dense, LowRank, Weight

PROJECTION = "projection"  # names a linear layer's result, so that a gradient can keep it


def matmul(x: jax.Array, w: jax.Array, dtype: Any = None) -> jax.Array:
    """x [..., K] and w [N, K]. Float32 is not rounded to TensorFloat-32."""
    precision = "highest" if x.dtype == jnp.float32 else None
    return jnp.einsum("...k,nk->...n", x, w.astype(x.dtype), precision=precision, preferred_element_type=dtype)


def project(x: jax.Array, w: Weight | LowRank) -> jax.Array:
    """x Wᵀ. A low-rank update has its own path, since adding it to a bfloat16 weight would round much of it away."""
    if isinstance(w, LowRank):
        return project(x, w.base) + matmul(matmul(x, w.a), w.b)
    return matmul(x, w.dense(x.dtype))


def gate(gate_up: jax.Array) -> jax.Array:
    first, second = jnp.split(gate_up.astype(jnp.float32), 2, axis=-1)
    return (jax.nn.silu(first) * second).astype(gate_up.dtype)


def linear_reference(a: Activation, w: Weight) -> jax.Array:
    return checkpoint_name(project(a.dense(), w), PROJECTION)


def output_projection_reference(a: Activation, w: Weight) -> jax.Array:
    """Partial sums [splits, T, N] of the matmul, for `add_norm` to finish."""
    return linear_reference(a, w)[None]


def delta_projection_reference(a: Activation, qkvz: Weight, ba: Dense) -> tuple[jax.Array, jax.Array]:
    return linear_reference(a, qkvz), linear_reference(a, ba)


def swiglu_reference(a: Activation, gate_up: Weight, *, fp8: bool) -> Activation:
    return Activation(gate(linear_reference(a, gate_up)))


def _summed_example(noise: Noise, *arguments: Any) -> Example:
    return Example(random_like(noise, *arguments), lambda partials: partials.sum(0))


def head_logits_reference(hidden: jax.Array, head: Weight) -> jax.Array:
    return matmul(hidden, head.dense(hidden.dtype), jnp.float32)


def _head_example(noise: Noise, hidden: Any, head: Weight) -> Example:
    """The reference would widen a whole head to gigabytes."""
    rows = min(head.shape[0], 8192)

    def shortened(path: Any, x: Any) -> Any:
        shape, axis = list(x.shape), int(path[-1].name in Grouped.TRANSPOSED)
        shape[axis] = math.ceil(shape[axis] * rows / head.shape[0])
        return x.update(shape=tuple(shape))

    return Example(random_like(noise, hidden, jax.tree.map_with_path(shortened, head)))


def _cublas(reference: Any) -> Candidate:
    """It is the better at dense weights with many tokens, and takes any shape."""
    return Candidate(reference, portable.CARDS, lambda a, w, *_, **__: {"dense weights": isinstance(w, Dense)})


def _op(reference: Any, on_hopper: Any, on_any: Any, **options: Any) -> Op:
    gated = reference is swiglu_reference
    candidates = (
        Candidate(on_hopper, CARDS, hopper.swiglu_needs if gated else hopper.matmul_needs),
        Candidate(on_any, portable.CARDS, any_card.swiglu_needs if gated else any_card.matmul_needs),
        _cublas(reference),
    )
    return Op(on_any.__name__, reference, candidates, ROUNDED, **options)


linear = _op(linear_reference, hopper.linear, any_card.linear)
output_projection = _op(
    output_projection_reference, hopper.output_projection, any_card.output_projection, example=_summed_example
)
delta_projection = _op(delta_projection_reference, hopper.delta_projection, any_card.delta_projection)
swiglu = _op(swiglu_reference, hopper.swiglu, any_card.swiglu)
head_logits = Op(
    "head_logits",
    head_logits_reference,
    (
        _cublas(head_logits_reference),
        Candidate(hopper.head_logits, CARDS, hopper.head_logits_needs),
        Candidate(any_card.head_logits, portable.CARDS, any_card.matmul_needs),
    ),
    example=_head_example,
)
