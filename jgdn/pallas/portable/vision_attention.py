"""FlashAttention-2 within one image, with no causal mask.

Grid: (heads, tiles of 128 queries). One warpgroup, with its queries in registers. Shared memory: three stages of keys
and values, filled by `cp.async`. Each wait for a stage is the only barrier.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.pallas.common import mma
from jgdn.pallas.common.launching import launch
from jgdn.pallas.common.mosaic import pl
from jgdn.pallas.common.registers import copy_tiles, load
from jgdn.pallas.common.vision import PATCHES, Softmax, on_padded_heads
from jgdn.pallas.portable.pipeline import Copy, pipeline

QUERIES, KEYS, STAGES = PATCHES, 64, 3


def vision_attention(q: jax.Array, k: jax.Array, v: jax.Array, length: jax.Array) -> jax.Array:
    return on_padded_heads(partial(_attend, q.shape[1], q.shape[2], length), q, k, v)


def _attend(heads: int, d: int, length: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    width = q.shape[1] // heads

    def body(q: Any, k: Any, v: Any, length: Any, out: Any, ring: Any) -> None:
        head, first, real = pl.ds(lax.axis_index("head") * width, width), lax.axis_index("tile") * QUERIES, length[0]
        queries = load(q.at[pl.ds(first, QUERIES), head], mma.left_layout())

        def copies(step: Any, stage: Any) -> list[Copy]:
            return [(x.at[pl.ds(step * KEYS, KEYS), head], ring.at[stage, part]) for part, x in enumerate((k, v))]

        def add_keys(step: Any, stage: Any, state: Softmax) -> Softmax:
            scores = mma.times(queries, ring.at[stage, 0], transposed=True)
            state, weights = state.weigh(scores, d, real - step * KEYS)
            return state._replace(weighted=mma.plus_matmul(state.weighted, mma.as_left(weights), ring.at[stage, 1]))

        steps = jnp.where(first < real, lax.div(real + KEYS - 1, KEYS), 1)  # padding needs only a finite result
        state = pipeline(steps, STAGES, copies, add_keys, Softmax.empty(QUERIES, width), copies_a_step=2)
        out[pl.ds(first, QUERIES), head] = state.output()

    grid, out_type = {"head": heads, "tile": len(q) // QUERIES}, jax.ShapeDtypeStruct(q.shape, q.dtype)
    return launch("portable_vision_attention", body, grid, out_type, [copy_tiles(STAGES, 2, KEYS, width)])(
        q, k, v, length
    )
