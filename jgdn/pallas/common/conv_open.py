"""Causal conv1d over open blocks. It reads each token where it lies: in the step's buffer, or in the row's slot.

Grid: (rows, runs of 8 tokens, tiles of channels and one for the gates). One warpgroup; no shared memory or barriers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgdn.pallas.common.conv_prefill import STRIDE, convolved, halved_taps, vector_size
from jgdn.pallas.common.launching import launch
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import THREADS, lane_layout, load
from jgdn.pallas.delta_state import HISTORY, OpenBlockState
from jgdn.pallas.rows import OPEN_SPAN, OpenRows


def conv_open(
    qkvz: Array, weight: Array, state: OpenBlockState, rows: OpenRows, ba: Array
) -> tuple[Array, Array, OpenBlockState]:
    (ring, channels), vector = state.window.shape[2:], vector_size(qkvz, weight)
    width = vector * THREADS

    def body(qkvz: Any, ba: Any, weight: Any, rows: OpenRows, layer: Any, window: Any, gates: Any, out: Any) -> None:
        row, first, part = lax.axis_index("row"), lax.axis_index("tokens") * STRIDE, lax.axis_index("part")
        slot, position, kept, length, start = (
            x[row] for x in (rows.slot, rows.position, rows.kept, rows.length, rows.start)
        )
        own = row * OPEN_SPAN + first

        def tokens(new: Any, old: Any, read: Callable[[Any], Array], before: int) -> list[Array]:
            """Its own tokens, after so many earlier ones. Those that are new go into the slot."""

            def stored(index: Array) -> Any:
                return old.at[lax.rem(position + index + ring, ring)]

            def token(index: Array) -> Array:
                # Both are read, so that no branch stands between the loads.
                earlier = read(stored(jnp.minimum(index, kept - 1)))
                fresh = read(new.at[start + jnp.maximum(jnp.minimum(index, length - 1) - kept, 0)])
                return jnp.where(index >= kept, fresh, jnp.where(position + index >= 0, earlier, 0))

            values = [token(first + offset) for offset in range(-before, STRIDE)]
            for offset, value in enumerate(values[before:]):
                index = first + offset
                pl.when((index >= kept) & (index < length))(partial(jax.ref.set, stored(index), ..., value))
            return values

        def convolve() -> None:
            columns = pl.ds(part * width, width)
            read = partial(plgpu.load, layout=plgpu.Layout.WG_STRIDED((width,), vec_size=vector))
            halves = halved_taps(weight.at[:, columns], read)
            values = tokens(qkvz.at[:, columns], window.at[layer[0], slot, :, columns], read, HISTORY)
            for offset, y in enumerate(convolved(halves, [value.astype(jnp.float32) for value in values])):
                out[0][own + offset, columns] = y.astype(qkvz.dtype)

        def copy_gates() -> None:
            read = partial(load, layout=lane_layout(ba.shape[1]))
            for offset, value in enumerate(tokens(ba, gates.at[layer[0], slot], read, 0)):
                out[1][own + offset] = value

        pl.when(first < length)(lambda: lax.cond(part < channels // width, convolve, copy_gates))

    window, gates, count = jax.new_ref(state.window), jax.new_ref(state.gates), len(rows.slot)
    out_type = tuple(jax.ShapeDtypeStruct((count * OPEN_SPAN, n), qkvz.dtype) for n in (channels, ba.shape[1]))
    grid = {"row": count, "tokens": pl.cdiv(ring - HISTORY, STRIDE), "part": channels // width + 1}
    out = launch("conv_open", body, grid, out_type, brief=True)(qkvz, ba, weight, rows, state.layer, window, gates)
    return out[0], out[1], state.replace(window=jax.freeze(window), gates=jax.freeze(gates))
