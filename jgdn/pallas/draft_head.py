"""Rough logits from a copy of the output head with two bits a weight. They only pick the tokens worth a closer look."""

import jax
import jax.numpy as jnp

from jgdn.pallas.hopper import CARDS
from jgdn.pallas.hopper import draft_head as hopper
from jgdn.pallas.linear import matmul
from jgdn.pallas.op import ROUNDED, Candidate, Op
from jgdn.pallas.weights import TwoBit


def rough_logits_reference(hidden: jax.Array, head: TwoBit) -> jax.Array:
    """[T, D] -> f32[T, N]"""
    return matmul(hidden, head.levels()[:, : hidden.shape[1]], jnp.float32) * head.scale


rough_logits = Op(
    "rough_logits", rough_logits_reference, (Candidate(hopper.rough_logits, CARDS, hopper.rough_logits_needs),), ROUNDED
)
