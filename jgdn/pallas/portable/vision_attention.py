"""Flash attention within one image. A block takes a tile of one head's queries past all of that head's keys."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.sizes import round_up
from jgdn.pallas.hopper.mosaic import pl, plgpu
from jgdn.pallas.hopper.registers import iota, launch, load, spread
from jgdn.pallas.portable import mma
from jgdn.pallas.portable.pipeline import Copy, pipeline, tiles

QUERIES, KEYS, STAGES = 128, 64, 3


def needs(q: jax.Array, *_: Any) -> dict[str, bool]:
    return {
        "bfloat16": q.dtype == jnp.bfloat16,
        "heads of at most 80": q.shape[2] <= 80,
        f"a multiple of {QUERIES} patches": len(q) % QUERIES == 0,
    }


class Softmax(NamedTuple):
    """Scores are in units of log2, as the hardware takes them."""

    peak: jax.Array  # f32[queries]
    total: jax.Array
    weighted: jax.Array  # f32[queries, width]

    @classmethod
    def empty(cls, queries: int, width: int) -> "Softmax":
        by_query = plgpu.Layout.WGMMA.reduce(1)
        peak, total = (plgpu.layout_cast(jnp.full(queries, x, jnp.float32), by_query) for x in (-jnp.inf, 0))
        return cls(peak, total, mma.zeros(queries, width))

    def weigh(self, scores: jax.Array, d: int, real: Any = None) -> tuple["Softmax", jax.Array]:
        """As in `flash`. With `real`, only so many of the keys count, and at least one."""
        if real is not None:
            scores = jnp.where(iota(scores.shape, 1, plgpu.Layout.WGMMA) < real, scores, -jnp.inf)
        scale = d**-0.5 * math.log2(math.e)
        peak = jnp.maximum(self.peak, scores.max(axis=1) * scale)
        fade, weights = jnp.exp2(self.peak - peak), jnp.exp2(scores * scale - _across(peak, scores))
        state = Softmax(peak, self.total * fade + weights.sum(axis=1), self.weighted * _across(fade, self.weighted))
        return state, weights.astype(jnp.bfloat16)

    def output(self) -> jax.Array:
        return (self.weighted * _across(1 / self.total, self.weighted)).astype(jnp.bfloat16)


def _across(x: jax.Array, like: jax.Array) -> jax.Array:
    return spread(x, like.shape, 0, plgpu.Layout.WGMMA)


def on_padded_heads(attend: Callable[..., jax.Array], *qkv: jax.Array) -> jax.Array:
    """A product is 16 deep, so heads of 72 get 8 zeros. `attend` takes them side by side, as [N, H * width]."""
    patches, heads, d = qkv[0].shape
    padded = (jnp.pad(x, ((0, 0), (0, 0), (0, round_up(d, 16) - d))).reshape(patches, -1) for x in qkv)
    return attend(*padded).reshape(patches, heads, -1)[..., :d]


def vision_attention(q: jax.Array, k: jax.Array, v: jax.Array, length: jax.Array) -> jax.Array:
    return on_padded_heads(partial(_attend, q.shape[1], q.shape[2], length), q, k, v)


def _attend(heads: int, d: int, length: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    width = q.shape[1] // heads

    def body(q: Any, k: Any, v: Any, length: Any, out: Any, ring: Any) -> None:
        head, first, real = pl.ds(lax.axis_index("head") * width, width), lax.axis_index("tile") * QUERIES, length[0]
        queries = load(q.at[pl.ds(first, QUERIES), head], mma.left_layout())

        def copies(step: Any, stage: Any) -> list[Copy]:
            return [(x.at[pl.ds(step * KEYS, KEYS), head], ring.at[stage, part]) for part, x in enumerate((k, v))]

        def fold(step: Any, stage: Any, state: Softmax) -> Softmax:
            scores = mma.times(queries, ring.at[stage, 0], transposed=True)
            state, weights = state.weigh(scores, d, real - step * KEYS)
            return state._replace(weighted=mma.plus_product(state.weighted, mma.as_left(weights), ring.at[stage, 1]))

        steps = jnp.where(first < real, lax.div(real + KEYS - 1, KEYS), 1)  # padding needs only a finite result
        state = pipeline(steps, STAGES, copies, fold, Softmax.empty(QUERIES, width), copies_a_step=2)
        out[pl.ds(first, QUERIES), head] = state.output()

    grid, out_type = {"head": heads, "tile": len(q) // QUERIES}, jax.ShapeDtypeStruct(q.shape, q.dtype)
    return launch("portable_vision_attention", body, grid, out_type, [tiles(STAGES, 2, KEYS, width)])(q, k, v, length)
