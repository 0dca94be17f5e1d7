"""A ring of KV pages in shared memory, which a producer warpgroup fills by TMA and consumer warpgroups attend to.

Keys and values each have a `full` and a `free` barrier for every stage.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.pallas.common.dequantise import LINES, widen_lines
from jgdn.pallas.common.flash import HEAD, PAGE, Lines, Softmax, clear_tail
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import swizzled
from jgdn.pallas.hopper.cache_hint import read_once
from jgdn.pallas.hopper.group_mask import Hide, hide_nothing
from jgdn.pallas.hopper.wgmma import times_transposed

FP8_STAGES = 3


class PageRing(NamedTuple):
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
    def scratch(cls, consumers: int, fp8: bool) -> "PageRing":
        """Widened pages need only one stage, since no copy waits for them."""
        wide = 1 if fp8 else 2
        pages, full = swizzled((wide, PAGE, HEAD)), plgpu.Barrier(num_barriers=wide)
        free = plgpu.Barrier(num_arrivals=consumers, num_barriers=wide)
        if not fp8:
            return cls(pages, pages, full, full, free, free, plgpu.Barrier())
        stored = swizzled((FP8_STAGES, 2, PAGE, HEAD), jnp.uint8)
        arrived = plgpu.Barrier(num_arrivals=2, num_barriers=FP8_STAGES)
        return cls(pages, pages, full, full, free, free, None, stored, arrived)

    def with_all_registers(self) -> "PageRing":
        """For a producer warpgroup that has given none away."""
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
        """Loads one head of a page of `layer` [P, 2, Hkv, PAGE, HEAD]; its positions from `valid` on may hold NaN.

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
        """Waits for the consumers of the last pages, so that no barrier is left with an arrival pending."""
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

    def attend(
        self,
        step: jax.Array,
        q: Any,
        state: Softmax,
        query_offset: jax.Array,
        lines: Lines = 1,
        hide: Hide = hide_nothing,
    ) -> Softmax:
        """Adds a page to `state`, for the queries `q` [TILE, HEAD]. The mask is as for `Softmax.tally`."""
        stage = lax.rem(step, self.k.shape[0])
        return self.add_values(stage, *state.weigh(hide(self.score(stage, q)), query_offset, lines))
