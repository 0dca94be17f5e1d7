"""Flash attention within one image. A block takes a tile of one head's queries past all of that head's keys.

Hopper's kernel differs only in its copies and products. Scores are in units of log2, as the hardware takes them.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.pallas.hopper.mosaic import pl, plgpu
from jgdn.pallas.hopper.registers import iota, load, spread
from jgdn.pallas.portable import mma
from jgdn.pallas.portable.pipeline import compiler_params, pipeline, tiles
from jgdn.pallas.sizes import round_up

QUERIES, KEYS, STAGES = 128, 64, 3


class Hardware(NamedTuple):
    # (fold, carry, steps, k, v, head, width): folds fold(step, keys, values, carry) over a head's tiles.
    stream: Callable[..., Any]
    left_layout: Callable[[], Any]
    scores: Callable[[jax.Array, Any], jax.Array]  # queries keysᵀ
    plus_weighted: Callable[[jax.Array, jax.Array, Any], jax.Array]  # start + weights values


def needs(q: jax.Array, *_: Any) -> dict[str, bool]:
    return {
        "bfloat16": q.dtype == jnp.bfloat16,
        "heads of at most 80": q.shape[2] <= 80,
        f"a multiple of {QUERIES} patches": len(q) % QUERIES == 0,
    }


def vision_attention(q: jax.Array, k: jax.Array, v: jax.Array, length: jax.Array) -> jax.Array:
    hardware = Hardware(
        _stream,
        mma.left_layout,
        scores=lambda queries, keys: mma.times(queries, keys, transposed=True),
        plus_weighted=lambda start, weights, values: mma.plus_product(start, mma.as_left(weights), values),
    )
    return attend(hardware, q, k, v, length)


def _stream(fold: Callable[..., Any], carry: Any, steps: Any, k: Any, v: Any, head: Any, width: int) -> Any:
    def through(ring: Any) -> Any:
        def copies(step: Any, stage: Any) -> list[tuple[Any, Any]]:
            tile = pl.ds(step * KEYS, KEYS), pl.ds(head * width, width)
            return [(k.at[tile], ring.at[stage, 0]), (v.at[tile], ring.at[stage, 1])]

        def use(step: Any, stage: Any, carry: Any) -> Any:
            return fold(step, ring.at[stage, 0], ring.at[stage, 1], carry)

        return pipeline(steps, STAGES, copies, use, carry, copies_a_step=2)

    return pl.run_scoped(through, tiles(STAGES, 2, KEYS, width))


def attend(hardware: Hardware, q: jax.Array, k: jax.Array, v: jax.Array, length: jax.Array) -> jax.Array:
    patches, heads, d = q.shape
    width, scale = round_up(d, 16), d**-0.5 * math.log2(math.e)  # a product is 16 deep, so heads of 72 get 8 zeros
    layout = plgpu.Layout.WGMMA

    def across(x: jax.Array, columns: int) -> jax.Array:
        return spread(x, (QUERIES, columns), 0, layout)

    def body(q: Any, k: Any, v: Any, length: Any, out: Any) -> None:
        head, first, real = lax.axis_index("head"), lax.axis_index("tile") * QUERIES, length[0]
        mine = pl.ds(first, QUERIES), pl.ds(head * width, width)
        queries = load(q.at[mine], hardware.left_layout())

        def fold(step: Any, keys: Any, values: Any, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            (peak, total, weighted), rest = state, real - step * KEYS

            def hide_padding(scores: jax.Array) -> jax.Array:
                return jnp.where(iota(scores.shape, 1, layout) < rest, scores, -jnp.inf)

            scores = lax.cond(rest < KEYS, hide_padding, lambda scores: scores, hardware.scores(queries, keys))
            new_peak = jnp.maximum(peak, scores.max(axis=1) * scale)  # finite: every step has a real key
            fade, weights = jnp.exp2(peak - new_peak), jnp.exp2(scores * scale - across(new_peak, KEYS))
            total = total * fade + weights.sum(axis=1)
            weighted = hardware.plus_weighted(weighted * across(fade, width), weights.astype(jnp.bfloat16), values)
            return new_peak, total, weighted

        peak, total = (plgpu.layout_cast(jnp.full(QUERIES, x, jnp.float32), layout.reduce(1)) for x in (-jnp.inf, 0))
        steps = jnp.where(first < real, lax.div(real + KEYS - 1, KEYS), 1)  # padding needs only a finite result
        _, total, weighted = hardware.stream(fold, (peak, total, mma.zeros(QUERIES, width)), steps, k, v, head, width)
        out[mine] = (weighted * across(1 / total, width)).astype(jnp.bfloat16)

    padded = (jnp.pad(x, ((0, 0), (0, 0), (0, width - d))).reshape(patches, -1) for x in (q, k, v))
    o = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((patches, heads * width), q.dtype),
        grid=(heads, patches // QUERIES),
        grid_names=("head", "tile"),
        kernel_name="vision_attention",
        compiler_params=compiler_params(),
    )(*padded, length)
    return o.reshape(patches, heads, width)[..., :d]
