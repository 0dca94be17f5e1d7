"""The experts' two matrix products. A block streams 128 rows of one expert's weights past one tile of tokens."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.pallas.hopper.expert_routing import CHOICES, Routes, Tokens
from jgdn.pallas.hopper.mosaic import pl, plgpu
from jgdn.pallas.hopper.registers import (
    TILE,
    column_layout,
    iota,
    lane_layout,
    launch,
    load,
    read_once,
    spread,
    store_transposed,
    swizzled,
)
from jgdn.pallas.sizes import FP8_MAX, GROUP
from jgdn.pallas.weights import FP8

Weights = tuple[Any, Any]  # the routed experts' Weight, with a leading E, and the shared one's
UP_RING, DOWN_RING = 112 * 1024, 74 * 1024  # bytes of shared memory: two and three blocks to a multiprocessor


def _with_matrix(weights: Weights, expert: jax.Array, use: Callable[[Any], None]) -> None:
    routed, shared = (weight.w for weight in weights)
    lax.cond(expert < routed.shape[0], lambda: use(routed.at[expert]), lambda: use(shared))


def _fetch_weight_scales(weights: Weights, expert: jax.Array, row: jax.Array, target: Any) -> None:
    """Of each block along one weight row."""
    routed, shared = (weight.scale for weight in weights)
    block, last, layout = lax.div(row, GROUP), routed.shape[0] - 1, lane_layout(shared.shape[1])
    sources = routed.at[lax.min(expert, last), block], shared.at[block]
    if shared.shape[1] > 1:
        target[...] = jnp.where(expert <= last, *(load(source, layout) for source in sources))
    else:  # a vector of one cannot be stored
        target[0] = jnp.where(expert <= last, *(source[0] for source in sources))


def _prefetch(matrix: Any, row: jax.Array) -> None:
    span = math.gcd(matrix.shape[1], 256)
    pl.loop(0, matrix.shape[1], step=span)(lambda i: plgpu.async_prefetch(matrix.at[pl.ds(row, GROUP), pl.ds(i, span)]))


def _multiply(
    weights: Weights, expert: jax.Array, rows: tuple[Any, Any], x: Tokens, tokens: Any, ring_bytes: int
) -> list[jax.Array]:
    """For each of two runs of TILE weight rows, its product with the tokens: f32[TILE, tokens]."""
    dtype, inner, layout = x.values.dtype, x.values.shape[1], plgpu.Layout.WGMMA
    group = TILE if x.scale is None else inner // x.scale.shape[0]  # inner columns that are scaled together
    span = math.gcd(inner, GROUP // dtype.itemsize)
    shape, steps = (TILE, tokens.size), inner // span
    stages = min(steps, max(2, ring_bytes // ((2 * TILE + tokens.size) * span * dtype.itemsize + 1024)))

    def stream(w_ring: Any, x_ring: Any, scales: Any, w_scales: Any, full: Any, scaled: Any) -> list[jax.Array]:
        def fetch(step: jax.Array) -> None:
            stage, columns = lax.rem(step, stages), pl.ds(step * span, span)

            def fetch_weights(matrix: Any) -> None:
                for i, row in enumerate(rows):
                    plgpu.copy_gmem_to_smem(matrix.at[pl.ds(row, TILE), columns], w_ring.at[stage, i], full.at[stage])
                    if tokens.size <= TILE // 2:  # with more, many experts have a second tile
                        read_once()

            _with_matrix(weights, expert, fetch_weights)
            plgpu.copy_gmem_to_smem(x.values.at[tokens, columns], x_ring.at[stage], full.at[stage])

        def add(stage: jax.Array, first: jax.Array, offsets: range, totals: list[jax.Array]) -> list[jax.Array]:
            pieces, totals = [(offset, i) for offset in offsets for i in range(2)], list(totals)

            def products(*accumulators: Any) -> list[jax.Array]:
                for (offset, i), acc in zip(pieces, accumulators, strict=True):
                    columns = pl.ds(offset, group)
                    plgpu.wgmma(acc, w_ring.at[stage, i, :, columns], x_ring.at[stage, :, columns].T)
                return [acc[...] for acc in accumulators]

            parts = pl.run_scoped(products, *[plgpu.ACC(shape)] * len(pieces))
            for (offset, i), part in zip(pieces, parts, strict=True):
                if x.scale is not None:
                    factor = load(scales.at[lax.div(first + offset, group)], layout.reduce(0))
                    part *= spread(factor * w_scales[i, lax.div(first + offset, GROUP)], shape, 1, layout)
                totals[i] += part
            return totals

        def step(i: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
            stage = lax.rem(i, stages)
            plgpu.barrier_wait(full.at[stage])
            offsets, batch = range(0, span, group), max(1, 64 // tokens.size)
            for start in range(0, len(offsets), batch):
                totals = add(stage, i * span, offsets[start : start + batch], totals)
            if steps > stages:
                plgpu.commit_smem()
                pl.when(i + stages < steps)(lambda: fetch(i + stages))
            return totals

        pl.loop(0, stages)(fetch)
        if x.scale is not None:
            copied = math.prod(scales.shape) % 32 == 0  # the copy engine moves multiples of 128 bytes
            if copied:
                plgpu.copy_gmem_to_smem(x.scale.at[:, tokens], scales, scaled)
            else:
                for i in range(scales.shape[0]):
                    scales[i] = load(x.scale.at[i, tokens], lane_layout(tokens.size))
            for i, row in enumerate(rows):
                _fetch_weight_scales(weights, expert, row, w_scales.at[i])
            plgpu.commit_smem()
            if copied:
                plgpu.barrier_wait(scaled)
        totals = lax.fori_loop(0, steps, step, [plgpu.layout_cast(jnp.zeros(shape, jnp.float32), layout)] * 2)
        plgpu.commit_smem()  # the ring's memory is used again
        return totals

    return pl.run_scoped(
        stream,
        swizzled((stages, 2, TILE, span), dtype, group * dtype.itemsize),
        swizzled((stages, tokens.size, span), dtype, group * dtype.itemsize),
        plgpu.SMEM((inner // group, tokens.size), jnp.float32),
        plgpu.SMEM((2, pl.cdiv(inner, GROUP)), jnp.float32),
        plgpu.Barrier(num_arrivals=3, num_barriers=stages),
        plgpu.Barrier(),
    )


def _by_token(parts: list[jax.Array], use: Callable[[Any], None]) -> None:
    """Hands `use` the parts, transposed and side by side, in shared memory: f32[tokens, parts * TILE]."""

    def turn(buffer: Any) -> None:
        for i, part in enumerate(parts):
            store_transposed(buffer.at[:, pl.ds(i * TILE, TILE)], part)
        plgpu.commit_smem()
        use(buffer.at[:, : len(parts) * TILE])
        plgpu.commit_smem()  # the buffer's memory is used again

    # Four spare columns spread the transposed stores over all banks.
    pl.run_scoped(turn, plgpu.SMEM((parts[0].shape[1], len(parts) * TILE + 4), jnp.float32))


def _token_layout() -> Any:
    """For [tokens, n * TILE]: half a warp has one token."""
    return plgpu.Layout.TILED(plgpu.Tiling(((8, TILE), (2, TILE), (4,))), (-5,), (-3, -2), -1)


def _hidden_type(rows: int, down: Weights) -> Tokens:
    """In FP8 it has a scale for each TILE columns, since that is what one block computes."""
    w = down[1].w
    scale = jax.ShapeDtypeStruct((w.shape[1] // TILE, rows), jnp.float32) if w.dtype == FP8 else None
    return Tokens(jax.ShapeDtypeStruct((rows, w.shape[1]), w.dtype), scale)


def _gate_up(weights: Weights, expert: jax.Array, x: Tokens, tokens: Any, out: Tokens, out_rows: Any) -> None:
    block, layout = lax.axis_index("block"), _token_layout()
    gate, up = _multiply(weights, expert, (block * TILE, block * TILE + out.values.shape[1]), x, tokens, UP_RING)

    def store(buffer: Any) -> None:
        hidden = load(buffer, layout)
        if out.scale is not None:
            peak = lax.max(lax.abs(hidden).max(1), 1e-30)
            out.scale[block, out_rows] = peak * (1 / FP8_MAX)
            hidden *= spread(FP8_MAX / peak, hidden.shape, 0, layout)
        out.values[out_rows, pl.ds(block * TILE, TILE)] = hidden.astype(out.values.dtype)

    _by_token([gate * up * (0.5 + 0.5 * lax.tanh(0.5 * gate))], store)


def _down(weights: Weights, expert: jax.Array, hidden: Tokens, tokens: Any, store: Callable[[Any, Any], None]) -> None:
    row = lax.axis_index("block") * GROUP
    parts = _multiply(weights, expert, (row, row + TILE), hidden, tokens, DOWN_RING)
    _by_token(parts, functools.partial(store, pl.ds(row, GROUP)))


def sorted_tokens(x: Tokens, gate_up: Weights, down: Weights, owners: jax.Array) -> jax.Array:
    """Each tile of x's rows through the expert that `owners` gives it."""
    (rows, width), hidden_type = x.values.shape, _hidden_type(len(x.values), down)
    tile = rows // len(owners)

    def first(owners: Any, x: Tokens, weights: Weights, out: Tokens) -> None:
        expert, tokens = owners[lax.axis_index("tile")], pl.ds(lax.axis_index("tile") * tile, tile)
        pl.when(expert >= 0)(lambda: _gate_up(weights, expert, x, tokens, out, tokens))

    def second(owners: Any, hidden: Tokens, weights: Weights, out: Any) -> None:
        expert, tokens = owners[lax.axis_index("tile")], pl.ds(lax.axis_index("tile") * tile, tile)

        def store(columns: Any, buffer: Any) -> None:
            out[tokens, columns] = load(buffer, _token_layout()).astype(out.dtype)

        pl.when(expert >= 0)(lambda: _down(weights, expert, hidden, tokens, store))

    grid = {"tile": len(owners), "block": hidden_type.values.shape[1] // TILE}
    hidden = launch("expert_gate_up", first, grid, hidden_type)(owners, x, gate_up)
    grid, out_type = {"tile": len(owners), "block": width // GROUP}, jax.ShapeDtypeStruct((rows, width), jnp.bfloat16)
    return launch("expert_down", second, grid, out_type)(owners, hidden, down)


def _serve_expert(table: Any, serve: Callable[[jax.Array, jax.Array, Callable[[Any], jax.Array]], None]) -> None:
    """Calls `serve(place, expert, next_user)` if this block's place in the routing table is its expert's first.

    `next_user(start)` is the first place from `start` on that names the same expert.
    """
    layout, end = lane_layout(CHOICES), table.shape[0]
    place = lax.axis_index("token") * CHOICES + lax.axis_index("choice")
    # Places are negated, because only a maximum over a warp is lowered to one instruction.
    experts, places = load(table, layout), -iota(table.shape, 0, layout)
    expert = jnp.where(places == -place, experts, -1).max()

    def next_user(start: Any) -> jax.Array:
        return -jnp.where((experts == expert) & (places <= -start), places, -end).max()

    pl.when((expert >= 0) & (next_user(0) == place))(lambda: serve(place, expert, next_user))


def few_tokens(x: Tokens, gate_up: Weights, down: Weights, routes: Routes, choices: int) -> jax.Array:
    """The weighted output of each token's each choice: [choices, T, D]."""
    (tokens, width), table = x.values.shape, routes.expert.reshape(-1)
    hidden_type = _hidden_type(tokens * choices * tokens, down)
    inner = hidden_type.values.shape[1]

    def hidden_rows(place: jax.Array) -> Any:
        return pl.ds((lax.div(place, CHOICES) * choices + lax.rem(place, CHOICES)) * tokens, tokens)

    def first(table: Any, x: Tokens, weights: Weights, down: Weights, out: Tokens) -> None:
        def prefetch(matrix: Any) -> None:
            blocks = pl.loop(lax.axis_index("block"), width // GROUP, step=inner // TILE)
            blocks(lambda i: _prefetch(matrix, i * GROUP))

        def serve(place: jax.Array, expert: jax.Array, _: Any) -> None:
            _gate_up(weights, expert, x, pl.ds(0, tokens), out, hidden_rows(place))
            # The first token's second matrices reach the L2 cache while the next kernel is being launched.
            pl.when(place < CHOICES)(lambda: _with_matrix(down, expert, prefetch))

        _serve_expert(table, serve)

    def second(table: Any, share: Any, hidden: Tokens, weights: Weights, out: Any) -> None:
        def serve(place: jax.Array, expert: jax.Array, next_user: Callable[[Any], jax.Array]) -> None:
            own_share = share[place]

            def store(columns: Any, buffer: Any) -> None:
                def one(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
                    user, weight = carry
                    token, following = pl.ds(lax.div(user, CHOICES), 1), next_user(user + 1)
                    y = weight * load(buffer.at[token], column_layout())
                    out[lax.rem(user, CHOICES), token, columns] = y.astype(out.dtype)
                    return following, share[lax.min(following, share.shape[0] - 1)]

                lax.while_loop(lambda carry: carry[0] < table.shape[0], one, (place, own_share))

            _down(weights, expert, hidden, hidden_rows(place), store)

        _serve_expert(table, serve)

    grid = {"token": tokens, "choice": choices, "block": inner // TILE}
    hidden = launch("expert_gate_up", first, grid, hidden_type)(table, x, gate_up, down)
    grid = {"token": tokens, "choice": choices, "block": width // GROUP}
    out_type = jax.ShapeDtypeStruct((choices, tokens, width), jnp.bfloat16)
    return launch("expert_down", second, grid, out_type)(table, routes.share.reshape(-1), hidden, down)
