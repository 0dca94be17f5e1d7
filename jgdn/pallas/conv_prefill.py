"""The causal depthwise convolution with SiLU, over prefill rows.

    y[t] = silu(Σ weight[i] · x[t − 3 + i])

The three inputs before a row's first token come from its source slot's window, and its last three go to its own.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jgdn.common.sizes import BLOCK
from jgdn.pallas.common import conv_prefill as common
from jgdn.pallas.delta_state import HISTORY, DeltaState
from jgdn.pallas.noise import Noise
from jgdn.pallas.op import Example, Op, on_every_card
from jgdn.pallas.rows import PrefillRows, example_prefill


def convolve(x: Array, weight: Array) -> Array:
    """[..., HISTORY + T, C] -> [..., T, C]"""
    length = x.shape[-2] - HISTORY
    mixed = sum(weight[tap] * x[..., tap : tap + length, :].astype(jnp.float32) for tap in range(HISTORY + 1))
    return jax.nn.silu(mixed).astype(x.dtype)


def conv_prefill_reference(
    qkvz: Array, weight: Array, state: DeltaState, rows: PrefillRows, convolve: Callable[..., Array] = convolve
) -> tuple[Array, DeltaState]:
    """Convolves the first C columns of qkvz [T, C + Hv V]."""
    layer, (slots, ring, channels), owned = state.layer[0], state.window.shape[1:], rows.owner >= 0
    done = jnp.arange(owned.size) * BLOCK - rows.start[rows.owner]  # its row's tokens before each block
    left = rows.length[rows.owner] - done
    source, position = rows.source[rows.owner][:, None], rows.position[rows.owner] + done

    def places(end: Array) -> Array:
        return (end[:, None] + jnp.arange(-HISTORY, 0)) % ring

    x = qkvz[:, :channels].reshape(-1, BLOCK, channels)
    stored = jnp.where(source[..., None] >= 0, state.window[layer, source, places(position)], 0)
    before = jnp.where((done == 0)[:, None, None], stored, jnp.roll(x[:, -HISTORY:], 1, axis=0))
    x = jnp.concatenate([before, x], axis=1)  # [T / BLOCK, HISTORY + BLOCK, C]

    read = jnp.clip(left, 0, BLOCK)
    tails = jnp.take_along_axis(x, (read[:, None] + jnp.arange(HISTORY))[..., None], axis=1)
    final = jnp.where(owned & (left <= BLOCK), rows.slot[rows.owner], slots)
    snapshot = jnp.where(owned & (rows.snapshot >= 0), rows.snapshot, slots)
    targets = state.window.at[layer, jnp.stack([final, snapshot])[..., None], places(position + read)]
    return convolve(x, weight).reshape(-1, channels), state.replace(window=targets.set(tails, mode="drop"))


def _example(noise: Noise, qkvz: Any, weight: Any, state: DeltaState, _: Any) -> Example:
    rows, defined, slots = example_prefill()
    arguments = noise((defined.size, qkvz.shape[1]), qkvz.dtype), noise.like(weight), state.example(noise, slots), rows
    return Example(arguments, lambda outputs: (outputs[0][defined], outputs[1].window))


conv_prefill = Op(
    "conv_prefill",
    conv_prefill_reference,
    on_every_card(common.conv_prefill, common.conv_prefill_needs),
    example=_example,
    variant=lambda qkvz, *_: qkvz.shape[1],
)
