"""The moves of tokens into and out of expert order, in which each expert has whole tiles of rows."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.pallas.hopper.expert_routing import Routes, Tokens
from jgdn.pallas.hopper.mosaic import pl
from jgdn.pallas.hopper.read_ahead import Ahead, with_readers
from jgdn.pallas.hopper.registers import THREADS, column_layout, f32, iota, lane_layout, launch, load


class Sorted(NamedTuple):
    tokens: Tokens  # rows that no choice has are left unset
    rows: Any  # i32[T, choices]  of each choice; -1 for a dead token's
    owners: Any  # i32[tiles]  each tile's expert; -1 for one left over


def _row_layout(width: int, itemsize: int) -> Any:
    return column_layout(math.gcd(width // THREADS, 16 // itemsize))


def dispatch(
    source: Tokens, routes: Routes, top_k: int, tile: int, ahead: Ahead | None = None, *, shared: bool
) -> Sorted:
    """Copies each token to a row of each of its experts. The shared one, if it is wanted, comes last."""
    (x, scale), routed, choices = source, len(routes.load) - 1, top_k + shared
    (tokens, width), layout = x.shape, _row_layout(x.shape[1], x.dtype.itemsize)
    most = min(tokens * choices, (tokens * choices + (routed + shared) * (tile - 1)) // tile)

    def body(source: Tokens, routes: Routes, out: Sorted) -> None:
        token, lanes = lax.axis_index("token"), lane_layout(routed)
        chosen = [(routes.expert[token, j], routes.rank[token, j]) for j in range(choices)]
        tiles = lax.div(load(routes.load.at[:routed], lanes) + tile - 1, tile)
        used = tiles.sum() + shared * lax.div(routes.load[routed] + tile - 1, tile)
        values = load(source.values.at[pl.ds(token, 1)], layout)
        scales = None if scale is None else load(source.scale.at[:, token], lane_layout(len(scale)))

        number, live = iota((routed,), 0, lanes), chosen[0][0] >= 0
        rows = [jnp.where(number < expert, tiles, 0).sum() * tile + rank for expert, rank in chosen]
        for j, row in enumerate(rows):
            out.rows[token, j] = lax.select(live, row, -1)

        @pl.when(live)
        def _() -> None:
            for row, (expert, rank) in zip(rows, chosen, strict=True):
                out.tokens.values[pl.ds(row, 1)] = values
                if scales is not None:
                    out.tokens.scale[:, row] = scales
                pl.when(lax.rem(rank, tile) == 0)(partial(jax.ref.set, out.owners, lax.div(row, tile), expert))

        @pl.loop(used + token, most, step=tokens)
        def _(spare: jax.Array) -> None:
            out.owners[spare] = -1

    array, total = jax.ShapeDtypeStruct, most * tile
    moved = Tokens(array((total, width), x.dtype), None if scale is None else array((len(scale), total), jnp.float32))
    out_type = Sorted(moved, array((tokens, choices), jnp.int32), array((most,), jnp.int32))
    kernel = launch("expert_dispatch", *with_readers(body, {"token": tokens}, ahead), out_type, brief=True)
    return kernel(ahead, source, routes)


def combine(y: jax.Array, rows: jax.Array, share: jax.Array) -> jax.Array:
    """The weighted sum of each token's rows of y."""
    (tokens, choices), width = rows.shape, y.shape[1]
    layout = _row_layout(width, y.dtype.itemsize)

    def body(y: Any, rows: Any, share: Any, out: Any) -> None:
        token = lax.axis_index("token")
        parts = [load(y.at[pl.ds(lax.max(rows[token, j], 0), 1)], layout) for j in range(choices)]
        first, *rest = (share[token, j] * f32(part) for j, part in enumerate(parts))
        out[pl.ds(token, 1)] = sum(rest, first).astype(out.dtype)

    out_type = jax.ShapeDtypeStruct((tokens, width), y.dtype)
    return launch("expert_combine", body, {"token": tokens}, out_type, brief=True)(y, rows, share)
