"""Which experts each token goes to, and the moves of tokens into and out of expert order."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.pallas.hopper.mosaic import pl, plgpu
from jgdn.pallas.hopper.registers import (
    THREADS,
    TILE,
    column_layout,
    f32,
    iota,
    lane_layout,
    launch,
    load,
    spread,
    store_transposed,
    swizzled,
    times_transposed,
)

CHOICES = 32  # columns of the routing table, one for each lane of a warp
WARPS = 4


class Routes(NamedTuple):
    """A token's top k, and then the shared expert, whose number is E."""

    expert: Any  # i32[T, CHOICES]  -1 past those, and for a dead token
    share: Any  # f32[T, CHOICES]  the weight of that expert's output


class Tokens(NamedTuple):
    """The input of the experts' products."""

    values: Any  # [T, K]
    scale: Any = None  # if they are FP8, f32[groups, T or more]


def partial_logits(x: jax.Array, router: jax.Array) -> jax.Array:
    """f32[shares, T, E]. The inner dimension is split so that, with few tokens too, many blocks read the router."""
    (tokens, width), span = x.shape, math.gcd(x.shape[1], 256)
    tile = tokens if tokens <= TILE else math.gcd(tokens, TILE)

    def body(x: Any, router: Any, out: Any, x_tile: Any, router_tile: Any, loaded: Any) -> None:
        share, rows = lax.axis_index("share"), pl.ds(lax.axis_index("rows") * TILE, TILE)
        mine = slice(None) if tile == tokens else pl.ds(lax.axis_index("tokens") * tile, tile)
        plgpu.copy_gmem_to_smem(router.at[rows, pl.ds(share * span, span)], router_tile, loaded)
        plgpu.copy_gmem_to_smem(x.at[mine, pl.ds(share * span, span)], x_tile, loaded)
        plgpu.barrier_wait(loaded)
        store_transposed(out.at[share, mine, rows], times_transposed(router_tile, x_tile))

    return launch(
        "expert_logits",
        body,
        {"share": width // span, "rows": len(router) // TILE} | ({"tokens": tokens // tile} if tile < tokens else {}),
        jax.ShapeDtypeStruct((width // span, tokens, len(router)), jnp.float32),
        [swizzled((tile, span), x.dtype), swizzled((TILE, span), x.dtype), plgpu.Barrier(num_arrivals=2)],
    )(x, router)


def _warp_rows(each: int) -> Any:
    """The layout of [WARPS, n] in which a warp has one row."""
    tiling = plgpu.Tiling(((WARPS, 32 * each), (each,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)


def choose(logits: jax.Array, x: jax.Array, shared_gate: jax.Array, live: jax.Array, top_k: int) -> Routes:
    """From partial logits f32[shares, T, E]. A warp takes the largest of one token's, k times over."""
    (shares, tokens, count), shape = logits.shape, (WARPS, CHOICES)
    layout, wide = _warp_rows(1), _warp_rows(math.gcd(x.shape[1] // 32, 8))

    def body(logits: Any, x: Any, shared_gate: Any, live: Any, out: Routes) -> None:
        mine = pl.ds(lax.axis_index("tokens") * WARPS, WARPS)
        left = functools.reduce(lax.add, [load(logits.at[i, mine], layout) for i in range(shares)])
        alive = spread(load(live.at[mine], layout.reduce(1)), shape, 0, layout) != 0
        gate = spread(load(shared_gate.at[0], wide.reduce(0)), (WARPS, x.shape[1]), 1, wide)
        gate = plgpu.layout_cast((f32(gate) * f32(load(x.at[mine], wide))).sum(1), layout.reduce(1))

        # Integers that sort as the logits do: a warp finds their maximum in one instruction.
        keys = _flip_negative(lax.bitcast_convert_type(left, jnp.int32))
        number, place, lowest = iota((WARPS, count), 1, layout), iota(shape, 1, layout), jnp.iinfo(jnp.int32).min

        def pick(j: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            keys, experts, best = carry
            top = keys.max(1)
            expert = -jnp.where(keys == spread(top, keys.shape, 0, layout), -number, -count).max(1)
            return (
                jnp.where(number != spread(expert, keys.shape, 0, layout), keys, lowest),
                jnp.where(place == j, spread(expert, shape, 0, layout), experts),
                jnp.where(place == j, spread(top, shape, 0, layout), best),
            )

        _, experts, best = lax.fori_loop(0, top_k, pick, (keys, jnp.where(place != top_k, 0 * place - 1, count), place))
        best = jnp.where(place < top_k, lax.bitcast_convert_type(_flip_negative(best), jnp.float32), -jnp.inf)
        odds = lax.exp(best - spread(best.max(1), shape, 0, layout))
        gate = spread(1 / (1 + lax.exp(-gate)), shape, 0, layout)
        out.expert[mine] = jnp.where(alive, experts, -1)
        out.share[mine] = jnp.where(place == top_k, gate, odds / spread(odds.sum(1), shape, 0, layout))

    out_type = Routes(*(jax.ShapeDtypeStruct((tokens, CHOICES), dtype) for dtype in (jnp.int32, jnp.float32)))
    kernel = launch("expert_choice", body, {"tokens": tokens // WARPS}, out_type)
    return kernel(logits, x, shared_gate, live.astype(jnp.int32))


def _flip_negative(bits: jax.Array) -> jax.Array:
    return jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


def arrange(expert: jax.Array, count: int, tile: int) -> tuple[jax.Array, jax.Array]:
    """Gives each expert whole tiles of rows, from the choices i32[T, k + 1] among `count` experts.

    Returns each choice's row (-1 for a dead token's), and each tile's expert (-1 for one left over).
    """
    number = jnp.arange(count)
    hits = functools.reduce(jnp.logical_or, [expert[:, j, None] == number for j in range(expert.shape[1])])
    so_far = jnp.cumsum(hits, axis=0, dtype=jnp.int32)  # [T, count]
    tiles = lax.div(so_far[-1] + tile - 1, tile)
    ends = jnp.where(number <= number[:, None], tiles, 0).sum(1)  # one launch, where a cumulative sum takes three
    rows = jnp.take_along_axis((ends - tiles) * tile + so_far - 1, expert, axis=1, mode="clip")
    most = min(expert.size, (expert.size + count * (tile - 1)) // tile)
    owner = (ends <= jnp.arange(most)[:, None]).sum(1, dtype=jnp.int32)
    return jnp.where(expert >= 0, rows, -1), jnp.where(owner < count, owner, -1)


def _row_layout(width: int, itemsize: int) -> Any:
    return column_layout(math.gcd(width // THREADS, 16 // itemsize))


def dispatch(source: Tokens, rows: jax.Array, total: int) -> Tokens:
    """Copies each token to its rows. Other rows are left unset."""
    x, scale = source
    (tokens, width), layout = x.shape, _row_layout(x.shape[1], x.dtype.itemsize)

    def body(rows: Any, source: Tokens, out: Tokens) -> None:
        token = lax.axis_index("token")
        places = [rows[token, j] for j in range(rows.shape[1])]
        values = load(source.values.at[pl.ds(token, 1)], layout)
        scales = None if scale is None else load(source.scale.at[:, token], lane_layout(len(scale)))

        @pl.when(places[0] >= 0)
        def _() -> None:
            for place in places:
                out.values[pl.ds(place, 1)] = values
                if scales is not None:
                    out.scale[:, place] = scales

    scale_type = None if scale is None else jax.ShapeDtypeStruct((len(scale), total), jnp.float32)
    out_type = Tokens(jax.ShapeDtypeStruct((total, width), x.dtype), scale_type)
    return launch("expert_dispatch", body, {"token": tokens}, out_type)(rows, source)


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
    return launch("expert_combine", body, {"token": tokens}, out_type)(y, rows, share)
