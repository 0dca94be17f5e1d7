"""Causal attention over pages. Query i of a row sees the positions up to `position + i`, whose keys are all cached.

In a tree of drafts it sees only its ancestors and itself among those from the root on.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgdn.common.sizes import BLOCK
from jgdn.pallas import portable
from jgdn.pallas.common import flash
from jgdn.pallas.common.kv_splits import tiling
from jgdn.pallas.hopper import CARDS, PROCESSORS
from jgdn.pallas.hopper import attention_decode as hopper_decode
from jgdn.pallas.hopper import attention_prefill as hopper_prefill
from jgdn.pallas.noise import Noise
from jgdn.pallas.op import Candidate, Example, Op
from jgdn.pallas.pages import Pages
from jgdn.pallas.portable import attention as any_card
from jgdn.pallas.rows import DecodeRows, PrefillRows, example_prefill
from jgdn.pallas.tree import TreeRows

_EXACT = jax.lax.Precision.HIGHEST


def attention_decode_reference(q: jax.Array, pages: Pages, tables: jax.Array, rows: DecodeRows) -> jax.Array:
    """q [T, Hq*d], tables i32[R, max_pages] -> o [T, Hq*d]."""
    owned = tables.shape[0] * rows.width
    count = jnp.where(rows.slot >= 0, rows.count, 0)
    tree = rows.tree and (rows.tree.root, rows.tree.visible(rows.position))
    o = _attend(q[:owned].reshape(-1, rows.width, q.shape[1]), pages, tables, rows.position, count, tree=tree)
    return jnp.pad(o.reshape(owned, -1), ((0, q.shape[0] - owned), (0, 0)))


def attention_prefill_reference(
    q: jax.Array, pages: Pages, tables: jax.Array, rows: PrefillRows, out: jax.Array
) -> jax.Array:
    """q [T, Hq*d], tables i32[R, max_pages] -> `out` with the rows' blocks replaced."""
    owned = rows.owner >= 0
    row = jnp.maximum(rows.owner, 0)
    offset = jnp.arange(row.shape[0]) * BLOCK - rows.start[row]
    count = jnp.where(owned, jnp.clip(rows.length[row] - offset, 0, BLOCK), 0)
    o = _attend(q.reshape(-1, BLOCK, q.shape[1]), pages, tables[row], rows.position[row] + offset, count)
    return jnp.where(jnp.repeat(owned, BLOCK)[:, None], o.reshape(q.shape), out)


def _attend(
    q: jax.Array,
    pages: Pages,
    tables: jax.Array,
    position: jax.Array,
    count: jax.Array,
    tree: Any = None,  # each run's root, and the nodes that each query sees
) -> jax.Array:
    """Run n of `q` [N, Q, Hq*d] holds `count[n]` live queries from `position[n]` on, over `tables[n]`.

    A CPU always takes the runs one by one, so that each costs its own length.
    """
    runs = (q, tables, position, count, tree)
    if jax.default_backend() == "cpu":
        return jax.lax.map(lambda run: _attend_run(pages, 256, *run), runs)
    return jax.vmap(partial(_attend_run, pages, 1024))(*runs)


def _attend_run(
    pages: Pages, keys_per_pass: int, q: jax.Array, tables: jax.Array, position: jax.Array, count: jax.Array, tree: Any
) -> jax.Array:
    tokens = q.shape[0]
    heads = scaled_heads(q, jnp.arange(tokens) < count, pages)

    def is_seen(at: jax.Array) -> jax.Array:
        if tree is None:
            return at <= (position + jnp.arange(tokens))[:, None]
        return flash.is_visible(at - tree[0], tree[1][:, None])

    zero, length = jnp.zeros_like(heads[..., :1]), jnp.where(count > 0, position + count, 0)
    start = (zero - jnp.inf, zero, jnp.zeros_like(heads))
    _, total, weighted = add_pages(start, heads, pages, tables, length, is_seen, keys_per_pass)
    o = weighted / jnp.where(length > 0, total, 1)
    return o.transpose(2, 0, 1, 3).reshape(q.shape).astype(q.dtype)


def scaled_heads(q: jax.Array, live: jax.Array, pages: Pages) -> jax.Array:
    """q [Q, Hq*d] -> f32[Hkv, G, Q, d]"""
    heads = jnp.where(live[:, None], q, 0).astype(jnp.float32).reshape(len(q), pages.heads, -1, pages.head_dim)
    return (heads * pages.head_dim**-0.5).transpose(1, 2, 0, 3)


def add_pages(
    start: tuple[jax.Array, ...],
    heads: jax.Array,
    pages: Pages,
    tables: jax.Array,
    length: jax.Array,
    is_seen: Callable[[jax.Array], jax.Array],
    keys_per_pass: int,
) -> tuple[jax.Array, ...]:
    """Online softmax (peak, total, weighted) over as many groups of pages as `length` keys need."""
    kv_heads, page_size, d = pages.data.shape[3:]
    group = max(keys_per_pass // page_size, 1)
    keys = group * page_size

    def add_group(i: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        peak, total, weighted = carry
        ids = jnp.take(tables, i * group + jnp.arange(group), mode="clip")
        at = i * keys + jnp.arange(keys)
        kv = pages.data[pages.layer[0], ids].transpose(1, 2, 0, 3, 4).reshape(2, kv_heads, keys, d)
        k, v = jnp.where((at < length)[:, None], pages.values(kv), 0)
        scores = jnp.where(is_seen(at), jnp.einsum("hgqd,hkd->hgqk", heads, k, precision=_EXACT), -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))  # finite: every query has seen a key by now
        weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        weighted = fade * weighted + jnp.einsum("hgqk,hkd->hgqd", weights, v, precision=_EXACT)
        return new_peak, fade * total + weights.sum(-1, keepdims=True), weighted

    return jax.lax.fori_loop(0, (length + keys - 1) // keys, add_group, start)


def _decode_example(noise: Noise, q: Any, pages: Pages, tables: Any, rows: DecodeRows) -> Example:
    """Rows of unequal lengths, the first crossing into another page. Every third is dead."""
    index, width = np.arange(len(rows.slot)), rows.width
    position, live = np.resize([3 * BLOCK - 1, 4, 70, 100], len(index)), index % 3 < 2
    pages, tables = pages.example(noise, tuple(np.where(live, position + width, 0)))
    slot, none = jnp.where(live, index, -1), jnp.zeros(len(index), jnp.int32)
    tree = rows.tree and TreeRows.example(jnp.asarray(position), width)
    rows = DecodeRows(slot, jnp.asarray(position), none + width, none, none, width, tree)
    return Example((noise.like(q, 2), pages, tables, rows), lambda o: o[np.flatnonzero(live.repeat(width))])


def _prefill_example(noise: Noise, q: Any, pages: Pages, *_: Any) -> Example:
    rows, defined = example_prefill()[:2]
    pages, tables = pages.example(noise, (70 + BLOCK + 37, 0, 2))
    q = noise((defined.size, q.shape[1]), q.dtype, 2)
    return Example((q, pages, tables, rows, q / 8), lambda o: o[defined])


attention_decode = Op(
    "attention_decode",
    attention_decode_reference,
    (
        Candidate(hopper_decode.attention_decode, CARDS, flash.attention_needs),
        Candidate(any_card.attention_decode, portable.CARDS, flash.attention_needs),
    ),
    example=_decode_example,
    variant=lambda q, pages, tables, rows: (q.shape[1], rows.width, not rows.tree, tiling(q, pages, rows, PROCESSORS)),
)
attention_prefill = Op(
    "attention_prefill",
    attention_prefill_reference,
    (
        Candidate(hopper_prefill.attention_prefill, CARDS, flash.attention_needs),
        Candidate(any_card.attention_prefill, portable.CARDS, flash.attention_needs),
    ),
    example=_prefill_example,
    variant=lambda q, *_: q.shape[1],
)
