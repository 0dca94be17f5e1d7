"""The experts' two matrix products. A block streams 128 rows of one expert's weights past one tile of tokens."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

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
from jgdn.pallas.hopper.signals import signal, wait_for
from jgdn.pallas.sizes import FP8_MAX, GROUP
from jgdn.pallas.weights import FP8

Weights = tuple[Any, Any]  # the routed experts' Weight, with a leading E, and the shared one's
RING_BYTES = 74 * 1024  # of shared memory: three blocks to a multiprocessor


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


def _fetch_token_scales(source: Any, target: Any, arrived: Any) -> None:
    """It ends with a barrier between the threads."""
    if copied := math.prod(target.shape) % 32 == 0:  # the copy engine moves multiples of 128 bytes
        plgpu.copy_gmem_to_smem(source, target, arrived)
    else:
        for i in range(target.shape[0]):
            target[i] = load(source.at[i], lane_layout(target.shape[1]))
    plgpu.commit_smem()
    if copied:
        plgpu.barrier_wait(arrived)


def _multiply(
    weights: Weights,
    expert: jax.Array,
    rows: tuple[Any, Any],
    x: Tokens,
    tokens: Any,
    wait: Callable[[], None] | None = None,
) -> list[jax.Array]:
    """For each of two runs of TILE weight rows, its product with the tokens: f32[TILE, tokens].

    The first weights are asked for before `wait` is called, and the tokens after.
    """
    dtype, inner, layout = x.values.dtype, x.values.shape[1], plgpu.Layout.WGMMA
    group = TILE if x.scale is None else inner // x.scale.shape[0]  # inner columns that are scaled together
    span = math.gcd(inner, GROUP // dtype.itemsize)
    shape, steps = (TILE, tokens.size), inner // span
    stages = min(steps, max(2, RING_BYTES // ((2 * TILE + tokens.size) * span * dtype.itemsize + 1024)))

    def stream(w_ring: Any, x_ring: Any, scales: Any, w_scales: Any, full: Any, scaled: Any) -> list[jax.Array]:
        def fetch_weights(step: jax.Array) -> None:
            stage, columns = lax.rem(step, stages), pl.ds(step * span, span)

            def fetch_from(matrix: Any) -> None:
                for i, row in enumerate(rows):
                    plgpu.copy_gmem_to_smem(matrix.at[pl.ds(row, TILE), columns], w_ring.at[stage, i], full.at[stage])
                    if tokens.size <= TILE // 2:  # with more, many experts have a second tile
                        read_once()

            _with_matrix(weights, expert, fetch_from)

        def fetch_tokens(step: jax.Array) -> None:
            stage, columns = lax.rem(step, stages), pl.ds(step * span, span)
            plgpu.copy_gmem_to_smem(x.values.at[tokens, columns], x_ring.at[stage], full.at[stage])

        def fetch(step: jax.Array) -> None:
            fetch_weights(step)
            fetch_tokens(step)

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

        pl.loop(0, stages)(fetch_weights if wait else fetch)
        if x.scale is not None:
            for i, row in enumerate(rows):
                _fetch_weight_scales(weights, expert, row, w_scales.at[i])
        if wait:
            wait()
            pl.loop(0, stages)(fetch_tokens)
        if x.scale is not None:
            _fetch_token_scales(x.scale.at[:, tokens], scales, scaled)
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


def _gate_up(weights: Weights, expert: Any, block: Any, x: Tokens, tokens: Any, out: Tokens, out_rows: Any) -> None:
    layout = _token_layout()
    gate, up = _multiply(weights, expert, (block * TILE, block * TILE + out.values.shape[1]), x, tokens)

    def store(buffer: Any) -> None:
        hidden = load(buffer, layout)
        if out.scale is not None:
            peak = lax.max(lax.abs(hidden).max(1), 1e-30)
            out.scale[block, out_rows] = peak * (1 / FP8_MAX)
            hidden *= spread(FP8_MAX / peak, hidden.shape, 0, layout)
        out.values[out_rows, pl.ds(block * TILE, TILE)] = hidden.astype(out.values.dtype)

    _by_token([gate * up * (0.5 + 0.5 * lax.tanh(0.5 * gate))], store)


class Job(NamedTuple):
    """One expert's work on one tile of tokens."""

    expert: jax.Array
    tokens: Any  # the tile's rows of the input
    counter: jax.Array  # its place among the signals
    store: Callable[[Any, Any, Any], None]  # (the output, some columns, their values f32[tokens, GROUP])


def _both_products(
    find: Callable[[Any, jax.Array, Callable[[Job], None]], None],
    tables: Any,
    jobs: int,
    tile: int,
    x: Tokens,
    weights: tuple[Weights, Weights],
    signals: jax.Array,
    out_type: Any,
) -> jax.Array:
    """In one launch, so that the second products' weights are on their way while the last of the first ones end.

    `find(tables, number, serve)` calls `serve(job)`, unless there is no job of that number.
    """
    hidden_type = _hidden_type(jobs * tile, weights[1])
    firsts, seconds = hidden_type.values.shape[1] // TILE, x.values.shape[1] // GROUP  # blocks of a job

    def body(tables: Any, x: Tokens, weights: Any, signals: Any, outputs: tuple[Any, Tokens]) -> None:
        (gate_up, down), (out, hidden), index = weights, outputs, lax.axis_index("block")

        def first(number: jax.Array, block: jax.Array, job: Job) -> None:
            _gate_up(gate_up, job.expert, block, x, job.tokens, hidden, pl.ds(number * tile, tile))
            signal(signals, job.counter)

        def second(number: jax.Array, block: jax.Array, job: Job) -> None:
            row, wait = block * GROUP, functools.partial(wait_for, signals, job.counter, firsts)
            parts = _multiply(down, job.expert, (row, row + TILE), hidden, pl.ds(number * tile, tile), wait)
            _by_token(parts, functools.partial(job.store, out, pl.ds(row, GROUP)))

        def run(product: Callable[..., None], index: jax.Array, blocks: int) -> None:
            number = lax.div(index, blocks)
            find(tables, number, functools.partial(product, number, lax.rem(index, blocks)))

        lax.cond(
            index < jobs * firsts,
            lambda: run(first, index, firsts),
            lambda: run(second, index - jobs * firsts, seconds),
        )

    kernel = launch("expert_products", body, {"block": jobs * (firsts + seconds)}, (out_type, hidden_type))
    return kernel(tables, x, weights, jax.new_ref(signals))[0]


def sorted_tokens(x: Tokens, gate_up: Weights, down: Weights, owners: jax.Array, signals: jax.Array) -> jax.Array:
    """Each tile of x's rows through the expert that `owners` gives it."""
    tile = len(x.values) // len(owners)

    def find(owners: Any, number: jax.Array, serve: Callable[[Job], None]) -> None:
        expert, tokens = owners[number], pl.ds(number * tile, tile)

        def store(out: Any, columns: Any, buffer: Any) -> None:
            out[tokens, columns] = load(buffer, _token_layout()).astype(out.dtype)

        pl.when(expert >= 0)(lambda: serve(Job(expert, tokens, number, store)))

    out_type = jax.ShapeDtypeStruct(x.values.shape, jnp.bfloat16)
    return _both_products(find, owners, len(owners), tile, x, (gate_up, down), signals, out_type)


def few_tokens(x: Tokens, gate_up: Weights, down: Weights, routes: Routes, choices: int) -> jax.Array:
    """The weighted output of each token's each choice: [choices, T, D].

    An expert's job goes to the first place in the routing table that names it, and takes all the tokens.
    """
    tokens, width = x.values.shape

    def find(tables: tuple[Any, Any], number: jax.Array, serve: Callable[[Job], None]) -> None:
        (table, share), layout, end = tables, lane_layout(CHOICES), tokens * CHOICES
        place = lax.div(number, choices) * CHOICES + lax.rem(number, choices)
        # Places are negated, because only a maximum over a warp is lowered to one instruction.
        experts, places, own_share = load(table, layout), -iota(table.shape, 0, layout), share[place]
        expert = jnp.where(places == -place, experts, -1).max()

        def next_user(start: Any) -> jax.Array:
            return -jnp.where((experts == expert) & (places <= -start), places, -end).max()

        def store(out: Any, columns: Any, buffer: Any) -> None:
            def one(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
                user, weight = carry
                token, following = pl.ds(lax.div(user, CHOICES), 1), next_user(user + 1)
                y = weight * load(buffer.at[token], column_layout())
                out[lax.rem(user, CHOICES), token, columns] = y.astype(out.dtype)
                return following, share[lax.min(following, end - 1)]

            lax.while_loop(lambda carry: carry[0] < end, one, (place, own_share))

        pl.when((expert >= 0) & (next_user(0) == place))(lambda: serve(Job(expert, pl.ds(0, tokens), place, store)))

    table, share, signals = (each.reshape(-1) for each in (routes.expert, routes.share, routes.signals))
    out_type = jax.ShapeDtypeStruct((choices, tokens, width), jnp.bfloat16)
    return _both_products(find, (table, share), tokens * choices, tokens, x, (gate_up, down), signals, out_type)
