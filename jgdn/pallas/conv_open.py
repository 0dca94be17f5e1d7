"""Under `deterministic`: adds each row's new tokens to the inputs that its slot keeps, and convolves its open block."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jgdn.pallas.common import conv_open as common
from jgdn.pallas.common.conv_prefill import conv_prefill_needs
from jgdn.pallas.conv_prefill import conv_prefill_reference
from jgdn.pallas.delta_state import OpenBlockState
from jgdn.pallas.noise import Noise
from jgdn.pallas.op import Example, Op, on_every_card
from jgdn.pallas.rows import OPEN_SPAN, OpenRows


def conv_open_reference(
    qkvz: Array, weight: Array, state: OpenBlockState, rows: OpenRows, ba: Array
) -> tuple[Array, Array, OpenBlockState]:
    """The convolved inputs [R * OPEN_SPAN, C] and the gates of the tokens of `rows.chunks`."""
    layer, (slots, ring, channels), index = state.layer[0], state.window.shape[1:], jnp.arange(OPEN_SPAN)
    is_new = (index >= rows.kept[:, None]) & (index < rows.length[:, None])
    place, token = (rows.position[:, None] + index) % ring, (rows.start - rows.kept)[:, None] + index
    written = layer, jnp.where(is_new, rows.slot[:, None], slots), place
    state = state.replace(
        window=state.window.at[written].set(qkvz[token, :channels], mode="drop"),
        gates=state.gates.at[written].set(ba[token], mode="drop"),
    )
    read = layer, jnp.repeat(rows.slot, OPEN_SPAN), place.ravel()
    return (
        conv_prefill_reference(state.window[read], weight, state, rows.chunks(slots - 1))[0],
        state.gates[read],
        state,
    )


def _example(noise: Noise, qkvz: Any, weight: Any, state: OpenBlockState, _: Any, ba: Any) -> Example:
    """A row that crosses into the next block, a dead one, and the end of a first chunk."""
    slot, position, kept, length, start = jnp.array([[1, -1, 0], [128, 0, 0], [64, 0, 0], [65, 0, 21], [0, 1, 9]])
    qkvz, ba = (noise((32, x.shape[1]), x.dtype) for x in (qkvz, ba))
    rows, defined = (
        OpenRows(slot, position, kept, length, start, 0 * slot),
        jnp.r_[:65, 2 * OPEN_SPAN : 2 * OPEN_SPAN + 21],
    )
    arguments = qkvz, noise.like(weight), state.example(noise, 3), rows, ba
    return Example(arguments, lambda out: (out[0][defined], out[1][defined], out[2].window, out[2].gates))


conv_open = Op(
    "conv_open",
    conv_open_reference,
    on_every_card(common.conv_open, conv_prefill_needs),
    example=_example,
    variant=lambda qkvz, *_: qkvz.shape[1],
)
