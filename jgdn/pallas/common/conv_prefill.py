"""Causal depthwise conv1d with SiLU, over prefill rows.

Grid: (spans of 32 tokens, tiles of channels). One warpgroup, with no shared memory and no barriers.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgdn.common.sizes import BLOCK
from jgdn.pallas.common.launching import launch
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import THREADS
from jgdn.pallas.common.rounding import fma
from jgdn.pallas.delta_state import DeltaState
from jgdn.pallas.rows import PrefillRows

SPAN, STRIDE = 32, 8  # the tokens that a thread walks down, and how many of them it loads at once


def conv_prefill_needs(qkvz: Array, weight: Array, state: DeltaState, *_: Any) -> dict[str, bool]:
    return {
        "bfloat16": qkvz.dtype == state.window.dtype == jnp.bfloat16,
        f"a multiple of {THREADS} channels": weight.shape[1] % THREADS == 0,
    }


def vector_size(qkvz: Array, weight: Array) -> int:
    """The channels of one thread."""
    return next(n for n in (4, 2, 1) if weight.shape[1] % (n * THREADS) == qkvz.shape[1] % n == 0)


def halved_taps(weight: Any, read: Callable[[Any], Array]) -> list[Array]:
    return [read(weight.at[tap]) * 0.5 for tap in range(weight.shape[0])]


def convolved(halves: list[Array], recent: list[Array], exact_in: Any = None) -> Iterator[Array]:
    """silu(y) = h + h·tanh(h) with h = y/2, which costs one special-function instruction and no division.

    Given the arrays' layout as `exact_in`, it rounds alike in every kernel.
    """

    def plus_product(total: Array, a: Array, b: Array) -> Array:
        return total + a * b if exact_in is None else fma(a, b, total, exact_in)

    for index in range(len(recent) - len(halves) + 1):
        h = halves[0] * recent[index]
        for tap in range(1, len(halves)):
            h = plus_product(h, halves[tap], recent[index + tap])
        yield plus_product(h, h, jnp.tanh(h))


def exact_conv_prefill(*arguments: Any) -> tuple[Array, DeltaState]:
    return conv_prefill(*arguments, exact=True)


def conv_prefill(
    qkvz: Array, weight: Array, state: DeltaState, rows: PrefillRows, *, exact: bool = False
) -> tuple[Array, DeltaState]:
    """Each thread keeps a few channels, with the last three tokens in its registers."""
    taps, channels = weight.shape
    history, ring = taps - 1, state.window.shape[2]
    vector = vector_size(qkvz, weight)
    width = vector * THREADS
    layout = plgpu.Layout.WG_STRIDED((width,), vec_size=vector)

    def body(x: Any, weight: Any, rows: Any, layer: Any, windows: Any, out: Any) -> None:
        first, columns = lax.axis_index("span") * SPAN, pl.ds(lax.axis_index("columns") * width, width)
        row, window = rows.owner[lax.div(first, BLOCK)], windows.at[layer[0]]

        def place(offset: Any) -> Array:
            """Where a window keeps the token so far from the row's first."""
            return lax.rem(rows.position[row] + offset + ring, ring)

        def load(ref: Any, *where: Any) -> Array:
            return plgpu.load(ref.at[*where, columns], layout=layout)

        def stored() -> list[Array]:
            origin = rows.source[row]
            return lax.cond(
                origin >= 0,
                lambda: [load(window, origin, place(index - history)) for index in range(history)],
                lambda: [plgpu.layout_cast(jnp.zeros(width, x.dtype), layout)] * history,
            )

        def write_windows(before: list[Array]) -> None:
            """Left to the threads that read the row's old window, since a new one may take its place."""
            blocks = lax.div(rows.length[row] + BLOCK - 1, BLOCK)

            @pl.loop(0, blocks + 1)
            def _(step: Array) -> None:
                block = lax.div(first, BLOCK) + jnp.minimum(step, blocks - 1)
                target = lax.select(step < blocks, rows.snapshot[block], rows.slot[row])

                @pl.when(target >= 0)
                def _() -> None:
                    done = jnp.minimum(rows.length[row], (step + 1) * BLOCK)
                    for index in range(history):
                        value = load(x, first + jnp.maximum(done - history + index, 0))
                        for old in range(index + 1, history):  # a row of one or two tokens keeps some of the old ones
                            value = jnp.where(done + index == old, before[old], value)
                        window[target, place(done - history + index), columns] = value

        @pl.when(row >= 0)
        def _() -> None:
            halves = halved_taps(weight, load)

            def advance(step: Array, recent: list[Array]) -> list[Array]:
                token = first + step * STRIDE
                recent = recent + [load(x, token + index).astype(jnp.float32) for index in range(STRIDE)]
                for index, y in enumerate(convolved(halves, recent, layout if exact else None)):
                    out[token + index, columns] = y.astype(out.dtype)
                return recent[STRIDE:]

            opens_row = first == rows.start[row]
            before = lax.cond(opens_row, stored, lambda: [load(x, first - history + index) for index in range(history)])
            lax.fori_loop(0, SPAN // STRIDE, advance, [value.astype(jnp.float32) for value in before])
            pl.when(opens_row)(lambda: write_windows(before))

    window = jax.new_ref(state.window)
    grid = {"span": len(qkvz) // SPAN, "columns": channels // width}
    out_type = jax.ShapeDtypeStruct((len(qkvz), channels), qkvz.dtype)
    out = launch("conv_prefill", body, grid, out_type)(qkvz, weight, rows, state.layer, window)
    return out, state.replace(window=jax.freeze(window))
