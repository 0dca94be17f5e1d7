"""Sparse attention's index: a key for each group of neighbouring tokens, and each query's choice among the groups.

    key = rotate(norm(mean of the group's raw keys)), to the position of the group's first token
    score = Σ over the index's query heads of relu(q · key)

A query chooses among the groups that are complete at its own position. Of groups with equal scores it takes the
earliest, and that is no rare case, since a score is often exactly 0.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jgdn.common.sizes import BLOCK
from jgdn.pallas import portable
from jgdn.pallas.common import choose_groups as choosing
from jgdn.pallas.common import index_write as writing
from jgdn.pallas.hopper import CARDS
from jgdn.pallas.hopper import choose_groups as hopper
from jgdn.pallas.kv_write import norm_and_rotate
from jgdn.pallas.linear import matmul
from jgdn.pallas.noise import Noise
from jgdn.pallas.op import Candidate, Example, Op, on_every_card
from jgdn.pallas.pages import IndexedPages, with_rows
from jgdn.pallas.recent import Places, earlier_in_document
from jgdn.pallas.rows import DecodeRows, PrefillRows, Row, Runs, prefill_rows
from jgdn.pallas.sequences import QUERY_CHUNK, in_chunks

PAGES_PER_PASS = 512


def first_sparse_position(count: int, group_size: int) -> int:
    """Before it, a query has at most `count` groups to choose from, and so attends to every token."""
    return (count + 1) * group_size - 1


def index_inputs(qk: jax.Array, cos: jax.Array, sin: jax.Array, width: int) -> jax.Array:
    """f32[T, C]: what a token gives to its group. That is its raw key, the last head of `qk`, and its rotation."""
    return jnp.concatenate([qk[:, -width:].astype(jnp.float32), cos, sin], axis=1)


def index_heads(
    qk: jax.Array, cos: jax.Array, sin: jax.Array, group: jax.Array, norms: tuple[jax.Array, jax.Array], eps: float
) -> tuple[jax.Array, jax.Array]:
    """Each token's queries [T, H, d], and the key [T, d] of a group that ends with it, from the `index_inputs` of that
    group's tokens [T, group size, C]."""
    width = len(norms[0])
    queries = norm_and_rotate(qk[:, :-width].reshape(len(qk), -1, width), norms[0], cos, sin, eps)
    mean = group[:, :, :width].mean(axis=1, keepdims=True).astype(qk.dtype)
    first_cos, first_sin = jnp.split(group[:, 0, width:], 2, axis=1)
    return queries, norm_and_rotate(mean, norms[1], first_cos, first_sin, eps)[:, 0]


def index_scores(queries: jax.Array, keys: jax.Array) -> jax.Array:
    """f32[Q, G], for queries [Q, H, d] and keys [G, d]."""
    return jax.nn.relu(matmul(queries, keys, jnp.float32)).sum(axis=1)


def index_write_reference(
    qk: jax.Array,  # [T, (H + 1) * d]  the queries, then the raw key
    norms: tuple[jax.Array, jax.Array],  # f32[d] of the queries and of the key
    cos: jax.Array,
    sin: jax.Array,
    destination: jax.Array,  # i32[T]  as for `kv_write`
    places: Places,
    pages: IndexedPages,
    *,
    eps: float,
    heads: Callable[..., tuple[jax.Array, jax.Array]] = index_heads,
) -> tuple[jax.Array, IndexedPages]:
    """Returns the queries [T, H, d], and the pages with the key of each group that a token completes."""
    size, (_, count, groups, width) = pages.group_size, pages.index.shape
    group, recent = places.earlier(index_inputs(qk, cos, sin, width), range(size)[::-1], pages.recent, pages.layer)
    queries, keys = heads(qk, cos, sin, group, norms, eps)
    completes = (destination >= 0) & (destination % size == size - 1)
    line = jnp.where(completes, pages.layer * count * groups + destination // size, pages.index.size // width)
    index = with_rows(pages.index, line, keys)
    return queries, pages.replace(index=index, recent=recent)


def choose_groups_reference(
    queries: jax.Array,  # [T, H, d]
    pages: IndexedPages,
    tables: jax.Array,  # i32[R, max pages]
    decode: DecodeRows,
    prefill: PrefillRows | None,
    *,
    count: int,
) -> jax.Array:
    """i32[T, count]: each query's best groups, in ascending order. Unspecified before `first_sparse_position`.

    Scoring and choosing are one op, since all the scores of a long prompt's step would take gigabytes. Every run of
    queries is padded to a block, so a token's bits depend on no other.
    """
    runs = Runs.of(decode, prefill, BLOCK)
    *_, position, length = runs
    needed = (length > 0) & (position + length > first_sparse_position(count, pages.group_size))
    (order,), lane = jnp.nonzero(needed, size=len(needed)), jnp.arange(BLOCK)

    def one_run(i: jax.Array, chosen: jax.Array) -> jax.Array:
        row, start, position, length = (column[order[i]] for column in runs)
        complete = jnp.where(lane < length, (position + lane + 1) // pages.group_size, 0)
        best = _best_groups(jnp.take(queries, start + lane, axis=0, mode="clip"), pages, tables[row], complete, count)
        return chosen.at[jnp.where(lane < length, start + lane, len(queries))].set(best, mode="drop")

    return lax.fori_loop(0, needed.sum(), one_run, jnp.zeros((len(queries), count), jnp.int32))


def _best_groups(queries: jax.Array, pages: IndexedPages, table: jax.Array, complete: jax.Array, count: int) -> Any:
    """A running top-k over as many passes as the groups need. Query i has `complete[i]` of them to choose from."""
    pages_per_pass = min(PAGES_PER_PASS, len(table))
    per_pass = pages_per_pass * pages.index.shape[2]

    def add_pass(i: jax.Array, best: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        ids = jnp.take(table, i * pages_per_pass + jnp.arange(pages_per_pass), mode="clip")
        groups = i * per_pass + jnp.arange(per_pass)
        scores = index_scores(queries, pages.index[pages.layer[0], ids].reshape(per_pass, -1))
        scores = jnp.where(groups < complete[:, None], scores, -jnp.inf)
        scores, place = lax.top_k(jnp.concatenate([best[0], scores], axis=1), count)  # among equals, the first
        kept = jnp.take_along_axis(best[1], jnp.minimum(place, count - 1), axis=1)
        return scores, jnp.where(place < count, kept, i * per_pass + place - count)

    none = jnp.full((len(queries), count), -jnp.inf), jnp.zeros((len(queries), count), jnp.int32)
    return jnp.sort(lax.fori_loop(0, -(-complete.max() // per_pass), add_pass, none)[1], axis=1)


def choose_sequences_reference(
    qk: jax.Array,
    norms: tuple[jax.Array, jax.Array],
    cos: jax.Array,
    sin: jax.Array,
    position: jax.Array,  # i32[B, length]  of each token in its document
    *,
    count: int,
    group_size: int,
    eps: float,
) -> jax.Array:
    """The choice over whole sequences: i32[B, length, count + 1], the first token of each group that a query sees.

    The last is its unfinished group. With too few groups to choose from, the others may be any. There is no gradient.
    """
    qk, norms = lax.stop_gradient((qk, norms))
    inputs, index = index_inputs(qk, cos, sin, len(norms[0])), jnp.arange(position.shape[1])
    group = earlier_in_document(inputs, range(group_size)[::-1], position)
    queries, keys = (x.reshape(*position.shape, *x.shape[1:]) for x in index_heads(qk, cos, sin, group, norms, eps))

    def one_sequence(queries: jax.Array, keys: jax.Array, position: jax.Array) -> jax.Array:
        is_end = position % group_size == group_size - 1
        (ends,) = jnp.nonzero(is_end, size=len(index) // group_size, fill_value=len(index))

        def choose(queries: jax.Array, first: jax.Array, last: jax.Array) -> jax.Array:
            complete = (first[:, None] <= ends) & (ends <= last[:, None])
            return ends[lax.top_k(jnp.where(complete, index_scores(queries, keys[ends]), -jnp.inf), count)[1]]

        chosen = in_chunks(choose, QUERY_CHUNK, queries, index - position, index)
        return jnp.column_stack([chosen + 1 - group_size, index + 1 - (position + 1) % group_size])

    return jax.vmap(one_sequence)(queries, keys, position)


def _write_example(noise: Noise, qk: Any, norms: Any, cos: Any, sin: Any, _: Any, like: Places, pages: Any) -> Example:
    """A decode row whose group began in its ring, dead tokens, and a chunk of a prompt that leaves a snapshot."""
    counts, before = [5, 3, 8], np.r_[0:5, 0:3, 0:8]
    slot, first, snapshot = (np.repeat(x, counts) for x in ([2, -1, 0], [BLOCK - 2, 0, 3 * BLOCK - 7], [-1, -1, 1]))
    fields: Any = map(jnp.asarray, (first + before, slot, before, np.repeat(counts, counts) - 1 - before, snapshot))
    places = Places(*fields).replace(only_decodes=like.only_decodes)  # the chunk is short enough
    angles, destination = noise((len(slot), cos.shape[1]), jnp.float32, 2), jnp.where(slot >= 0, places.position, -1)
    index, recent = (
        jnp.zeros((2, 4, *pages.index.shape[2:]), qk.dtype),
        noise((2, 3, *pages.recent.shape[2:]), qk.dtype),
    )
    pages = IndexedPages(None, jnp.ones(1, jnp.int32), index, recent.astype(jnp.float32))
    tokens, norms = noise((len(slot), qk.shape[1]), qk.dtype), tuple(noise.like(x, 0.3) for x in norms)
    return Example(
        (tokens, norms, jnp.cos(angles), jnp.sin(angles), destination, places, pages),
        lambda out: (out[0], out[1].index, out[1].recent - recent),
    )


def _choice_example(noise: Noise, queries: Any, pages: IndexedPages, _: Any, decode: DecodeRows, __: Any) -> Example:
    """A decode row and the end of a prompt. Small integers make the scores exact, and many of them equal."""
    length, width = 300 * BLOCK, decode.width
    tables = np.random.default_rng(0).permutation(2 * length // BLOCK).reshape(2, -1)
    keys = jnp.round(noise((2, tables.size, *pages.index.shape[2:]), queries.dtype))
    none, tokens = jnp.zeros(2, jnp.int32), np.r_[:width, BLOCK : BLOCK + 11]
    decode = DecodeRows(jnp.array([0, -1]), none + length - width, none + width, none, none, width)
    prefill = prefill_rows(2, [Row(0, 0, -1, -1), Row(block=1, length=11, source=1, slot=1, position=length - 11)])[0]
    queries = jnp.round(noise((2 * BLOCK, *queries.shape[1:]), queries.dtype))
    pages = IndexedPages(None, jnp.ones(1, jnp.int32), keys)
    return Example((queries, pages, jnp.asarray(tables, jnp.int32), decode, prefill), lambda chosen: chosen[tokens])


choose_sequences = Op("choose_sequences", choose_sequences_reference, ())
index_write = Op(
    "index_write",
    index_write_reference,
    on_every_card(writing.index_write, writing.index_write_needs),
    example=_write_example,
    variant=lambda qk, *rest: (qk.shape[1], rest[-2].only_decodes),
)
choose_groups = Op(
    "choose_groups",
    choose_groups_reference,
    (
        Candidate(hopper.choose_groups, CARDS, choosing.choose_groups_needs),
        Candidate(choosing.choose_groups, portable.CARDS, choosing.choose_groups_needs),
    ),
    tolerance=1e-9,  # the choice is exact
    example=_choice_example,
    variant=lambda queries, *_: queries.shape[1:],
)
