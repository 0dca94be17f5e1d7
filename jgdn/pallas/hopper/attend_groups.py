"""Attention over chosen groups, with the start of each prompt left to the dense kernel and a mask.

A gathered key serves one token, and a page that the dense kernel reads serves 64. So until a prompt is many times the
sparse budget, it is quicker to score every key and hide those that were not chosen.

The mask's grid: (tokens). One warpgroup sets the bits of a token's groups in shared memory, between two barriers.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.sizes import BLOCK, round_up
from jgdn.pallas.common import attend_groups as gathered
from jgdn.pallas.common.flash import PAGE
from jgdn.pallas.common.indexed import add_into
from jgdn.pallas.common.launching import launch
from jgdn.pallas.common.mma import synchronise
from jgdn.pallas.common.mosaic import plgpu
from jgdn.pallas.common.registers import THREADS, column_layout, iota, load
from jgdn.pallas.hopper.attention_prefill import GroupMask, masked_prefill
from jgdn.pallas.pages import Pages
from jgdn.pallas.rows import PrefillRows

MASKED_BUDGETS = 12  # up to so many times the budget, a prompt's tokens are masked


def attend_groups_needs(q: jax.Array, pages: Pages, *rest: Any, group_size: int) -> dict[str, bool]:
    *_, chosen, _, prefill = rest
    can_mask = group_size > 1 and chosen.shape[1] % THREADS == 0
    return gathered.attend_groups_needs(q, pages, group_size=group_size) | {
        f"a multiple of {THREADS} groups, of 2 tokens or more": prefill is None or can_mask
    }


def attend_groups(
    q: jax.Array,
    pages: Pages,
    tables: jax.Array,
    row: jax.Array,
    position: jax.Array,
    chosen: jax.Array,
    out: jax.Array,
    prefill: PrefillRows | None,
    *,
    group_size: int,
) -> jax.Array:
    if prefill is not None:
        page_count, last = (
            MASKED_BUDGETS * chosen.shape[1] * group_size // PAGE,
            position.reshape(-1, BLOCK).max(axis=1),
        )
        is_masked = (prefill.owner >= 0) & (last >= 0) & (last < page_count * PAGE)
        of_token, rows = jnp.repeat(is_masked, BLOCK), prefill.replace(owner=jnp.where(is_masked, prefill.owner, -1))
        words = _mask(jnp.where(of_token, position, -1), chosen, round_up(page_count, THREADS), group_size)
        out = masked_prefill(q, pages, tables, rows, GroupMask(words, group_size), out)
        position = jnp.where(of_token, -1, position)
    return gathered.attend_groups(q, pages, tables, row, position, chosen, out, None, group_size=group_size)


def _mask(position: jax.Array, chosen: jax.Array, page_count: int, size: int) -> jax.Array:
    """The words of a `GroupMask`. A token without a position has every bit."""
    layout, in_page = column_layout().reduce(0), PAGE // size

    def body(positions: Any, chosen: Any, out: Any, words: Any) -> None:
        token, page = lax.axis_index("token"), iota((page_count,), 0, layout)
        position = positions[token]

        def of_chosen() -> jax.Array:
            unfinished, groups = lax.div(position + 1, size), load(chosen.at[token], layout)
            words[...] = jnp.where(page == lax.div(unfinished, in_page), 1 << lax.rem(unfinished, in_page), 0 * page)
            synchronise()
            add_into(words, lax.div(groups, in_page), (0 * groups + 1) << lax.rem(groups, in_page), layout)
            synchronise()
            return load(words, layout)

        out[token] = lax.cond(position >= 0, of_chosen, lambda: 0 * page - 1)

    out_type, scratch = (
        jax.ShapeDtypeStruct((len(position), page_count), jnp.int32),
        plgpu.SMEM((page_count,), jnp.int32),
    )
    return launch("group_mask", body, {"token": len(position)}, out_type, [scratch], brief=True)(position, chosen)
