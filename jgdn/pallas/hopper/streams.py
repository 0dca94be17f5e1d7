"""Mixing the residual streams of many tokens, as two warp-specialised GEMMs. Neither norms nor gates are stored.

    down    grid (tiles of tokens, K splits). It adds y to a stream on the way to the tensor cores. A stream's RMS is
            one factor for a token, so it is left to `stream_sums`
    up      grid (tiles of tokens, runs of columns). The gates of 64 columns are multiplied one stream at a time, and
            the gated mean is summed in registers

Each of a `Ring`'s consumers has 64 tokens. A stage holds 64 columns of one stream, and results leave through its place.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.sizes import GROUP
from jgdn.pallas.activation import Activation
from jgdn.pallas.common import launching, mma
from jgdn.pallas.common import streams as common
from jgdn.pallas.common.groups import Ref, activation_type, round_rows
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import TILE, f32, load, per_row, spread, store_transposed, swizzled
from jgdn.pallas.common.streams import STREAMS
from jgdn.pallas.hopper import PROCESSORS
from jgdn.pallas.hopper.ring import CONSUMERS, Ring, launch, own_rows, specialise
from jgdn.pallas.hopper.stream_sums import Factors, Sums, add_up
from jgdn.pallas.stream_state import MixWeights, Streams
from jgdn.pallas.weights import FP8

TOKENS = CONSUMERS * TILE  # of a tile
ROOM = 225 * 1024  # of shared memory
MOST_RANK = 256  # the widest matmul on the tensor cores
MOST_TERMS = 4  # of y, which a stage holds all of
MOST_PARTS = 8  # of a stream in `down`
START = 3  # a block's start and end take as long as so many steps

Copies = Callable[[jax.Array], dict[int, Ref]]  # for a step, the source of each of some buffers of the ring


def mix_streams(
    y: jax.Array, streams: Streams, weights: MixWeights, *, eps: float, fp8: bool
) -> tuple[Activation, Streams]:
    if len(streams.values) <= common.FEW or len(weights.down) > MOST_RANK or len(y) > MOST_TERMS:
        return common.mix_streams(y, streams, weights, eps=eps, fp8=fp8)
    values, sums = _add_down(y, streams, weights)
    factors = add_up(sums, y.shape[2], eps)
    inject = streams.inject if factors.inject is None else factors.inject
    return _up_mean(factors, values, weights, fp8), Streams(values, inject)


def _parts(blocks: int, steps: int, most: int) -> int:
    """Into how many each block's steps are divided, so that the last SM ends soonest. It divides `most`."""
    divisors = (parts for parts in range(1, most + 1) if most % parts == 0)
    return min(divisors, key=lambda parts: pl.cdiv(blocks * parts, PROCESSORS) * (steps // parts + START))


def _tile(tokens: int) -> tuple[Any, Any]:
    """The block's tokens, and a consumer's. The last tile overlaps its neighbour, and writes the same bits there."""
    first = lax.min(lax.axis_index("tokens") * TOKENS, tokens - TOKENS)
    return pl.ds(first, TOKENS), pl.ds(first + own_rows().start, TILE)


def _ring(matrices: list[tuple[int, int]], steps: int, room: int) -> Ring:
    """A stage has the norm's weights, a tile of the stream, and these."""
    matrices = [(TOKENS, TILE), *matrices]
    stages = min(steps, room // (4 * TILE + sum(2 * math.prod(shape) for shape in matrices)))
    buffers = [plgpu.SMEM((stages, TILE), jnp.float32), *(swizzled((stages, *shape)) for shape in matrices)]
    return Ring.of(buffers, len(buffers))


def _produce(ring: Ring, steps: int, weights: Copies, inputs: Copies, first: Callable[[], None] = lambda: None) -> None:
    """The first weights are asked for before the kernel awaits its inputs."""

    def fill(copies: Copies, step: jax.Array) -> None:
        for buffer, source in copies(step).items():
            plgpu.copy_gmem_to_smem(source, ring.stage(step)[buffer], ring.filled(step))

    pl.loop(0, ring.stages)(functools.partial(fill, weights))
    launching.await_inputs()
    launching.let_next_start()
    first()
    pl.loop(0, ring.stages)(functools.partial(fill, inputs))

    @pl.loop(ring.stages, steps)
    def _(step: jax.Array) -> None:
        ring.claim(step)
        plgpu.commit_smem()  # the stage was read by ordinary loads
        fill(inputs, step)
        fill(weights, step)

    ring.drain(steps)


def _own(buffer: Ref) -> jax.Array:
    return f32(plgpu.load(buffer.at[own_rows()], layout=plgpu.Layout.WGMMA))


def _gain(norm: Ref) -> jax.Array:
    return spread(1 + load(norm, plgpu.Layout.WGMMA.reduce(0)), (TILE, TILE), 1, plgpu.Layout.WGMMA)


def _store(x: jax.Array, buffer: Ref, target: Ref) -> None:
    buffer[own_rows()] = x.astype(buffer.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(buffer.at[own_rows()], target)


def _add_down(y: jax.Array, streams: Streams, weights: MixWeights) -> tuple[jax.Array, Sums]:
    """The streams' new values, and their sums."""
    (terms, tokens, width), rank = y.shape, len(weights.down)
    tiles = pl.cdiv(tokens, TOKENS)
    parts = _parts(tiles * STREAMS, width // TILE, math.gcd(width // TILE, MOST_PARTS))
    splits, steps = STREAMS * parts, width // TILE // parts
    # A matmul has at least 8 rows. So `inject` comes with a row for each stream's piece, and all are multiplied.
    matrices = [weights.down] + ([] if weights.inject is None else [weights.inject.reshape(-1, width)])

    def body(y: Ref, old: Streams, norm: Ref, matrices: list[Ref], out: tuple[Ref, Sums], ring: Ring) -> None:
        (values, sums), (tile, mine), split = out, _tile(tokens), lax.axis_index("split")
        by_token = plgpu.Layout.WGMMA.reduce(1)

        def columns(step: jax.Array) -> list[Any]:
            """Among all the streams', and in one."""
            return [pl.ds((piece * steps + step) * TILE, TILE) for piece in (split, lax.rem(split, parts))]

        def weight_copies(step: jax.Array) -> dict[int, Ref]:
            own = (matrix.at[:, at] for matrix, at in zip(matrices, columns(step), strict=False))
            return {0: norm.at[columns(step)[0]]} | dict(enumerate(own, 2 + terms))

        def input_copies(step: jax.Array) -> dict[int, Ref]:
            wide, narrow = columns(step)
            return dict(enumerate([old.values.at[tile, wide], *(y.at[i, tile, narrow] for i in range(terms))], 1))

        def consume(*totals: Ref) -> None:
            inject = per_row(load(old.inject.at[mine, lax.div(split, parts)], by_token), TILE)

            def add(step: jax.Array, squares: jax.Array) -> jax.Array:
                norm, held, *rest = ring.take(step)
                new = (_own(held) + inject * functools.reduce(lax.add, map(_own, rest[:terms]))).astype(jnp.bfloat16)
                _store(new, held, values.at[mine, columns(step)[0]])
                left = (f32(new) * _gain(norm)).astype(jnp.bfloat16)
                for total, right in zip(totals, rest[terms:], strict=True):
                    plgpu.wgmma(total, left, right.T)
                squares += (f32(new) * f32(new)).sum(axis=1)
                plgpu.wgmma_wait(0)
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                ring.release(step)
                return squares

            squares = lax.fori_loop(0, steps, add, plgpu.layout_cast(jnp.zeros(TILE, jnp.float32), by_token))
            low = totals[0][...]
            for i in range(rank // TILE):
                plgpu.wait_smem_to_gmem(ring.stages - 1, wait_read_only=True)
                target = sums.low.at[split, mine, pl.ds(i * TILE, TILE)]
                _store(mma.columns(low, i * TILE, TILE), ring.stage(i)[1], target)
            sums.squares[split, mine] = squares
            if sums.inject is not None:
                store_transposed(sums.inject.at[split, :, mine], totals[1][...])

        specialise(
            lambda: _produce(ring, steps, weight_copies, input_copies),
            lambda: pl.run_scoped(consume, *(plgpu.ACC((TILE, matrix.shape[0])) for matrix in matrices)),
        )

    array = jax.ShapeDtypeStruct
    inject = None if weights.inject is None else array((splits, STREAMS**2, tokens), jnp.float32)
    sums = Sums(array((splits, tokens), jnp.float32), array((splits, tokens, rank), jnp.bfloat16), inject)
    ring = _ring([(TOKENS, TILE)] * terms + [(len(matrix), TILE) for matrix in matrices], steps, ROOM)
    out_type = array(streams.values.shape, jnp.bfloat16), sums
    kernel = launch("streams_add_down", body, {"tokens": tiles, "split": splits}, out_type, ring)
    return kernel(y, streams, weights.norm, matrices)


def _up_mean(factors: Factors, values: jax.Array, weights: MixWeights, fp8: bool) -> Activation:
    """The gated mean."""
    (tokens, rank), width, runs = factors.low.shape, len(weights.up) // STREAMS, GROUP // TILE
    tiles = pl.cdiv(tokens, TOKENS)
    parts = _parts(tiles, STREAMS * width // TILE, width // GROUP)
    groups = width // GROUP // parts
    steps = groups * runs * STREAMS

    def body(factors: Factors, values: Ref, norm: Ref, up: Ref, x: Activation, ring: Ring, *scratch: Any) -> None:
        (low, loaded, staging), (tile, mine), first = scratch, _tile(tokens), lax.axis_index("part") * groups

        def columns(step: jax.Array) -> Any:
            return pl.ds(lax.rem(step, STREAMS) * width + first * GROUP + lax.div(step, STREAMS) * TILE, TILE)

        def producer() -> None:
            _produce(
                ring,
                steps,
                lambda step: {0: norm.at[columns(step)], 2: up.at[columns(step)]},
                lambda step: {1: values.at[tile, columns(step)]},
                lambda: plgpu.copy_gmem_to_smem(factors.low.at[tile], low, loaded),
            )

        def gated(sizes: list[jax.Array], step: jax.Array, logits: Ref) -> jax.Array:
            """One stream's term of the mean. A sigmoid is (1 + tanh(x / 2)) / 2."""
            stream, (norm, held, right) = lax.rem(step, STREAMS), ring.take(step)
            plgpu.wgmma(logits, low.at[own_rows()], right.T)
            own_size = functools.reduce(lax.add, [jnp.where(stream == i, each, 0) for i, each in enumerate(sizes)])
            size = per_row(own_size * (0.5 / STREAMS), TILE)
            own, halved = _own(held) * _gain(norm), 0.5 * logits[...]
            pl.when(stream < STREAMS - 1)(lambda: ring.release(step))
            return own * (jnp.tanh(halved) * size + size)

        def mean(sizes: list[jax.Array], run: jax.Array) -> jax.Array:
            def add(step: jax.Array, total: jax.Array) -> jax.Array:
                return total + pl.run_scoped(functools.partial(gated, sizes, step), plgpu.ACC((TILE, TILE)))

            end = (run + 1) * STREAMS
            total = lax.fori_loop(end - STREAMS, end, add, mma.zeros(TILE, TILE))
            _store(total, ring.stage(end - 1)[1], x.values.at[mine, pl.ds(first * GROUP + run * TILE, TILE)])
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            ring.release(end - 1)
            return total

        def consumer() -> None:
            sizes = [load(factors.sizes.at[i, mine], plgpu.Layout.WGMMA.reduce(1)) for i in range(STREAMS)]
            plgpu.barrier_wait(loaded)

            @pl.loop(0, groups)
            def _(group: jax.Array) -> None:
                means = [mean(sizes, group * runs + run) for run in range(runs)]
                if fp8:
                    rounded, scale = round_rows(mma.side_by_side(means), plgpu.Layout.WGMMA)
                    _store(rounded, staging, x.fp8.at[mine, pl.ds((first + group) * GROUP, GROUP)])
                    x.scale[first + group, mine] = scale

        specialise(producer, consumer)

    held = swizzled((TOKENS, rank)), plgpu.Barrier()
    ring = _ring([(TILE, rank)], steps, ROOM - TOKENS * (2 * rank + GROUP))
    out_type, staging = activation_type(tokens, width, values=True, fp8=fp8), swizzled((TOKENS, GROUP), FP8)
    kernel = launch("streams_up_mean", body, {"tokens": tiles, "part": parts}, out_type, ring, *held, staging)
    return kernel(factors, values, weights.norm, weights.up)
