"""A conditional gather and scatter in place. Most steps move few lines or none, so most blocks end at once.

Grid: (rows, layers). One warpgroup, with no shared memory or barriers: a thread has the same columns in every move.
"""

from typing import Any

import jax
from jax import lax

from jgdn.pallas.common import launching
from jgdn.pallas.common.mosaic import pl
from jgdn.pallas.common.registers import THREADS, column_layout, load


def move_lines_needs(data: Any, *_: Any) -> dict[str, bool]:
    return {f"lines of a multiple of {THREADS}": data.shape[4] % THREADS == 0}


def move_lines(data: jax.Array, source: jax.Array, target: jax.Array) -> jax.Array:
    (layers, _, _, lines, width), (rows, moves) = data.shape, target.shape
    each = 1 if width % (2 * THREADS) else 2

    def body(source: Any, target: Any, data: Any) -> None:
        row, layer = lax.axis_index("row"), lax.axis_index("layer")

        def line(place: jax.Array) -> Any:
            return data.at[layer, lax.div(place, lines), :, lax.rem(place, lines)]

        @pl.loop(0, moves)
        def _(move: jax.Array) -> None:
            here, there = source[row, move], target[row, move]

            @pl.when(there >= 0)
            def _() -> None:
                line(there)[...] = load(line(here), column_layout(each))

    updated = jax.new_ref(data)
    launching.kernel(
        body,
        grid=(rows, layers),
        grid_names=("row", "layer"),
        kernel_name="move_lines",
        compiler_params=launching.explicit_params(),
    )(source, target, updated)
    return jax.freeze(updated)
