"""The best row in each stripe of a compressed output head. Those are a shortlist for the real head to score.

scores = (hidden × channel_scale) residualᵀ + hidden basisᵀ coefficientsᵀ + temperature × Gumbel noise
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jgdn.pallas import portable
from jgdn.pallas.common.registers import TILE
from jgdn.pallas.hopper import CARDS
from jgdn.pallas.hopper import draft_head as hopper
from jgdn.pallas.linear import matmul
from jgdn.pallas.noise import Noise, rough_gumbel_of, token_bits
from jgdn.pallas.op import Candidate, Example, Op
from jgdn.pallas.portable.linear import two_bit_matmul
from jgdn.pallas.weights import DraftHead, TwoBit

Keys = tuple[jax.Array, jax.Array]  # u32[T]  of each token's noise


def two_bit_matmul_reference(x: jax.Array, w: TwoBit) -> jax.Array:
    """[T, D] -> f32[T, N]"""
    return matmul(x, w.levels()[:, : x.shape[1]], jnp.float32) * w.scale


def _scores(
    multiply: Callable[..., jax.Array], hidden: jax.Array, head: DraftHead, keys: Keys, temperature: jax.Array
) -> jax.Array:
    rough = multiply((hidden * head.channel_scale).astype(hidden.dtype), head.residual)
    projected = (hidden[:, None].astype(jnp.float32) * head.basis).sum(axis=-1)  # cuBLAS is slow at this shape
    noise = rough_gumbel_of(token_bits((keys[0][:, None], keys[1][:, None]), head.ids))
    return rough + matmul(projected.astype(hidden.dtype), head.coefficients, jnp.float32) + temperature[:, None] * noise


def _winners(scores: jax.Array, stripes: int) -> jax.Array:
    by_stripe = scores.reshape(len(scores), stripes, -1)
    return by_stripe.argmax(axis=2) + by_stripe.shape[2] * jnp.arange(stripes)


def stripe_winners_reference(*arguments: Any, stripes: int) -> jax.Array:
    """i32[T, stripes]: rows of the head, for the arguments (hidden [T, D], head, keys, temperature f32[T])."""
    return _winners(_scores(two_bit_matmul_reference, *arguments), stripes)


def stripe_winners_needs(hidden: jax.Array, head: DraftHead, *_: Any, stripes: int) -> dict[str, bool]:
    return {
        "bfloat16": hidden.dtype == jnp.bfloat16,
        "a multiple of 8 tokens": len(hidden) % 8 == 0,
        f"a multiple of {TILE} rows": len(head.ids) % TILE == 0,
    }


def rough_logits(*arguments: Any, stripes: int) -> jax.Array:
    """On any card: only the two-bit matmul is a kernel."""
    return _winners(_scores(two_bit_matmul, *arguments), stripes)


def _example(noise: Noise, hidden: Any, head: DraftHead, keys: Any, temperature: Any) -> Example:
    """The three terms are of one size, and every second token has no noise. Rounding may change which of two close rows
    wins, so the winners' scores are compared."""
    rows, (rank, width) = min(len(head.ids), 320 * 128), head.basis.shape  # a whole head would widen to gigabytes
    residual = jax.tree.map(lambda x: x.update(shape=(rows, *x.shape[1:])), head.residual).random(noise)
    basis, coefficients = noise.like(head.basis, width**-0.5), noise((rows, rank), size=rank**-0.5)
    scale, ids = jnp.exp(noise.like(head.channel_scale, 0.3)) * width**-0.5, noise.bits((rows,)).astype(jnp.int32)
    keys, temperature = tuple(noise.bits(key.shape) for key in keys), jnp.arange(len(temperature)) % 2 * 0.8
    arguments = noise.like(hidden), DraftHead(basis, coefficients, residual, scale, ids), keys, temperature
    scores = _scores(two_bit_matmul_reference, *arguments)
    return Example(arguments, lambda winners: jnp.take_along_axis(scores, winners.astype(jnp.int32), axis=1))


stripe_winners = Op(
    "stripe_winners",
    stripe_winners_reference,
    (
        Candidate(hopper.stripe_winners, CARDS, hopper.stripe_winners_needs),
        Candidate(rough_logits, portable.CARDS, stripe_winners_needs),
    ),
    example=_example,
)
