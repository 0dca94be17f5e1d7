"""Matrix products y = x Wᵀ, for a weight in any format."""

from typing import Any

import jax
import jax.numpy as jnp

from jgdn.pallas.activation import Activation
from jgdn.pallas.hopper import CARDS
from jgdn.pallas.hopper import linear as hopper
from jgdn.pallas.noise import Noise
from jgdn.pallas.op import ROUNDED, Candidate, Example, Op, random_like
from jgdn.pallas.weights import Dense, Weight


def matmul(x: jax.Array, w: jax.Array, dtype: Any = None) -> jax.Array:
    """x [..., K] and w [N, K]. Float32 is not rounded to TensorFloat-32."""
    precision = "highest" if x.dtype == jnp.float32 else None
    return jnp.einsum("...k,nk->...n", x, w.astype(x.dtype), precision=precision, preferred_element_type=dtype)


def gate(gate_up: jax.Array) -> jax.Array:
    first, second = jnp.split(gate_up.astype(jnp.float32), 2, axis=-1)
    return (jax.nn.silu(first) * second).astype(gate_up.dtype)


def linear_reference(a: Activation, w: Weight) -> jax.Array:
    return matmul(a.dense(), w.dense(a.dtype))


def output_projection_reference(a: Activation, w: Weight) -> jax.Array:
    """Partial sums [shares, T, N] of the product, for `add_norm` to finish."""
    return linear_reference(a, w)[None]


def delta_projection_reference(a: Activation, qkvz: Weight, ba: Dense) -> tuple[jax.Array, jax.Array]:
    return linear_reference(a, qkvz), linear_reference(a, ba)


def swiglu_reference(a: Activation, gate_up: Weight, *, fp8: bool) -> Activation:
    return Activation(gate(linear_reference(a, gate_up)))


def _summed_example(noise: Noise, *arguments: Any) -> Example:
    return Example(random_like(noise, *arguments), lambda shares: shares.sum(0))


def _op(name: str, reference: Any, kernel: Any, needs: Any = hopper.product_needs, **options: Any) -> Op:
    # cuBLAS is the better at dense weights with many tokens, and takes any shape.
    cublas = Candidate(reference, CARDS, lambda a, w, *_, **__: {"dense weights": isinstance(w, Dense)})
    return Op(name, reference, (Candidate(kernel, CARDS, needs), cublas), ROUNDED, **options)


linear = _op("linear", linear_reference, hopper.linear)
output_projection = _op(
    "output_projection", output_projection_reference, hopper.output_projection, example=_summed_example
)
delta_projection = _op("delta_projection", delta_projection_reference, hopper.delta_projection)
swiglu = _op("swiglu", swiglu_reference, hopper.swiglu, hopper.swiglu_needs)


def head_logits_reference(hidden: jax.Array, head: Weight) -> jax.Array:
    return matmul(hidden, head.dense(hidden.dtype), jnp.float32)


head_logits = Op("head_logits", head_logits_reference, (Candidate(head_logits_reference, CARDS, lambda *_: {}),))
