"""For each format of weight: the matrix that a product streams, and how 64 of its rows become bfloat16."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.pallas.grouped import E4M3, INT4, INT8, Code, Grouped
from jgdn.pallas.hopper.mosaic import pl
from jgdn.pallas.hopper.registers import TILE, f32, load, spread
from jgdn.pallas.portable import widen
from jgdn.pallas.portable.mma import columns, left, left_layout, side_by_side
from jgdn.pallas.sizes import GROUP
from jgdn.pallas.weights import FP8, BlockFP8, Dense, TwoBit


class Stream(NamedTuple):
    """Experts are folded into the first axis of every array."""

    values: Any  # [E * N, K / density]
    small: Any = None  # what else a step needs, which goes straight to registers
    factor: Any = None  # f32[E, N]  multiplies the rows of the result


class Format(NamedTuple):
    density: int  # weights in an element of `values`
    # (its tile in shared memory, what `fetch` gave) -> bf16[TILE, the step's columns], as a left operand
    widen: Callable[[Any, Any], jax.Array]
    # (small, the expert, its first row, the step, the step's columns) -> values in registers
    fetch: Callable[..., Any] = lambda *_: ()
    least_span: int = GROUP  # columns in a step


def stream_of(w: Any) -> tuple[Stream, Format]:
    def matrix(x: Any) -> Any:
        return None if x is None else x.reshape(-1, x.shape[-1])

    if isinstance(w, Dense):
        return Stream(matrix(w.w)), Format(1, lambda tile, _: left(tile))
    if isinstance(w, BlockFP8):
        return Stream(matrix(w.w), matrix(w.scale)), _block_fp8(w.shape[-2])
    if isinstance(w, TwoBit):
        return Stream(w.q, factor=w.scale[None]), Format(4, _two_bit, least_span=2 * GROUP)
    return Stream(matrix(w.q), (matrix(w.scales), matrix(w.zeros)), matrix(w.factor)), _grouped(w)


def _bytes(tile: Any) -> jax.Array:
    return lax.bitcast_convert_type(load(tile, left_layout()), jnp.uint8).astype(jnp.uint16)


def _two_bit(tile: Any, _: Any) -> jax.Array:
    """The four quarters side by side, each level too high by a half: 129.5 is no bfloat16."""
    words = _bytes(tile)
    return side_by_side([widen.offset_integers(words, 2 * i, 2, left_layout()) - (widen.OFFSET + 1) for i in range(4)])


def _block_fp8(rows: int) -> Format:
    def fetch(scales: Any, expert: Any, row: Any, step: Any, span: int) -> list[jax.Array]:
        return [scales[lax.div(expert * rows + row, GROUP), step * (span // GROUP) + i] for i in range(span // GROUP)]

    def widened(tile: Any, scales: list[jax.Array]) -> jax.Array:
        levels = widen.floats(_bytes(tile), 0, E4M3, left_layout())
        return side_by_side([columns(levels, i * GROUP, GROUP) * s.astype(jnp.bfloat16) for i, s in enumerate(scales)])

    return Format(1, widened, fetch)


def _levels(words: jax.Array, field: int, code: Code, zero: Any) -> jax.Array:
    """Less `zero`, i32[TILE] or an int. Integers up to 256 are exact in bfloat16."""
    layout = left_layout()

    def nibble(place: int, zero: Any) -> jax.Array:
        zero = zero + widen.OFFSET
        zero = zero if isinstance(zero, int) else spread(f32(zero).astype(jnp.bfloat16), words.shape, 0, layout)
        return widen.offset_integers(words, place, 4, layout) - zero

    if code == INT4:
        return nibble(4 * field, zero)
    if code == INT8:
        return nibble(8 * field + 4, zero >> 4) * 16 + nibble(8 * field, zero & 15)
    return widen.floats(words, code.bits * field, code, layout)


def _scale(stored: jax.Array) -> jax.Array:
    if stored.dtype != FP8:
        return f32(stored).astype(jnp.bfloat16)
    bits = lax.bitcast_convert_type(stored, jnp.uint8).astype(jnp.int32)  # NVFP4's, which have no sign
    normal = lax.bitcast_convert_type((bits << 20) + (120 << 23), jnp.float32)
    return jnp.minimum(normal, 2 * normal - 2.0**-6).astype(jnp.bfloat16)  # the second holds for subnormal ones


def _grouped(w: Grouped) -> Format:
    code, group, groups, density = w.code, w.group, w.scales.shape[-2], 16 // w.code.bits
    part = GROUP // density  # columns that one field of a run's words holds

    def fetch(small: Any, expert: Any, row: Any, step: Any, span: int) -> Any:
        first, by_row = expert * groups + step * (span // group), left_layout().reduce(1)
        lines = [(first + i, pl.ds(row, TILE)) for i in range(span // group)]
        return [[None if ref is None else load(ref.at[line], by_row) for ref in small] for line in lines]

    def widened(tile: Any, small: Any) -> jax.Array:
        words, width, pieces = left(tile), min(group, part), []
        small = [(_scale(scale), code.zero if zero is None else zero.astype(jnp.int32)) for scale, zero in small]
        for column in range(0, words.shape[1] * density, width):
            (scale, zero), (run, within) = small[column // group], divmod(column, GROUP)
            own = columns(words, run * part + within % part, width)
            pieces.append(_levels(own, within // part, code, zero) * spread(scale, own.shape, 0, left_layout()))
        return side_by_side(pieces)

    return Format(density, widened, fetch)
