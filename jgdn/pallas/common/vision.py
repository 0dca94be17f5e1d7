"""What the two kernels for the vision tower's attention share: their needs, online softmax and padding."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jgdn.common.sizes import round_up
from jgdn.pallas.common import mma
from jgdn.pallas.common.mosaic import plgpu
from jgdn.pallas.common.registers import iota, per_row

PATCHES = 128  # the kernels take multiples of so many


def needs(q: jax.Array, *_: Any) -> dict[str, bool]:
    return {
        "bfloat16": q.dtype == jnp.bfloat16,
        "heads of at most 80": q.shape[2] <= 80,
        f"a multiple of {PATCHES} patches": len(q) % PATCHES == 0,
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
        fade, weights = jnp.exp2(self.peak - peak), jnp.exp2(scores * scale - per_row(peak, scores.shape[1]))
        total = self.total * fade + weights.sum(axis=1)
        return Softmax(peak, total, self.weighted * per_row(fade, self.weighted.shape[1])), weights.astype(jnp.bfloat16)

    def output(self) -> jax.Array:
        return (self.weighted * per_row(1 / self.total, self.weighted.shape[1])).astype(jnp.bfloat16)


def on_padded_heads(attend: Callable[..., jax.Array], *qkv: jax.Array) -> jax.Array:
    """A matmul is 16 deep, so heads of 72 get 8 zeros. `attend` takes them side by side, as [N, H * width]."""
    patches, heads, d = qkv[0].shape
    padded = (jnp.pad(x, ((0, 0), (0, 0), (0, round_up(d, 16) - d))).reshape(patches, -1) for x in qkv)
    return attend(*padded).reshape(patches, heads, -1)[..., :d]
