"""The delta rule's causal convolution with SiLU over whole sequences of packed documents, with its gradient."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jgdn.pallas.common.conv_sequences import convolve, gradients
from jgdn.pallas.common.registers import THREADS
from jgdn.pallas.delta_state import HISTORY
from jgdn.pallas.documents import flat_positions, positions
from jgdn.pallas.noise import Noise
from jgdn.pallas.op import Example, Gradient, Op, on_every_card


def conv_sequences_reference(qkvz: Array, weight: Array, position: Array) -> Array:
    """Of the first C channels of qkvz [B, length, _], by weight [HISTORY + 1, C]."""
    length, padded = qkvz.shape[1], jnp.pad(qkvz[..., : weight.shape[1]], ((0, 0), (HISTORY, 0), (0, 0)))
    mixed = sum(
        weight[tap] * jnp.where(position[..., None] >= HISTORY - tap, padded[:, tap : tap + length], 0)
        for tap in range(HISTORY + 1)
    )
    return jax.nn.silu(mixed).astype(qkvz.dtype)


def conv_forward(qkvz: Array, weight: Array, position: Array) -> Array:
    return convolve(qkvz.reshape(position.size, -1), weight, flat_positions(position)).reshape(*position.shape, -1)


def conv_keeping(*arguments: Array) -> tuple[Array, None]:
    return conv_forward(*arguments), None


def conv_backward(_: None, d_out: Array, qkvz: Array, weight: Array, position: Array) -> tuple[Any, ...]:
    x, d_out = (each.reshape(position.size, -1) for each in (qkvz, d_out))
    d_x, d_weight = gradients(x, weight, flat_positions(position), d_out)
    return jnp.pad(d_x, ((0, 0), (0, x.shape[1] - d_x.shape[1]))).reshape(qkvz.shape), d_weight, None


def _needs(qkvz: Array, weight: Array, _: Array) -> dict[str, bool]:
    return {
        "bfloat16": qkvz.dtype == jnp.bfloat16,
        "float32 taps": weight.dtype == jnp.float32,
        f"a multiple of {THREADS} channels": weight.shape[1] % THREADS == 0,
    }


def _example(noise: Noise, qkvz: Any, weight: Any, _: Any) -> Example:
    position = positions()
    return Example((noise((*position.shape, qkvz.shape[2]), qkvz.dtype), noise.like(weight, 0.5), position))


conv_sequences = Op(
    "conv_sequences",
    conv_sequences_reference,
    on_every_card(conv_forward, _needs, Gradient(conv_keeping, conv_backward)),
    example=_example,
    variant=lambda qkvz, weight, _: (qkvz.shape[2], weight.shape[1]),
)
