"""FlashAttention's online softmax, for a tile of 64 queries over the paged KV cache.

Scores are kept in units of log2, which is what the hardware exponentiates.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.sizes import BLOCK
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import per_row
from jgdn.pallas.pages import Pages

PAGE = BLOCK
TILE = 64  # queries
HEAD = 256
SCORE_SCALE = HEAD**-0.5 * math.log2(math.e)  # from q·k to a score
NO_SCORE = -1e30  # below any score, yet finite: a query that has seen no key so far subtracts it from itself
# The queries of a tile. For a chain, how many lines each token has. For a tree, i32[TILE]: the nodes that each sees.
Lines = int | jax.Array


def group_size(q: jax.Array, pages: Pages) -> int:
    """The number of query heads that share a KV head."""
    return q.shape[1] // (pages.heads * pages.head_dim)


def attention_needs(q: jax.Array, pages: Pages, *_: Any) -> dict[str, bool]:
    return {
        "bfloat16": q.dtype == jnp.bfloat16 and (pages.is_fp8 or pages.data.dtype == jnp.bfloat16),
        f"pages of {PAGE} and heads of {HEAD}": (pages.page_size, pages.head_dim) == (PAGE, HEAD),
        f"at most {TILE} query heads on a KV head": group_size(q, pages) <= TILE,
    }


def is_visible(node: jax.Array, visible: jax.Array) -> jax.Array:
    """Whether a query sees the key that lies `node` past its tree's root. Bit 0 is always set, and bit 31 never."""
    return (visible >> jnp.minimum(jnp.maximum(node, 0), 31)) & 1 == 1


class Softmax(NamedTuple):
    peak: jax.Array  # f32[TILE]  the highest score so far
    total: jax.Array  # f32[TILE]  the sum of the weights, 2 ** (score - peak)
    weighted: jax.Array  # f32[TILE, HEAD]  the sum of the values by those weights

    @classmethod
    def empty(cls) -> "Softmax":
        rows = plgpu.Layout.WGMMA.reduce(1)
        return cls(
            plgpu.layout_cast(jnp.full(TILE, NO_SCORE, jnp.float32), rows),
            plgpu.layout_cast(jnp.full(TILE, 1e-30, jnp.float32), rows),  # so that no keys give 0, not 0 / 0
            plgpu.layout_cast(jnp.zeros((TILE, HEAD), jnp.float32), plgpu.Layout.WGMMA),
        )

    def tally(self, scores: jax.Array, query_offset: jax.Array, lines: Lines) -> tuple[jax.Array, ...]:
        """The peak and the total with these scores, the factor by which `weighted` fades, and the scores' weights.

        Every line sees the keys up to `query_offset`, and `lines` says which later ones.
        """
        keys = scores.shape[1]

        def hide_future(scores: jax.Array) -> jax.Array:
            line, key = (plgpu.broadcasted_iota(jnp.int32, scores.shape, i, layout=plgpu.Layout.WGMMA) for i in (0, 1))
            if isinstance(lines, int):
                return jnp.where((key - query_offset) * lines <= line, scores, -jnp.inf)
            return jnp.where(is_visible(key - query_offset, per_row(lines, keys)), scores, -jnp.inf)

        scores = lax.cond(query_offset < keys - 1, hide_future, lambda scores: scores, scores)
        peak = jnp.maximum(self.peak, scores.max(axis=1) * SCORE_SCALE)
        fade = jnp.exp2(self.peak - peak)
        weights = jnp.exp2(scores * SCORE_SCALE - per_row(peak, keys))
        return peak, self.total * fade + weights.sum(axis=1), fade, weights

    def weigh(self, scores: jax.Array, query_offset: jax.Array, lines: Lines) -> tuple["Softmax", jax.Array]:
        """The state with these scores counted but their values not yet added, and the weights to add those by."""
        peak, total, fade, weights = self.tally(scores, query_offset, lines)
        return Softmax(peak, total, self.weighted * per_row(fade, HEAD)), weights.astype(jnp.bfloat16)

    def mass(self) -> jax.Array:
        """The log2 of the denominator."""
        return self.peak + jnp.log2(self.total)

    def output(self) -> jax.Array:
        return (self.weighted * per_row(1 / self.total, HEAD)).astype(jnp.bfloat16)


def clear_tail(values: Any, valid: jax.Array) -> None:
    """A bad key is dropped with its score. A bad value would poison the matmul even at a weight of zero."""
    layout = plgpu.Layout.SMEM_GMEM_COPY((16, HEAD), jnp.bfloat16, swizzle=128)

    @pl.loop(lax.div(valid, 16), values.shape[0] // 16)
    def _(i: jax.Array) -> None:
        rows = values.at[pl.ds(i * 16, 16)]
        keep = plgpu.broadcasted_iota(jnp.int32, (16, HEAD), 0, layout=layout) < valid - i * 16
        rows[...] = jnp.where(keep, plgpu.load(rows, layout=layout), 0)
