"""The convolution for decode rows on its own, for `deterministic`. A node gets the bits of a prompt's token."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from jgdn.pallas.common import conv_decode as common
from jgdn.pallas.common.conv_prefill import conv_prefill_needs
from jgdn.pallas.conv_prefill import convolve
from jgdn.pallas.delta_state import HISTORY, DeltaState
from jgdn.pallas.isolation import in_tiles
from jgdn.pallas.noise import Noise
from jgdn.pallas.op import Example, Op, on_every_card
from jgdn.pallas.rows import DecodeRows
from jgdn.pallas.tree import TreeRows, chain, predecessors


def convolve_taps(taps: list[Array], weight: Array) -> Array:
    """The inputs [..., C] of each tap -> [..., C]"""
    stacked = jnp.stack(taps, axis=-2).reshape(-1, len(taps), weight.shape[1])
    return in_tiles(partial(convolve, weight=weight), stacked).reshape(taps[0].shape)


def conv_decode_reference(qkvz: Array, weight: Array, state: DeltaState, rows: DecodeRows) -> tuple[Array, DeltaState]:
    """Convolves the first C columns of qkvz [T, C + Hv V], and adds them to the rows' windows."""
    layer, (slots, ring, channels), count = state.layer[0], state.window.shape[1:], len(rows.slot)
    x = qkvz[: count * rows.width, :channels].reshape(count, rows.width, channels)
    places = (rows.position[:, None] + jnp.arange(-HISTORY, rows.width)) % ring
    ancestors = rows.tree.ancestors if rows.tree else jnp.tile(chain(rows.width), (count, 1))
    inputs = jnp.concatenate([state.window[layer, rows.slot[:, None], places[:, :HISTORY]], x], axis=1)
    taps = [inputs[jnp.arange(count)[:, None], HISTORY + node] for node in predecessors(ancestors, HISTORY)]
    qkv = convolve_taps([*taps, x], weight).reshape(-1, channels)
    own = layer, jnp.where(rows.slot >= 0, rows.slot, slots)[:, None], places[:, HISTORY:]
    window = state.window.at[own].set(inputs[:, HISTORY:], mode="drop")
    return jnp.pad(qkv, ((0, len(qkvz) - len(qkv)), (0, 0))), state.replace(window=window)


def _example(noise: Noise, qkvz: Any, weight: Any, state: DeltaState, rows: DecodeRows) -> Example:
    """Two rows and a dead one."""
    (slot, position, none), width = jnp.array([[2, 0, -1], [70, 2, 11], [0, 0, 0]]), rows.width
    rows = DecodeRows(slot, position, none + width, none, none, width, rows.tree and TreeRows.example(position, width))
    arguments = noise((8 * width, qkvz.shape[1]), qkvz.dtype), noise.like(weight), state.example(noise, 3), rows
    return Example(arguments, lambda outputs: (outputs[0][: 2 * width], outputs[1].window))


conv_decode = Op(
    "conv_decode",
    conv_decode_reference,
    on_every_card(common.conv_decode, conv_prefill_needs),
    example=_example,
    variant=lambda qkvz, weight, state, rows: (qkvz.shape[1], rows.width, rows.tree is None),
)
