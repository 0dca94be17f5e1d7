"""Approximate logits from a two-bit copy of the output head. They only shortlist tokens for the real head to score."""

from typing import Any

import jax
import jax.numpy as jnp

from jgdn.pallas import portable
from jgdn.pallas.hopper import CARDS
from jgdn.pallas.hopper import draft_head as hopper
from jgdn.pallas.linear import matmul
from jgdn.pallas.noise import Noise
from jgdn.pallas.op import ROUNDED, Candidate, Example, Op, any_values
from jgdn.pallas.portable import linear as any_card
from jgdn.pallas.weights import TwoBit


def rough_logits_reference(hidden: jax.Array, head: TwoBit) -> jax.Array:
    """[T, D] -> f32[T, N]"""
    return matmul(hidden, head.levels()[:, : hidden.shape[1]], jnp.float32) * head.scale


def _example(noise: Noise, hidden: Any, head: TwoBit) -> Example:
    """Enough rows for some warpgroups to take two tiles. The reference would widen a whole head to gigabytes."""
    fewer = jax.tree.map(lambda x: x.update(shape=(min(x.shape[0], 40_960), *x.shape[1:])), head)
    return any_values(noise, hidden, fewer)


rough_logits = Op(
    "rough_logits",
    rough_logits_reference,
    (
        Candidate(hopper.rough_logits, CARDS, hopper.rough_logits_needs),
        Candidate(any_card.rough_logits, portable.CARDS, any_card.rough_logits_needs),
    ),
    ROUNDED,
    _example,
)
