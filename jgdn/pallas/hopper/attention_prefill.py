"""Warp-specialised causal attention, as in FlashAttention-3, for prefill chunks that are already in the cache.

Grid: (blocks of 64 tokens, pairs of query heads on one KV head). Warpgroup 2, the producer, loads pages. Warpgroups 0
and 1 each attend for one head. Shared memory: a `PageRing`, and each consumer's queries with a barrier for their
arrival.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.sizes import BLOCK
from jgdn.pallas.common import flash, launching
from jgdn.pallas.common.fixed_splits import NEAR, Merged
from jgdn.pallas.common.flash import HEAD, PAGE, TILE
from jgdn.pallas.common.launching import compiler_params
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import iota, swizzled
from jgdn.pallas.hopper.group_mask import GroupMask, Hide, hide_nothing
from jgdn.pallas.hopper.page_ring import PageRing
from jgdn.pallas.hopper.wgmma import scale_rows
from jgdn.pallas.pages import Pages
from jgdn.pallas.rows import PrefillRows


def _unmasked(_page: Any) -> Hide:
    return hide_nothing


def _attend_in_turn(
    ring: PageRing, steps: jax.Array, q: Any, first: jax.Array, mask: Callable[[Any], Hide] = _unmasked
) -> flash.Softmax:
    def add_keys(i: jax.Array, state: flash.Softmax) -> flash.Softmax:
        return ring.attend(i, q, state, first - i * PAGE, hide=mask(i))

    return lax.fori_loop(0, steps, add_keys, flash.Softmax.empty())


def _attend_overlapped(
    ring: PageRing, steps: jax.Array, q: Any, first: jax.Array, mask: Callable[[Any], Hide] = _unmasked
) -> flash.Softmax:
    """The same bits, but a softmax runs while the tensor cores add the last page's values. It needs two stages."""
    scores, empty = mask(0)(ring.score(0, q)), flash.Softmax.empty()
    peak, total, _, weights = empty.tally(scores, first, 1)

    def add_keys(i: jax.Array, carry: tuple[flash.Softmax, jax.Array]) -> tuple[flash.Softmax, jax.Array]:
        (state, last_weights), now, last, hide = carry, lax.rem(i, 2), lax.rem(i - 1, 2), mask(i)

        def matmuls(scores: Any, weighted: Any) -> tuple[jax.Array, ...]:
            weighted[...] = state.weighted
            plgpu.wgmma(scores, q, ring.k.at[now].transpose((1, 0)))
            plgpu.wgmma(weighted, last_weights, ring.v.at[last])
            scores = plgpu.wgmma_accumulator_load(scores, wait_n=1)
            plgpu.barrier_arrive(ring.k_free.at[now])
            peak, total, fade, weights = state.tally(hide(scores), first - i * PAGE, 1)
            return peak, total, fade, weights.astype(jnp.bfloat16), weighted[...]

        plgpu.barrier_wait(ring.k_full.at[now])
        plgpu.barrier_wait(ring.v_full.at[last])
        peak, total, fade, weights, weighted = pl.run_scoped(matmuls, plgpu.ACC((TILE, PAGE)), plgpu.ACC((TILE, HEAD)))
        plgpu.barrier_arrive(ring.v_free.at[last])
        return flash.Softmax(peak, total, scale_rows(weighted, fade)), weights

    start = flash.Softmax(peak, total, empty.weighted), weights.astype(jnp.bfloat16)
    state, weights = lax.fori_loop(1, steps, add_keys, start)
    return ring.add_values(lax.rem(steps - 1, 2), state, weights)


def attention_prefill(q: jax.Array, pages: Pages, tables: jax.Array, rows: PrefillRows, out: jax.Array) -> jax.Array:
    _launch(q, pages, tables, rows, result := jax.new_ref(out))
    return jax.freeze(result)


def masked_prefill(
    q: jax.Array, pages: Pages, tables: jax.Array, rows: PrefillRows, mask: GroupMask, out: jax.Array
) -> jax.Array:
    _launch(q, pages, tables, rows, result := jax.new_ref(out), mask=mask)
    return jax.freeze(result)


def far_prefill(q: jax.Array, pages: Pages, tables: jax.Array, rows: PrefillRows) -> Merged:
    """Only the far keys, over the splits of `common/fixed_splits.py`."""
    return _launch(q, pages, tables, rows.replace(position=rows.position - NEAR), out_type=[Merged.like(q)])[0]


def _launch(
    q: jax.Array,
    pages: Pages,
    tables: jax.Array,
    rows: PrefillRows,
    *result: Any,
    out_type: Any = (),
    mask: GroupMask | None = None,
) -> Any:
    group = flash.group_size(q, pages)
    blocks, pairs = q.shape[0] // BLOCK, pl.cdiv(group, 2)
    attend = _attend_in_turn if pages.is_fp8 else _attend_overlapped
    producer_registers, consumer_registers = (40, 232) if pages.is_fp8 else (24, 240)

    def body(*refs: Any) -> None:
        q, pages, tables, start, lengths, position, owner, mask, out, ring, tiles, loaded = refs
        block = blocks - 1 - lax.axis_index("block")  # a row's later blocks see more keys, so they go first
        kv_head, pair = lax.div(lax.axis_index("pair"), pairs), lax.rem(lax.axis_index("pair"), pairs)
        warpgroup = lax.axis_index("warpgroup")
        row, layer = owner[block], pages.data.at[pages.layer[0]]

        @pl.when(row >= 0)
        def _() -> None:
            first = position[row] + block * BLOCK - start[row]  # the position of the block's first query
            length = position[row] + lengths[row]
            steps = lax.div(jnp.minimum(first + BLOCK, length) + PAGE - 1, PAGE)

            def producer() -> None:
                plgpu.set_max_registers(producer_registers, action="decrease")
                pl.loop(0, steps)(lambda i: ring.load(i, layer, tables[row, i], kv_head, length - i * PAGE))
                ring.drain(steps)

            def consumer() -> None:
                plgpu.set_max_registers(consumer_registers, action="increase")
                member = 2 * pair + warpgroup  # an odd group's last pair works one head twice and stores it once
                head = kv_head * group + jnp.minimum(member, group - 1)
                mine, tile = (pl.ds(block * BLOCK, BLOCK), pl.ds(head * HEAD, HEAD)), tiles.at[warpgroup]
                plgpu.copy_gmem_to_smem(q.at[mine], tile, loaded.at[warpgroup])
                plgpu.barrier_wait(loaded.at[warpgroup])
                if isinstance(out, Merged):  # a split starts at stage 0, so its steps may count from there
                    return out.fill(
                        block, head, member < group, steps, lambda i, end: attend(ring, end - i, tile, first - i * PAGE)
                    )

                def masked(page: Any) -> Hide:
                    return mask.for_page(block * BLOCK + iota((BLOCK,), 0, plgpu.Layout.WGMMA.reduce(1)), page)

                state = attend(ring, steps, tile, first, masked if mask else _unmasked)

                @pl.when(member < group)
                def _() -> None:
                    tile[...] = state.output()
                    plgpu.commit_smem()
                    plgpu.copy_smem_to_gmem(tile, out.at[mine])
                    plgpu.wait_smem_to_gmem(0)

            lax.cond(warpgroup < 2, consumer, producer)

    return launching.kernel(
        body,
        out_type=out_type,
        scratch_types=(
            PageRing.scratch(consumers=2, fp8=pages.is_fp8),
            swizzled((2, BLOCK, HEAD)),
            plgpu.Barrier(num_barriers=2),
        ),
        grid=(blocks, pages.heads * pairs),
        grid_names=("block", "pair"),
        num_threads=3,
        thread_name="warpgroup",
        kernel_name="attention_prefill",
        compiler_params=compiler_params(),
    )(q, pages, tables, rows.start, rows.length, rows.position, rows.owner, mask, *result)
