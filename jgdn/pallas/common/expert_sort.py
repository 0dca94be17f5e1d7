"""The MoE dispatch and combine: they copy tokens into rows that are sorted by expert, and sum the results back.

Each one's grid: (tokens). One warpgroup, with no shared memory and no barriers.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.pallas.activation import SCALE_RUN
from jgdn.pallas.common.expert_routing import Routes, Tokens
from jgdn.pallas.common.launching import launch
from jgdn.pallas.common.mosaic import pl
from jgdn.pallas.common.prefetch import Prefetch, with_readers
from jgdn.pallas.common.registers import THREADS, column_layout, f32, iota, lane_layout, load


class Tiles(NamedTuple):
    """An expert has whole runs of rows. A tile that they do not fill reaches into the next expert's."""

    owner: Any  # i32[tiles]  its expert; -1 for one left over
    start: Any  # i32[tiles]  its first run
    runs: Any  # i32[tiles]  how many are its expert's
    used: Any  # i32[1]  how many tiles have an owner


class Sorted(NamedTuple):
    tokens: Any  # `Tokens`, in which rows that no choice has are left unset
    rows: Any  # i32[T, choices]  of each choice; -1 for a dead token's
    tiles: Tiles
    origin: Any = None  # i32[rows]  for matmuls that gather: each row's token, and `tokens` are then as they came


def _row_layout(width: int, itemsize: int) -> Any:
    return column_layout(math.gcd(width // THREADS, 16 // itemsize))


def dispatch(
    source: Tokens,
    routes: Routes,
    top_k: int,
    tile: int,
    run: int,
    prefetch: Prefetch | None = None,
    *,
    shared: bool,
    copies: bool = True,
) -> Sorted:
    """Gives each token a row of each of its experts, and `copies` it there. A `tile` is a multiple of a `run` of rows.

    The shared expert, if it is wanted, is a token's last choice. Its tiles come first: they all read the same weights,
    so at the end of a matmul they would leave memory idle.
    """
    (x, scale), routed, choices = source, len(routes.load) - 1, top_k + shared
    (tokens, width), layout = x.shape, _row_layout(x.shape[1], x.dtype.itemsize)

    def most(size: int) -> int:
        """How many pieces of `size` rows the experts can need."""
        return min(tokens * choices, (tokens * choices + (routed + shared) * (size - 1)) // size)

    def body(source: Tokens, routes: Routes, out: Sorted) -> None:
        token, lanes = lax.axis_index("token"), lane_layout(routed)
        chosen = [(routes.expert[token, j], routes.rank[token, j]) for j in range(choices)]
        loads, shared_load = load(routes.load.at[:routed], lanes), shared * routes.load[routed]
        values = load(source.values.at[pl.ds(token, 1)], layout) if copies else None
        scales = None if scale is None or not copies else load(source.scale.at[:, token], lane_layout(len(scale)))
        number, live = iota((routed,), 0, lanes), chosen[0][0] >= 0

        def pieces(size: int, before: Any) -> jax.Array:
            """Of `size` rows, that the shared expert and the routed ones before this number have."""
            own = jnp.where(number < before, lax.div(loads + size - 1, size), 0).sum()
            return own + lax.div(shared_load + size - 1, size)

        def start(size: int, choice: int) -> Any:
            return pieces(size, chosen[choice][0]) if choice < top_k else 0

        def open_tile(choice: int, row: jax.Array) -> None:
            expert, rank = chosen[choice]
            i, left = start(tile, choice) + lax.div(rank, tile), routes.load[expert] - rank
            out.tiles.owner[i], out.tiles.start[i] = expert, lax.div(row, run)
            out.tiles.runs[i] = lax.div(lax.min(left, tile) + run - 1, run)

        rows = [start(run, j) * run + rank for j, (_, rank) in enumerate(chosen)]
        for j, row in enumerate(rows):
            out.rows[token, j] = lax.select(live, row, -1)

        @pl.when(live)
        def _() -> None:
            for row in rows:
                if copies:
                    out.tokens.values[pl.ds(row, 1)] = values
                else:
                    out.origin[row] = token
                if scales is not None:
                    out.tokens.scale[:, row] = scales
            for j, (_, rank) in enumerate(chosen):
                pl.when(lax.rem(rank, tile) == 0)(partial(open_tile, j, rows[j]))

        used = pieces(tile, routed)
        pl.when(token == 0)(partial(jax.ref.set, out.tiles.used, 0, used))

        @pl.loop(used + token, most(tile), step=tokens)
        def _(spare: jax.Array) -> None:
            out.tiles.owner[spare] = -1

    array, total = jax.ShapeDtypeStruct, (most(run) - 1) * run + tile
    scale_type = None if scale is None else array((len(scale), total + SCALE_RUN), jnp.float32)
    tiles = Tiles(*(array((length,), jnp.int32) for length in (*[most(tile)] * 3, 1)))
    out_type = Sorted(Tokens(array((total, width), x.dtype), scale_type), array((tokens, choices), jnp.int32), tiles)
    if not copies:
        out_type = out_type._replace(tokens=None, origin=array((total,), jnp.int32))
    kernel = launch("expert_dispatch", *with_readers(body, {"token": tokens}, prefetch), out_type, brief=True)
    ordered = kernel(prefetch, source, routes)
    return ordered if copies else ordered._replace(tokens=source)


def combine(y: jax.Array, rows: jax.Array, weight: jax.Array, shared: jax.Array | None = None) -> jax.Array:
    """The weighted sum of each token's rows of y, and of its `shared` output [T, D] if that is not among them."""
    (tokens, choices), width = rows.shape, y.shape[1]
    layout = _row_layout(width, y.dtype.itemsize)

    def body(y: Any, rows: Any, weight: Any, shared: Any, out: Any) -> None:
        token = lax.axis_index("token")
        parts = [load(y.at[pl.ds(lax.max(rows[token, j], 0), 1)], layout) for j in range(choices)]
        if shared is not None:
            parts.append(load(shared.at[pl.ds(token, 1)], layout))
        first, *rest = (weight[token, j] * f32(part) for j, part in enumerate(parts))
        out[pl.ds(token, 1)] = sum(rest, first).astype(out.dtype)

    out_type = jax.ShapeDtypeStruct((tokens, width), y.dtype)
    return launch("expert_combine", body, {"token": tokens}, out_type, brief=True)(y, rows, weight, shared)
