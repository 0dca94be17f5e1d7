"""Causal depthwise conv1d with SiLU over packed documents, forward and backward.

Grid: (spans of 64 tokens, tiles of channels). One warpgroup, with no shared memory and no barriers. A thread walks down
a few channels with the last three tokens in its registers. The backward pass computes the convolution again, and
leaves each span's part of the weight's gradient.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgdn.common.sizes import BLOCK
from jgdn.pallas.common.conv_prefill import STRIDE, convolved, halved_taps, vector_size
from jgdn.pallas.common.launching import launch
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import THREADS, f32
from jgdn.pallas.delta_state import HISTORY

TAPS = HISTORY + 1
BACKWARD_STRIDE = 4  # it loads two arrays


class _Span(NamedTuple):
    first: Array
    columns: Any
    layout: Any

    def load(self, ref: Any) -> Array:
        return f32(plgpu.load(ref.at[self.columns], layout=self.layout))

    def tokens(self, ref: Any, start: Any, count: int) -> list[Array]:
        """One that lies beyond the array is the nearest within it."""
        return [self.load(ref.at[jnp.clip(start + index, 0, ref.shape[0] - 1)]) for index in range(count)]

    def zeros(self, count: int) -> list[Array]:
        return [plgpu.layout_cast(jnp.zeros(self.columns.size, jnp.float32), self.layout)] * count


def _in_document(taps: list[Array], position: Array) -> list[Array]:
    """With zeros for the taps that lie before the document's start."""
    return [*(jnp.where(position >= HISTORY - tap, x, 0.0) for tap, x in enumerate(taps[:-1])), taps[-1]]


def _launch(name: str, body: Callable[..., None], out_type: Any, x: Array, weight: Array, *others: Array) -> Any:
    vector = vector_size(x, weight)
    width = vector * THREADS

    def on_span(*refs: Any) -> None:
        first, columns = lax.axis_index("span") * BLOCK, pl.ds(lax.axis_index("columns") * width, width)
        body(_Span(first, columns, plgpu.Layout.WG_STRIDED((width,), vec_size=vector)), *refs)

    grid = {"span": len(x) // BLOCK, "columns": weight.shape[1] // width}
    return launch(name, on_span, grid, out_type)(x, weight, *others)


def convolve(x: Array, weight: Array, position: Array) -> Array:
    """The first C channels of x [T, _], by weight [TAPS, C]."""

    def body(span: _Span, x: Any, weight: Any, position: Any, out: Any) -> None:
        halves = halved_taps(weight, span.load)

        def advance(step: Array, recent: list[Array]) -> list[Array]:
            start = span.first + step * STRIDE
            recent, places = recent + span.tokens(x, start, STRIDE), [position[start + i] for i in range(STRIDE)]
            for index, place in enumerate(places):
                (y,) = convolved(halves, _in_document(recent[index : index + TAPS], place))
                out[start + index, span.columns] = y.astype(out.dtype)
            return recent[STRIDE:]

        lax.fori_loop(0, BLOCK // STRIDE, advance, span.tokens(x, span.first - HISTORY, HISTORY))

    out_type = jax.ShapeDtypeStruct((len(x), weight.shape[1]), x.dtype)
    return _launch("conv_sequences", body, out_type, x, weight, position)


def gradients(x: Array, weight: Array, position: Array, d_out: Array) -> tuple[Array, Array]:
    """Those of the convolved channels [T, C], and of the weight.

    A token's gradient is whole once the three after it have added theirs, so a span's walk runs three tokens ahead.
    """
    length = len(x)

    def body(span: _Span, x: Any, weight: Any, position: Any, d_out: Any, outputs: Any) -> None:
        (d_x, d_weight), taps = outputs, [span.load(weight.at[tap]) for tap in range(TAPS)]

        def walk(start: Array, count: int, carry: Any) -> tuple[list[Array], Any]:
            """The gradients that these tokens complete, and the carry."""
            recent, pending, sums = carry
            recent, pending = recent + span.tokens(x, start, count), pending + span.zeros(count)
            places = [position[jnp.minimum(start + index, length - 1)] for index in range(count)]
            for index, d_y in enumerate(span.tokens(d_out, start, count)):
                inputs = _in_document(recent[index : index + TAPS], places[index])
                y = sum(tap * value for tap, value in zip(taps, inputs, strict=True))
                sigmoid = 0.5 + 0.5 * jnp.tanh(0.5 * y)
                d_y = jnp.where(start + index < length, d_y * sigmoid * (1 + y * (1 - sigmoid)), 0.0)
                sums = [total + d_y * value for total, value in zip(sums, inputs, strict=True)]
                for tap, reaching in enumerate(_in_document([d_y] * TAPS, places[index])):
                    pending[index + tap] += taps[tap] * reaching
            return pending[:count], (recent[count:], pending[count:], sums)

        def advance(step: Array, carry: Any) -> Any:
            start = span.first + step * BACKWARD_STRIDE
            complete, carry = walk(start + HISTORY, BACKWARD_STRIDE, carry)
            for index, value in enumerate(complete):
                d_x[start + index, span.columns] = value.astype(d_x.dtype)
            return carry

        carry = span.tokens(x, span.first - HISTORY, HISTORY), span.zeros(HISTORY), span.zeros(TAPS)
        recent, pending, sums = walk(span.first, HISTORY, carry)[1]
        sums = [jnp.where(span.first == 0, total, 0.0) for total in sums]  # or the span before has counted these
        for tap, total in enumerate(lax.fori_loop(0, BLOCK // BACKWARD_STRIDE, advance, (recent, pending, sums))[2]):
            d_weight[lax.axis_index("span"), tap, span.columns] = total

    array = jax.ShapeDtypeStruct
    out_type = array(d_out.shape, x.dtype), array((length // BLOCK, *weight.shape), jnp.float32)
    d_x, d_weight = _launch("conv_gradients", body, out_type, x, weight, position, d_out)
    return d_x, d_weight.sum(axis=0)
