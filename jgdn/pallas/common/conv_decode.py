"""The convolution for decode rows under `deterministic`, with the arithmetic of `conv_prefill.exact_conv_prefill`.

Grid: (rows, tiles of channels). One warpgroup. A tree's inputs are gathered through shared memory, where a thread reads
only what it wrote, so there are no barriers.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgdn.pallas.common.conv_prefill import convolved, halved_taps, vector_size
from jgdn.pallas.common.launching import launch
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import THREADS, f32
from jgdn.pallas.delta_state import HISTORY, DeltaState
from jgdn.pallas.rows import DecodeRows
from jgdn.pallas.tree import predecessors


def conv_decode(qkvz: Array, weight: Array, state: DeltaState, rows: DecodeRows) -> tuple[Array, DeltaState]:
    channels, ring = weight.shape[1], state.window.shape[2]
    vector = min(vector_size(qkvz, weight), 2)  # a thread holds all of a row's tokens
    tile, width = vector * THREADS, rows.width
    layout = plgpu.Layout.WG_STRIDED((tile,), vec_size=vector)
    earlier = rows.tree and HISTORY + jnp.stack(predecessors(rows.tree.ancestors, HISTORY), axis=2)

    def body(x: Any, weight: Any, rows: Any, earlier: Any, layer: Any, windows: Any, out: Any, *staged: Any) -> None:
        row, columns = lax.axis_index("row"), pl.ds(lax.axis_index("columns") * tile, tile)
        slot, oldest, window = rows.slot[row], rows.position[row] + ring - HISTORY, windows.at[layer[0]]

        def load(ref: Any, *where: Any) -> Array:
            return plgpu.load(ref.at[*where, columns], layout=layout)

        @pl.when(slot >= 0)
        def _() -> None:
            halves, places = halved_taps(weight, load), [lax.rem(oldest + i, ring) for i in range(HISTORY + width)]
            new = [load(x, row * width + node) for node in range(width)]
            inputs = [f32(value) for value in (*(load(window, slot, place) for place in places[:HISTORY]), *new)]
            if earlier is not None:
                sources = [[earlier[row, node, tap] for tap in range(HISTORY)] for node in range(width)]
                for line, value in enumerate(inputs):
                    staged[0][line] = value
            for node in range(width):
                taps = inputs[node : node + HISTORY + 1]
                if earlier is not None:
                    taps[:HISTORY] = (plgpu.load(staged[0].at[line], layout=layout) for line in sources[node])
                (y,) = convolved(halves, taps, exact_in=layout)
                out[row * width + node, columns] = y.astype(out.dtype)
                window[slot, places[HISTORY + node], columns] = new[node]

    window = jax.new_ref(state.window)
    grid = {"row": len(rows.slot), "columns": channels // tile}
    out_type = jax.ShapeDtypeStruct((len(qkvz), channels), qkvz.dtype)
    scratch = [plgpu.SMEM((HISTORY + width, tile), jnp.float32)] if rows.tree else []
    kernel = launch("conv_decode", body, grid, out_type, scratch, brief=True)
    out = kernel(qkvz, weight, rows.replace(tree=None), earlier, state.layer, window)
    return out, state.replace(window=jax.freeze(window))
