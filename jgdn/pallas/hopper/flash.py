"""Flash attention over a stream of pages: what the decode and prefill kernels share.

One warpgroup copies pages into a ring in shared memory. Each of the others holds a tile of 64 queries and folds the
pages into its running softmax. Scores are kept in units of log2, which is what the hardware exponentiates.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.pallas.hopper.mosaic import pl, plgpu
from jgdn.pallas.pages import Pages
from jgdn.pallas.sizes import BLOCK

PAGE = BLOCK
TILE = 64  # queries
HEAD = 256
NO_SCORE = -1e30  # below any score, yet finite: a query that has seen no key so far subtracts it from itself


def group_size(q: jax.Array, pages: Pages) -> int:
    """The number of query heads that share a KV head."""
    return q.shape[1] // (pages.heads * pages.head_dim)


def attention_needs(q: jax.Array, pages: Pages, *_: Any) -> dict[str, bool]:
    return {
        "bfloat16": q.dtype == pages.data.dtype == jnp.bfloat16,
        f"pages of {PAGE} and heads of {HEAD}": (pages.page_size, pages.head_dim) == (PAGE, HEAD),
        f"at most {TILE} query heads on a KV head": group_size(q, pages) <= TILE,
    }


def compiler_params() -> Any:
    """Lane semantics take each layout as written, which spares start-up the layout solver."""
    return plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane)


def operand(*shape: int) -> Any:
    """Shared memory as the tensor cores read it."""
    return plgpu.SMEM(shape, jnp.bfloat16, transforms=(plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)))


def across(x: jax.Array, columns: int) -> jax.Array:
    """One value a query [TILE] -> [TILE, columns]."""
    return plgpu.layout_cast(lax.broadcast_in_dim(x, (TILE, columns), [0]), plgpu.Layout.WGMMA)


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

    def output(self) -> jax.Array:
        return (self.weighted * across(1 / self.total, HEAD)).astype(jnp.bfloat16)


class Ring(NamedTuple):
    """Pages in shared memory. A block numbers the pages that pass through from 0, and calls that number the step."""

    k: Any  # bf16[stages, PAGE, HEAD]
    v: Any
    k_full: Any  # barriers, one a stage
    v_full: Any
    k_free: Any
    v_free: Any
    tail: Any  # the barrier of a page of values that is not ready until its tail is cleared

    @classmethod
    def scratch(cls, readers: int, stages: int = 2) -> "Ring":
        pages, full = operand(stages, PAGE, HEAD), plgpu.Barrier(num_barriers=stages)
        free = plgpu.Barrier(num_arrivals=readers, num_barriers=stages)
        return cls(pages, pages, full, full, free, free, plgpu.Barrier())

    def load(self, step: jax.Array, layer: Any, page: jax.Array, head: jax.Array, valid: jax.Array) -> None:
        """Copy one head of a page of `layer` [P, 2, Hkv, PAGE, HEAD]; its positions from `valid` on may hold NaN."""
        stages = self.k.shape[0]
        stage = lax.rem(step, stages)
        pl.when(step >= stages)(lambda: plgpu.barrier_wait(self.k_free.at[stage]))
        plgpu.copy_gmem_to_smem(layer.at[page, 0, head], self.k.at[stage], self.k_full.at[stage])
        pl.when(step >= stages)(lambda: plgpu.barrier_wait(self.v_free.at[stage]))

        def whole() -> None:
            plgpu.copy_gmem_to_smem(layer.at[page, 1, head], self.v.at[stage], self.v_full.at[stage])

        def partial() -> None:
            # A bad key is dropped with its score. A bad value would poison the product even at a weight of zero.
            plgpu.copy_gmem_to_smem(layer.at[page, 1, head], self.v.at[stage], self.tail)
            plgpu.barrier_wait(self.tail)
            layout = plgpu.Layout.SMEM_GMEM_COPY((16, HEAD), jnp.bfloat16, swizzle=128)

            @pl.loop(lax.div(valid, 16), PAGE // 16)
            def _(i: jax.Array) -> None:
                rows = self.v.at[stage, pl.ds(i * 16, 16)]
                keep = plgpu.broadcasted_iota(jnp.int32, (16, HEAD), 0, layout=layout) < valid - i * 16
                rows[...] = jnp.where(keep, plgpu.load(rows, layout=layout), 0)

            plgpu.commit_smem()
            plgpu.barrier_arrive(self.v_full.at[stage])

        lax.cond(valid < PAGE, partial, whole)

    def drain(self, steps: jax.Array) -> None:
        """Wait for the readers of the last pages, so that no barrier is left with an arrival pending."""

        @pl.loop(0, jnp.minimum(steps, self.k.shape[0]))
        def _(stage: jax.Array) -> None:
            plgpu.barrier_wait(self.k_free.at[stage])
            plgpu.barrier_wait(self.v_free.at[stage])

    def attend(self, step: jax.Array, q: Any, state: Softmax, lead: jax.Array, group: int = 1) -> Softmax:
        """Fold a page into `state`. Line i of `q` [TILE, HEAD] sees the page's keys up to `lead + i // group`."""
        stage = lax.rem(step, self.k.shape[0])

        def score(acc: Any) -> jax.Array:
            plgpu.wgmma(acc, q, self.k.at[stage].transpose((1, 0)))
            return acc[...]

        def hide_future(scores: jax.Array) -> jax.Array:
            line, key = (plgpu.broadcasted_iota(jnp.int32, scores.shape, i, layout=plgpu.Layout.WGMMA) for i in (0, 1))
            return jnp.where((key - lead) * group <= line, scores, -jnp.inf)

        plgpu.barrier_wait(self.k_full.at[stage])
        scores = pl.run_scoped(score, plgpu.ACC((TILE, PAGE), jnp.float32))
        plgpu.barrier_arrive(self.k_free.at[stage])
        scores = lax.cond(lead < PAGE - 1, hide_future, lambda scores: scores, scores)

        scale = HEAD**-0.5 * math.log2(math.e)
        peak = jnp.maximum(state.peak, scores.max(axis=1) * scale)
        fade = jnp.exp2(state.peak - peak)
        weights = jnp.exp2(scores * scale - across(peak, PAGE))
        total = state.total * fade + weights.sum(axis=1)
        faded, weights = state.weighted * across(fade, HEAD), weights.astype(jnp.bfloat16)

        plgpu.barrier_wait(self.v_full.at[stage])
        weighted = pl.run_state(lambda acc: plgpu.wgmma(acc, weights, self.v.at[stage]))(plgpu.ACC.init(faded))
        plgpu.barrier_arrive(self.v_free.at[stage])
        return Softmax(peak, total, weighted)
