"""Attention over the groups of tokens that each query has chosen, and over its own unfinished group."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jgdn.common.sizes import BLOCK
from jgdn.pallas import portable
from jgdn.pallas.common import attend_groups as common
from jgdn.pallas.hopper import CARDS
from jgdn.pallas.hopper import attend_groups as hopper
from jgdn.pallas.noise import Noise
from jgdn.pallas.op import Candidate, Example, Op
from jgdn.pallas.pages import Pages
from jgdn.pallas.rows import DecodeRows, PrefillRows, Row, prefill_rows

TILE = 16  # queries whose keys are gathered together. It is fixed, so a token's bits depend on no other


def attend_groups_reference(
    q: jax.Array,  # [T, Hq * d]
    pages: Pages,
    tables: jax.Array,  # i32[R, max pages]
    row: jax.Array,  # i32[T]
    position: jax.Array,  # i32[T]  -1 for a token to leave as it is
    chosen: jax.Array,  # i32[T, K]  distinct groups, all complete at that position. Unread if no more than K are
    out: jax.Array,  # [T, Hq * d]
    decode: DecodeRows | None,
    prefill: PrefillRows | None,
    *,
    group_size: int,
) -> jax.Array:
    """`out`, with the tokens that have a position replaced.

    A token of a `decode` or `prefill` row that has none must have its dense attention there, which a kernel may compute
    again. With a prefill, only those rows' tokens have one.
    """
    precision = "highest" if q.dtype == jnp.float32 else None
    einsum = partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)
    (wanted,) = jnp.nonzero(position >= 0, size=len(q) + -len(q) % TILE, fill_value=len(q))
    grouped = pages.data.reshape(*pages.data.shape[:4], -1, group_size, pages.head_dim)

    def one_token(q: jax.Array, row: jax.Array, position: jax.Array, chosen: jax.Array) -> jax.Array:
        complete, first = (position + 1) // group_size, jnp.arange(len(chosen) + 1)
        groups = jnp.where(complete > len(chosen), jnp.append(chosen, complete), first)
        page, within = jnp.divmod(groups, grouped.shape[4])
        seen = groups[:, None] * group_size + jnp.arange(group_size) <= position
        stored = grouped[pages.layer[0], tables[row, page], :, :, within]  # [K + 1, 2, Hkv, group size, d]
        kv = jnp.where(seen[:, None, None, :, None], pages.values(stored), 0).astype(q.dtype)
        scores = einsum("hgd,khsd->hgks", q.reshape(pages.heads, -1, pages.head_dim), kv[:, 0])
        weights = jax.nn.softmax(jnp.where(seen, scores * pages.head_dim**-0.5, -jnp.inf), axis=(2, 3))
        return einsum("hgks,khsd->hgd", weights.astype(q.dtype), kv[:, 1]).ravel().astype(q.dtype)

    def one_tile(i: jax.Array, out: jax.Array) -> jax.Array:
        tokens = lax.dynamic_slice_in_dim(wanted, i * TILE, TILE)
        inputs = (jnp.take(x, tokens, axis=0, mode="clip") for x in (q, row, position, chosen))
        return out.at[tokens].set(jax.vmap(one_token)(*inputs), mode="drop")

    return lax.fori_loop(0, -(-(position >= 0).sum() // TILE), one_tile, out)


def _example(noise: Noise, q: Any, pages: Pages, *rest: Any) -> Example:
    """Two rows' last tokens, with unfinished groups of every length. The first four are a decode row if its width
    allows. The others are a prefill that leaves Hopper's masked range, or else four of which one has no choice."""
    *_, chosen, _, decode, prefill = rest
    (tokens, count), rng, counts = chosen.shape, np.random.default_rng(0), (4, 4 if prefill is None else BLOCK + 4)
    lengths = 10 * count + 4, hopper.PREFILL_BUDGETS * count * 4 + 4  # room for groups of up to 8 tokens
    pages, tables = pages.example(noise, lengths)
    tokens = tokens if prefill is None else max(tokens, 3 * BLOCK)
    second, defined = tokens - 4, np.ones(tokens, bool)
    if prefill is not None:
        second = tokens - 2 * BLOCK
        rows = [Row(0, 0, -1, -1), Row(second // BLOCK, counts[1], source=1, slot=1, position=lengths[1] - counts[1])]
        prefill, defined[second + counts[1] :] = prefill_rows(tokens // BLOCK, rows)[0], False
    if decode is not None:
        none, width = jnp.zeros(len(decode.slot), jnp.int32), decode.width
        decode = DecodeRows(none - 1, none + lengths[0] - 4, none + 4, none, none, width)
        tables = jnp.pad(tables, ((0, max(len(none) - 2, 0)), (0, 0)))
        if 4 <= width <= second:
            decode, defined[4:width] = decode.replace(slot=decode.slot.at[0].set(0)), False
    row, position = np.zeros(tokens, np.int32), np.full(tokens, -1, np.int32)
    for i, (start, own, length) in enumerate(zip((0, second), counts, lengths, strict=True)):
        row[start:][:own], position[start:][:own] = i, range(length - own, length)
    if prefill is None:
        position[-1] = count + 1
    live = np.flatnonzero(position >= 0)
    groups = np.array([rng.permutation(count * 5 // 4)[:count] for _ in live], np.int32)
    chosen = jnp.zeros((tokens, count), jnp.int32).at[live].set(groups)
    q, out = (noise((tokens, q.shape[1]), q.dtype, size) for size in (2, 1e-3))
    arguments = q, pages, tables, jnp.asarray(row), jnp.asarray(position), chosen, out, decode, prefill
    return Example(arguments, lambda o: jnp.where(defined[:, None], o, 0))


attend_groups = Op(
    "attend_groups",
    attend_groups_reference,
    (
        Candidate(hopper.attend_groups, CARDS, hopper.attend_groups_needs),
        Candidate(common.attend_groups, portable.CARDS, common.attend_groups_needs),
    ),
    example=_example,
    variant=lambda q, pages, *rest: (
        q.shape[1],
        common.split_count(len(q), pages),
        hopper.masks_decode(rest[-2]),
        rest[-1] is None,
    ),
)
