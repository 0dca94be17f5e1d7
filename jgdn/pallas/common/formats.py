"""For each format of weight: the arrays that a matmul streams, and how 64 of its rows are dequantised to bfloat16."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.sizes import GROUP
from jgdn.pallas.common import dequantise
from jgdn.pallas.common.mma import columns, left, left_layout, side_by_side
from jgdn.pallas.common.mosaic import plgpu
from jgdn.pallas.common.registers import f32, load, spread
from jgdn.pallas.grouped import E4M3, INT4, INT8, Code, Grouped
from jgdn.pallas.weights import FP8, BlockFP8, Dense, TwoBit


class Stream(NamedTuple):
    """Experts are folded into the first axis of every array."""

    values: Any  # [E * N, K / density]
    lines: tuple[Any, ...] = ()  # [E * K / group, N]  the scales, and any zeros
    blocks: Any = None  # f32[E * N / GROUP, K / GROUP]  the scales of block FP8
    factor: Any = None  # f32[E, N]  multiplies the rows of the result


class Format(NamedTuple):
    density: int  # weights in an element of `values`
    # (a tile of the values, its part of the lines or of the blocks) -> bf16[TILE, its columns], as a left operand
    widen: Callable[..., jax.Array]
    group: int = GROUP
    least_span: int = GROUP  # columns in a step


def stream_of(w: Any) -> tuple[Stream, Format]:
    def matrix(x: Any) -> Any:
        return None if x is None else x.reshape(-1, x.shape[-1])

    if isinstance(w, Dense):
        return Stream(matrix(w.w)), Format(1, left)
    if isinstance(w, BlockFP8):
        return Stream(matrix(w.w), blocks=matrix(w.scale)), Format(1, _block_fp8)
    if isinstance(w, TwoBit):
        return Stream(w.q, factor=w.scale[None]), Format(4, _two_bit, least_span=2 * GROUP)
    return Stream(matrix(w.q), tuple(map(matrix, scales_and_zeros(w))), factor=matrix(w.factor)), grouped_format(w)


def scales_and_zeros(w: Grouped) -> tuple[Any, ...]:
    return (w.scales,) if w.zeros is None else (w.scales, w.zeros)


def _bytes(tile: Any) -> jax.Array:
    return lax.bitcast_convert_type(load(tile, left_layout()), jnp.uint8).astype(jnp.uint16)


def _two_bit(tile: Any) -> jax.Array:
    """The four quarters side by side, each level too high by a half: 129.5 is no bfloat16."""
    words = _bytes(tile)
    return side_by_side(
        [dequantise.offset_integers(words, 2 * i, 2, left_layout()) - (dequantise.OFFSET + 1) for i in range(4)]
    )


def _block_fp8(tile: Any, scales: Any) -> jax.Array:
    levels = dequantise.floats(_bytes(tile), 0, E4M3, left_layout())
    groups = range(scales.shape[0])
    return side_by_side([columns(levels, i * GROUP, GROUP) * scales[i].astype(jnp.bfloat16) for i in groups])


def _levels(words: jax.Array, field: int, code: Code, zero: Any) -> jax.Array:
    """Less `zero`, i32[TILE] or an int. Integers up to 256 are exact in bfloat16."""
    layout = left_layout()

    def nibble(place: int, zero: Any) -> jax.Array:
        zero = zero + dequantise.OFFSET
        zero = zero if isinstance(zero, int) else spread(f32(zero).astype(jnp.bfloat16), words.shape, 0, layout)
        return dequantise.offset_integers(words, place, 4, layout) - zero

    if code == INT4:
        return nibble(4 * field, zero)
    if code == INT8:
        return nibble(8 * field + 4, zero >> 4) * 16 + nibble(8 * field, zero & 15)
    return dequantise.floats(words, code.bits * field, code, layout)


def _scale(stored: jax.Array) -> jax.Array:
    if stored.dtype != FP8:
        return f32(stored).astype(jnp.bfloat16)
    bits = lax.bitcast_convert_type(stored, jnp.uint8).astype(jnp.int32)  # NVFP4's, which have no sign
    normal = lax.bitcast_convert_type((bits << 20) + (120 << 23), jnp.float32)
    return jnp.minimum(normal, 2 * normal - 2.0**-6).astype(jnp.bfloat16)  # the second holds for subnormal ones


def grouped_format(w: Grouped) -> Format:
    """Without their scales, which may be None, its weights are widened to their levels less the zero."""
    code, group, density = w.code, w.group, 16 // w.code.bits
    part = GROUP // density  # columns that one field of a run's words holds

    def widened(tile: Any, scales: Any, zeros: Any = None) -> jax.Array:
        words, width, by_row, pieces = left(tile), min(group, part), left_layout().reduce(1), []
        for column in range(0, words.shape[1] * density, width):
            if column % group == 0:
                scale = None if scales is None else _scale(load(scales.at[column // group], by_row))
                zero = code.zero if zeros is None else load(zeros.at[column // group], by_row).astype(jnp.int32)
            run, within = divmod(column, GROUP)
            levels = _levels(columns(words, run * part + within % part, width), within // part, code, zero)
            pieces.append(levels if scale is None else levels * spread(scale, levels.shape, 0, left_layout()))
        return side_by_side(pieces)

    return Format(density, widened, group)


def scaled(y: jax.Array, factor: Any) -> jax.Array:
    """A result [TILE, tokens] times its rows' part of `factor`."""
    return y * spread(load(factor, plgpu.Layout.WGMMA.reduce(1)), y.shape, 0, plgpu.Layout.WGMMA)
