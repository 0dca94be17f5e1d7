"""The index's scores. They take turns with `best_groups.py`, on as many runs of queries as have room for them.

Grid: (runs, splits of the keys). One warpgroup, whose keys go from global memory straight to the tensor cores. A
`Scorer` holds the run's queries: here 8 in registers, so that a token's bits depend on no other.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.sizes import BLOCK
from jgdn.pallas.common import direct, launching
from jgdn.pallas.common.best_groups import best_groups, level_starts, store_scores
from jgdn.pallas.common.groups import Ref
from jgdn.pallas.common.indexed import gather
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import THREADS, TILE, iota
from jgdn.pallas.pages import IndexedPages
from jgdn.pallas.rows import DecodeRows, PrefillRows, Runs

SCORE_BYTES = 2**28  # that are kept at a time
KEYS = TILE  # that a block scores in a step
LEAST_SPLITS = 6


class Scorer(NamedTuple):
    tokens: int  # of a run
    blocks: int  # that the splits of the keys aim at
    # From (queries [T * H, d], H, the run, *scratch) to a function from keys [KEYS, d] to each head's f32[KEYS, tokens]
    hold: Callable[..., Callable[[jax.Array], list[jax.Array]]]
    scratch: Callable[[int, int], list[Any]] = lambda heads, width: []


def queries_of(queries: Ref, heads: int, run: Runs, tokens: int, layout: Any) -> list[jax.Array]:
    """Each head's [tokens, d]. A short run repeats its last."""
    own = run.start + jnp.minimum(iota((tokens,), 0, layout.reduce(1)), run.length - 1)
    return [gather(queries, own * heads + head, layout) for head in range(heads)]


def _hold_in_registers(queries: Ref, heads: int, run: Runs) -> Callable[[jax.Array], list[jax.Array]]:
    own = queries_of(queries, heads, run, direct.TOKENS, direct.right_layout())
    return lambda keys: [direct.times_transposed(keys, q) for q in own]


# Its blocks leave room on every SM. Those of `best_groups` would otherwise crowd onto the first that is free.
IN_REGISTERS = Scorer(direct.TOKENS, 256, _hold_in_registers)


def choose_groups_needs(queries: jax.Array, pages: IndexedPages, *_: Any, count: int) -> dict[str, bool]:
    heads, width = queries.shape[1:]
    return {
        "bfloat16": queries.dtype == pages.index.dtype == jnp.bfloat16,
        f"index heads of a multiple of {direct.DEPTH}, and 1024 in all": width % direct.DEPTH == 0
        and heads * width <= 1024,
        f"a choice of a multiple of {THREADS} groups, and at most 1024": count % THREADS == 0 and count <= 1024,
    }


def choose_groups(
    queries: jax.Array,
    pages: IndexedPages,
    tables: jax.Array,
    decode: DecodeRows,
    prefill: PrefillRows | None,
    *,
    count: int,
) -> jax.Array:
    runs = Runs.of(decode, prefill, IN_REGISTERS.tokens)
    return choose_for(IN_REGISTERS, runs, queries, pages, tables, lax.empty((len(queries), count), jnp.int32))


def choose_for(
    scorer: Scorer, runs: Runs, queries: jax.Array, pages: IndexedPages, tables: jax.Array, chosen: jax.Array
) -> jax.Array:
    """`chosen`, with the choices of these runs."""
    line = level_starts(_groups(pages, tables), chosen.shape[1])[-1]
    turns = pl.cdiv(len(runs.row), max(1, SCORE_BYTES // (4 * scorer.tokens * line)))
    table = jnp.pad(jnp.stack(runs, axis=1), ((0, -len(runs.row) % turns), (0, 0)))
    for own in jnp.split(table, turns):
        chosen = _take_turn(scorer, queries, pages.replace(data=None, recent=None), tables, own, chosen)
    return chosen


def _groups(pages: IndexedPages, tables: jax.Array) -> int:
    return tables.shape[1] * pages.index.shape[2]


@functools.partial(jax.jit, static_argnums=0)
def _take_turn(
    scorer: Scorer, queries: jax.Array, pages: IndexedPages, tables: jax.Array, runs: jax.Array, chosen: jax.Array
) -> jax.Array:
    scores = _score(scorer, queries, pages, tables, runs, chosen)
    best_groups(runs, scores, result := jax.new_ref(chosen), _groups(pages, tables), pages.group_size)
    return jax.freeze(result)


def _score(
    scorer: Scorer, queries: jax.Array, pages: IndexedPages, tables: jax.Array, runs: jax.Array, chosen: jax.Array
) -> jax.Array:
    """It takes the last turn's `chosen`, or XLA might keep every turn's scores at once."""
    (_, heads, width), (_, page_count, in_page, _), count = queries.shape, pages.index.shape, chosen.shape[1]
    groups, layout = _groups(pages, tables), direct.left_layout()
    starts = level_starts(groups, count)
    out_type = jax.ShapeDtypeStruct((len(runs), scorer.tokens, starts[-1]), jnp.float32)
    splits = min(max(scorer.blocks // len(runs), LEAST_SPLITS), pl.cdiv(groups, KEYS))

    def body(*refs: Ref) -> None:
        queries, index, layer, tables, runs, _chosen, scores, staging, *scratch = refs
        run, first_page = Runs.at(runs, lax.axis_index("run")), layer[0] * page_count
        complete = lax.div(run.position + run.length, BLOCK // in_page)
        share = lax.div(complete + splits * KEYS - 1, splits * KEYS) * KEYS
        first = lax.axis_index("split") * share
        end = jnp.minimum(first + share, complete)

        def groups_from(start: jax.Array) -> jax.Array:
            return jnp.minimum(start + iota((KEYS,), 0, layout.reduce(1)), end - 1)

        def pages_from(start: jax.Array) -> jax.Array:
            return gather(tables.at[run.row], lax.div(groups_from(start), in_page), layout.reduce(1))

        def keys_from(start: jax.Array, page: jax.Array) -> jax.Array:
            return gather(index, (first_page + page) * in_page + lax.rem(groups_from(start), in_page), layout)

        @pl.when((run.length > 0) & (complete > jnp.maximum(count, first)))
        def _() -> None:
            ahead = keys_from(first, pages_from(first)), pages_from(first + KEYS)
            multiply = scorer.hold(queries, heads, run, *scratch)

            def score(step: jax.Array, ahead: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
                """With this step's keys, and the next step's pages."""
                (keys, page), start = ahead, first + step * KEYS
                ahead = keys_from(start + KEYS, page), pages_from(start + 2 * KEYS)
                total = functools.reduce(lax.add, [jnp.maximum(x, 0) for x in multiply(keys)])
                store_scores(total, scores.at[lax.axis_index("run")], start, starts, staging)
                return ahead

            lax.fori_loop(0, lax.div(end - first + KEYS - 1, KEYS), score, ahead)

    grid = {"split": splits, "run": len(runs)}
    scratch = plgpu.SMEM((scorer.tokens, KEYS + 4), jnp.float32), *scorer.scratch(heads, width)
    kernel = launching.launch("index_scores", body, grid, out_type, scratch)
    return kernel(queries.reshape(-1, width), pages.index.reshape(-1, width), pages.layer, tables, runs, chosen)
