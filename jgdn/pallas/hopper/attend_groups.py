"""Attention over chosen groups, with short contexts left to the dense kernels and a mask.

A gathered key serves one token, and a page that a dense kernel reads serves a block of a prompt or a row's drafts. So
until a context is several times the sparse budget, it is quicker to score every key and hide those not chosen. Later,
a few neighbouring tokens of a prompt gather the union of their groups.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jgdn.common.sizes import BLOCK, round_up
from jgdn.pallas.common import attend_groups as gathered
from jgdn.pallas.common.flash import PAGE
from jgdn.pallas.common.registers import THREADS
from jgdn.pallas.hopper.attend_union import attend_union, can_unite
from jgdn.pallas.hopper.attention_decode import attention_decode
from jgdn.pallas.hopper.attention_prefill import masked_prefill
from jgdn.pallas.hopper.group_mask import GroupMask
from jgdn.pallas.hopper.group_union import RUN, Union
from jgdn.pallas.pages import Pages
from jgdn.pallas.rows import DecodeRows, PrefillRows

PREFILL_BUDGETS = 7  # up to so many times the budget, a prompt's tokens are masked
ALONE_BUDGETS = 12  # or so many, if each would gather alone
DECODE_BUDGETS = 4  # and a decode row's
LEAST_WIDTH, LEAST_TOKENS = 4, 48  # of a row and of all rows. With fewer, the further launches cost more than they save


def masks_decode(rows: DecodeRows | None) -> bool:
    return rows is not None and rows.width >= LEAST_WIDTH and len(rows.slot) * rows.width >= LEAST_TOKENS


def attend_groups_needs(q: jax.Array, pages: Pages, *rest: Any, group_size: int) -> dict[str, bool]:
    *_, chosen, _, decode, prefill = rest
    can_mask, masks = group_size > 1 and chosen.shape[1] % THREADS == 0, prefill is not None or masks_decode(decode)
    return gathered.attend_groups_needs(q, pages, group_size=group_size) | {
        f"a multiple of {THREADS} groups, of 2 tokens or more": can_mask or not masks
    }


def attend_groups(
    q: jax.Array,
    pages: Pages,
    tables: jax.Array,
    row: jax.Array,
    position: jax.Array,
    chosen: jax.Array,
    out: jax.Array,
    decode: DecodeRows | None,
    prefill: PrefillRows | None,
    *,
    group_size: int,
) -> jax.Array:
    def short_runs(length: int, is_live: jax.Array, budgets: int) -> tuple[jax.Array, GroupMask, jax.Array]:
        """Of the first runs of `length` tokens: which are masked, their mask, and the positions that are left."""
        own, page_count = position[: len(is_live) * length], budgets * chosen.shape[1] * group_size // PAGE
        last = own.reshape(-1, length).max(axis=1)
        is_masked = is_live & (last >= 0) & (last < page_count * PAGE)
        of_token = jnp.repeat(is_masked, length)
        mask = GroupMask.of(jnp.where(of_token, own, -1), chosen, page_count, group_size)
        return is_masked, mask, position.at[: len(own)].set(jnp.where(of_token, -1, own))

    if prefill is not None:
        unites, is_prompt = can_unite(q, pages, group_size), prefill.owner >= 0
        is_masked, mask, position = short_runs(BLOCK, is_prompt, PREFILL_BUDGETS if unites else ALONE_BUDGETS)
        masked_rows = prefill.replace(owner=jnp.where(is_masked, prefill.owner, -1))
        out = masked_prefill(q, pages, tables, masked_rows, mask, out)
        if unites:
            is_prompt = jnp.repeat(is_prompt, BLOCK)
            out = attend_union(q, pages, Union.of(tables, row, jnp.where(is_prompt, position, -1), chosen), out)
            decoding = round_up(len(decode.slot) * decode.width, RUN) if decode else RUN
            position = jnp.where(is_prompt, -1, position)[:decoding]
    if decode is not None and masks_decode(decode):
        is_masked, mask, position = short_runs(decode.width, (decode.slot >= 0) & (decode.count > 0), DECODE_BUDGETS)
        masked = decode.replace(slot=jnp.where(is_masked, decode.slot, -1))
        out = attention_decode(q, pages, tables, masked, mask, out)
    return gathered.attend_groups(q, pages, tables, row, position, chosen, out, None, None, group_size=group_size)
