"""Flash attention over a stream of pages: what the decode and prefill kernels share.

One warpgroup copies pages into a ring in shared memory. Each of the others holds a tile of 64 queries and folds the
pages into its running softmax. Scores are kept in units of log2, which is what the hardware exponentiates.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.sizes import BLOCK
from jgdn.pallas.hopper.cache_hint import read_once
from jgdn.pallas.hopper.mosaic import pl, plgpu
from jgdn.pallas.hopper.registers import swizzled, times_transposed
from jgdn.pallas.pages import Pages
from jgdn.pallas.portable.fp8_pages import LINES, widen_lines

PAGE = BLOCK
TILE = 64  # queries
HEAD = 256
FP8_STAGES = 3
NO_SCORE = -1e30  # below any score, yet finite: a query that has seen no key so far subtracts it from itself


def group_size(q: jax.Array, pages: Pages) -> int:
    """The number of query heads that share a KV head."""
    return q.shape[1] // (pages.heads * pages.head_dim)


def attention_needs(q: jax.Array, pages: Pages, *_: Any) -> dict[str, bool]:
    return {
        "bfloat16": q.dtype == jnp.bfloat16 and (pages.is_fp8 or pages.data.dtype == jnp.bfloat16),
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

    def tally(self, scores: jax.Array, lead: jax.Array, group: int) -> tuple[jax.Array, ...]:
        """The peak and the total with these scores, the factor by which `weighted` fades, and the scores' weights.

        Line i sees the keys up to `lead + i // group`.
        """
        keys = scores.shape[1]

        def hide_future(scores: jax.Array) -> jax.Array:
            line, key = (plgpu.broadcasted_iota(jnp.int32, scores.shape, i, layout=plgpu.Layout.WGMMA) for i in (0, 1))
            return jnp.where((key - lead) * group <= line, scores, -jnp.inf)

        scores = lax.cond(lead < keys - 1, hide_future, lambda scores: scores, scores)
        scale = HEAD**-0.5 * math.log2(math.e)
        peak = jnp.maximum(self.peak, scores.max(axis=1) * scale)
        fade = jnp.exp2(self.peak - peak)
        weights = jnp.exp2(scores * scale - across(peak, keys))
        return peak, self.total * fade + weights.sum(axis=1), fade, weights

    def weigh(self, scores: jax.Array, lead: jax.Array, group: int) -> tuple["Softmax", jax.Array]:
        """The state with these scores counted but their values not yet added, and the weights to add those by."""
        peak, total, fade, weights = self.tally(scores, lead, group)
        return Softmax(peak, total, self.weighted * across(fade, HEAD)), weights.astype(jnp.bfloat16)

    def output(self) -> jax.Array:
        return (self.weighted * across(1 / self.total, HEAD)).astype(jnp.bfloat16)


def clear_tail(values: Any, valid: jax.Array) -> None:
    """A bad key is dropped with its score. A bad value would poison the product even at a weight of zero."""
    layout = plgpu.Layout.SMEM_GMEM_COPY((16, HEAD), jnp.bfloat16, swizzle=128)

    @pl.loop(lax.div(valid, 16), values.shape[0] // 16)
    def _(i: jax.Array) -> None:
        rows = values.at[pl.ds(i * 16, 16)]
        keep = plgpu.broadcasted_iota(jnp.int32, (16, HEAD), 0, layout=layout) < valid - i * 16
        rows[...] = jnp.where(keep, plgpu.load(rows, layout=layout), 0)


class Ring(NamedTuple):
    """Pages in shared memory. A block numbers the pages that pass through from 0, and calls that number the step."""

    k: Any  # bf16[stages, PAGE, HEAD]
    v: Any
    k_full: Any  # barriers, one a stage
    v_full: Any
    k_free: Any
    v_free: Any
    tail: Any  # the barrier of a page of values that is not ready until its tail is cleared
    stored: Any = None  # u8[FP8_STAGES, 2, PAGE, HEAD]  FP8 pages arrive here, and are widened while the next one comes
    arrived: Any = None
    at_once: Any = None  # lines that are widened together, if not the usual few

    @classmethod
    def scratch(cls, readers: int, fp8: bool) -> "Ring":
        """Widened pages need only one stage, since no copy waits for them."""
        wide = 1 if fp8 else 2
        pages, full = operand(wide, PAGE, HEAD), plgpu.Barrier(num_barriers=wide)
        free = plgpu.Barrier(num_arrivals=readers, num_barriers=wide)
        if not fp8:
            return cls(pages, pages, full, full, free, free, plgpu.Barrier())
        stored, arrived = (
            swizzled((FP8_STAGES, 2, PAGE, HEAD), jnp.uint8),
            plgpu.Barrier(num_arrivals=2, num_barriers=FP8_STAGES),
        )
        return cls(pages, pages, full, full, free, free, None, stored, arrived)

    def with_all_registers(self) -> "Ring":
        """For a copying warpgroup that has given none away."""
        return self._replace(at_once=PAGE)

    def _widen(self, step: jax.Array) -> None:
        stage = lax.rem(step, FP8_STAGES)
        plgpu.barrier_wait(self.arrived.at[stage])
        for part, wide, full, free in ((0, self.k, self.k_full, self.k_free), (1, self.v, self.v_full, self.v_free)):
            pl.when(step >= 1)(partial(plgpu.barrier_wait, free.at[0]))
            widen_lines(self.stored.at[stage, part], wide.at[0], self.at_once or LINES)
            plgpu.commit_smem()
            plgpu.barrier_arrive(full.at[0])

    def load(
        self, step: jax.Array, layer: Any, page: jax.Array, head: jax.Array, valid: jax.Array, *, once: bool = False
    ) -> None:
        """Copy one head of a page of `layer` [P, 2, Hkv, PAGE, HEAD]; its positions from `valid` on may hold NaN.

        With `once` no other block is about to read it, so only what is valid is asked for, and the L2 cache drops it.
        """
        if self.stored is not None:
            stage, behind = lax.rem(step, FP8_STAGES), FP8_STAGES - 1
            for part in range(2):
                plgpu.copy_gmem_to_smem(layer.at[page, part, head], self.stored.at[stage, part], self.arrived.at[stage])
            pl.when(step >= behind)(lambda: self._widen(step - behind))
            return
        stages = self.k.shape[0]
        stage = lax.rem(step, stages)

        def copy(part: int, target: Any, barrier: Any, lines: int = PAGE) -> None:
            plgpu.copy_gmem_to_smem(layer.at[page, part, head, :lines], target.at[stage, :lines], barrier)
            if once:
                read_once()

        def copy_valid(part: int, target: Any, barrier: Any) -> None:
            if not once:
                return copy(part, target, barrier)
            copies = [partial(copy, part, target, barrier, lines) for lines in range(16, PAGE + 1, 16)]
            return lax.switch(lax.div(jnp.minimum(valid, PAGE) - 1, 16), copies)

        pl.when(step >= stages)(lambda: plgpu.barrier_wait(self.k_free.at[stage]))
        copy_valid(0, self.k, self.k_full.at[stage])
        pl.when(step >= stages)(lambda: plgpu.barrier_wait(self.v_free.at[stage]))

        def whole() -> None:
            copy(1, self.v, self.v_full.at[stage])

        def with_tail() -> None:
            copy_valid(1, self.v, self.tail)
            plgpu.barrier_wait(self.tail)
            clear_tail(self.v.at[stage], valid)
            plgpu.commit_smem()
            plgpu.barrier_arrive(self.v_full.at[stage])

        lax.cond(valid < PAGE, with_tail, whole)

    def drain(self, steps: jax.Array) -> None:
        """Wait for the readers of the last pages, so that no barrier is left with an arrival pending."""
        if self.stored is not None:
            pl.loop(jnp.maximum(steps - (FP8_STAGES - 1), 0), steps)(self._widen)

        @pl.loop(0, jnp.minimum(steps, self.k.shape[0]))
        def _(stage: jax.Array) -> None:
            plgpu.barrier_wait(self.k_free.at[stage])
            plgpu.barrier_wait(self.v_free.at[stage])

    def score(self, stage: Any, q: Any) -> jax.Array:
        plgpu.barrier_wait(self.k_full.at[stage])
        scores = times_transposed(q, self.k.at[stage])
        plgpu.barrier_arrive(self.k_free.at[stage])
        return scores

    def add_values(self, stage: Any, state: Softmax, weights: jax.Array) -> Softmax:
        plgpu.barrier_wait(self.v_full.at[stage])
        add = pl.run_state(lambda acc: plgpu.wgmma(acc, weights, self.v.at[stage]))
        weighted = add(plgpu.ACC.init(state.weighted))
        plgpu.barrier_arrive(self.v_free.at[stage])
        return state._replace(weighted=weighted)

    def attend(self, step: jax.Array, q: Any, state: Softmax, lead: jax.Array, group: int = 1) -> Softmax:
        """Fold a page into `state`. Line i of `q` [TILE, HEAD] sees the page's keys up to `lead + i // group`."""
        stage = lax.rem(step, self.k.shape[0])
        return self.add_values(stage, *state.weigh(self.score(stage, q), lead, group))
