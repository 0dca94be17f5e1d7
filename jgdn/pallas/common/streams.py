"""Mixing four residual streams: a fused add and RMSNorm, the low-rank gate's two matmuls, and the gated mean.

With few tokens the time is that of reading the weights, so every block has its weights in registers before it awaits
its inputs, and then loops over its tiles of 8 tokens. Each block is one warpgroup.

    the norm    grid (tokens, streams). It also gives each stream's term of the next `inject`
    down        grid (tiles of tokens, K splits, runs of 16 of the rank). The warps split K further, and
                add up through shared memory
    up          grid (tiles of tokens, runs of 16 columns). A warp has one stream's gates. Shared memory: the tokens'
                low-rank inputs and then their gates, with a barrier after each

With many tokens both matmuls are cuBLAS's, and the gated mean is an elementwise kernel of `groups`.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.sizes import FP8_MAX, GROUP
from jgdn.pallas.activation import Activation
from jgdn.pallas.cards import is_portable
from jgdn.pallas.common import direct, launching
from jgdn.pallas.common.direct import TOKENS
from jgdn.pallas.common.groups import (
    Ref,
    activation_needs,
    activation_type,
    group_layout,
    load_groups,
    map_groups,
    sigmoid,
    token_layout,
)
from jgdn.pallas.common.launching import launch
from jgdn.pallas.common.mma import synchronise
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import (
    THREADS,
    TILE,
    WARPS,
    column_layout,
    f32,
    lane_layout,
    load,
    spread,
    store_transposed,
)
from jgdn.pallas.common.rounding import fma
from jgdn.pallas.stream_state import MixWeights, Streams
from jgdn.pallas.weights import FP8, WITH_VALUES

STREAMS = WARPS
FEW = 128  # tokens. With more, cuBLAS is quicker
SPAN, MOST_RANK = 2048, 512  # inner columns of a block's weights in `down` and in `up`: half of its registers
ROWS = TILE // WARPS  # of the rank, in a block of `down`
CHAINS = 4  # of `mma`s in a warp, which has its SM's quarter to itself
COLUMNS = TILE // STREAMS  # of the result, in a block of `up`


def mix_streams_needs(y: jax.Array, streams: Streams, weights: MixWeights, **_: Any) -> dict[str, bool]:
    rank = len(weights.down)
    return activation_needs(jax.ShapeDtypeStruct(y.shape[1:], streams.values.dtype)) | {
        f"{STREAMS} streams": streams.inject.shape[1] == STREAMS,
        "weights in bfloat16": weights.down.dtype == weights.up.dtype == jnp.bfloat16,
        f"a rank that is a multiple of {TILE}, up to {MOST_RANK}": rank % TILE == 0 and rank <= MOST_RANK,
    }


def mix_streams(
    y: jax.Array, streams: Streams, weights: MixWeights, *, eps: float, fp8: bool
) -> tuple[Activation, Streams]:
    if len(streams.values) <= FEW:
        return mix_streams_in_tiles(y, streams, weights, eps=eps, fp8=fp8)
    values, normed, terms = _add_norm(y, streams, weights, eps)
    low = jax.nn.silu(jnp.einsum("tk,rk->tr", normed, weights.down, preferred_element_type=jnp.float32) / STREAMS)
    gates = jnp.einsum("tr,kr->tk", low.astype(normed.dtype), weights.up)

    def gated_mean(tokens: Any, group: jax.Array, normed: Ref, gates: Ref) -> jax.Array:
        pieces = [(tokens, pl.ds(stream * y.shape[2] + group * GROUP, GROUP)) for stream in range(STREAMS)]
        return mean([load_groups(normed.at[own]) * sigmoid(load_groups(gates.at[own])) for own in pieces])

    x = map_groups(gated_mean, normed, gates, shape=y.shape[1:], fp8=fp8 and WITH_VALUES, name="streams_mean")
    return x, Streams(values, streams.inject if terms is None else 2 * jax.nn.sigmoid(terms.mean(axis=0)))


def mix_streams_in_tiles(
    y: jax.Array, streams: Streams, weights: MixWeights, *, eps: float, fp8: bool
) -> tuple[Activation, Streams]:
    """For any number of tokens. A token's bits depend on no other."""
    values, normed, terms = _add_norm(y, streams, weights, eps)
    x, inject = _up(_down(normed, weights.down), normed, weights.up, terms, fp8 and not is_portable())
    return x, Streams(values, streams.inject if inject is None else inject.reshape(-1, STREAMS))


def mean(terms: list[jax.Array]) -> jax.Array:
    return functools.reduce(lax.add, terms) * (1 / STREAMS)


def _add_norm(y: jax.Array, streams: Streams, weights: MixWeights, eps: float) -> tuple[jax.Array, jax.Array, Any]:
    """The streams' new values, their norms, and each stream's product with the weights of `inject`: f32[S, T, S]."""
    splits, tokens, width = y.shape
    blocks, matrix = min(tokens, 1024), column_layout(math.gcd(width // THREADS, 8))
    vector = matrix.reduce(0)

    def body(y: Ref, old: Streams, norm: Ref, inject: Ref, values: Ref, normed: Ref, terms: Ref) -> None:
        stream = lax.axis_index("stream")
        own = pl.ds(stream * width, width)
        gain, weight = load(norm.at[own], vector), None if inject is None else load(inject.at[:, own], matrix)
        launching.await_inputs()

        @pl.loop(lax.axis_index("token"), tokens, step=blocks)
        def _(token: jax.Array) -> None:
            added = functools.reduce(lax.add, [f32(load(y.at[split, token], vector)) for split in range(splits)])
            total = fma(old.inject[token, stream], added, f32(load(old.values.at[token, own], vector)), vector)
            values[token, own] = total = total.astype(jnp.bfloat16)
            size = lax.rsqrt(lax.div((f32(total) * f32(total)).sum(), float(width)) + eps)
            normed[token, own] = result = (f32(total) * size * (1 + gain)).astype(jnp.bfloat16)
            if weight is not None:
                terms[stream, token] = (f32(weight) * spread(f32(result), weight.shape, 1, matrix)).sum(axis=1)

    wide = jax.ShapeDtypeStruct(streams.values.shape, jnp.bfloat16)
    terms = None if weights.inject is None else jax.ShapeDtypeStruct((STREAMS, tokens, STREAMS), jnp.float32)
    return launching.kernel(
        body,
        brief=True,
        starts_early=True,
        out_type=(wide, wide, terms),
        grid=(blocks, STREAMS),
        grid_names=("token", "stream"),
        compiler_params=launching.compiler_params(unsafe_no_auto_barriers=True),
        kernel_name="streams_norm",
    )(y, streams, weights.norm, weights.inject)


def _each_tile(tokens: int, blocks: int) -> Any:
    """A loop over the first token of each of this block's tiles."""
    return pl.loop(lax.axis_index("tokens") * TOKENS, tokens, step=blocks * TOKENS)


def _down(normed: jax.Array, down: jax.Array) -> jax.Array:
    """Split-K partials bf16[splits, T, rank]. They are few, since every block of `up` reads them all."""
    (tokens, width), rank, (left, right) = normed.shape, len(down), direct.split_layouts()
    span = max(size for size in range(GROUP, SPAN + 1, GROUP) if width % size == 0)
    grid = {"tokens": min(tokens // TOKENS, 2 if tokens <= 32 else 4), "split": width // span, "rows": rank // ROWS}

    def body(normed: Ref, down: Ref, out: Ref, by_warp: Ref) -> None:
        split, rows = lax.axis_index("split"), pl.ds(lax.axis_index("rows") * ROWS, ROWS)
        weight = load(down.at[rows, pl.ds(split * span, span)], left)
        launching.await_inputs()
        launching.let_next_start()  # any sooner, the weights of `up` would hold up the norm

        @_each_tile(tokens, grid["tokens"])
        def _(first: jax.Array) -> None:
            x = load(normed.at[pl.ds(first, TOKENS), pl.ds(split * span, span)], right)
            store_transposed(by_warp.at[:, :TILE], direct.split_times_transposed(weight, x, CHAINS))
            synchronise()
            terms = [load(by_warp.at[:, pl.ds(warp * ROWS, ROWS)], token_layout(ROWS)) for warp in range(WARPS)]
            out[split, pl.ds(first, TOKENS), rows] = functools.reduce(lax.add, terms).astype(out.dtype)
            synchronise()

    out_type = jax.ShapeDtypeStruct((grid["split"], tokens, rank), jnp.bfloat16)
    return launch("streams_down", body, grid, out_type, [_turned()], starts_early=True)(normed, down)


def _turned() -> Any:
    """Shared memory for a matmul's transposed result. The spare columns spread the accesses over all banks."""
    return plgpu.SMEM((TOKENS, TILE + 4), jnp.float32)


def _activated(partials: Ref) -> jax.Array:
    """The input of `up`, from a tile's partials [splits, TOKENS, rank]."""
    layout = token_layout(partials.shape[2])
    low = mean([f32(load(partials.at[split], layout)) for split in range(partials.shape[0])])
    return (low * sigmoid(low)).astype(jnp.bfloat16)


def _activate(partials: jax.Array) -> jax.Array:
    def body(partials: Ref, out: Ref) -> None:
        own = pl.ds(lax.axis_index("tokens") * TOKENS, TOKENS), pl.ds(lax.axis_index("rows") * TILE, TILE)
        out[own] = _activated(partials.at[:, *own])

    grid = {"tokens": partials.shape[1] // TOKENS, "rows": partials.shape[2] // TILE}
    return launch("streams_low", body, grid, jax.ShapeDtypeStruct(partials.shape[1:], jnp.bfloat16), brief=True)(
        partials
    )


def _up(partials: jax.Array, normed: jax.Array, up: jax.Array, terms: Any, fp8: bool) -> tuple[Activation, Any]:
    """The gated mean, and `inject` f32[T * S].

    A block has too few columns to know the largest of an FP8 group. Gates are below 1, so it scales by a bound: the
    largest mean of the streams' magnitudes. That costs a floating-point format some range, and no precision.
    """
    (_, tokens, rank), width = partials.shape, len(up) // STREAMS
    grid = {"tokens": min(tokens // TOKENS, 4), "columns": width // COLUMNS}
    layout = token_layout(COLUMNS)
    is_one_tile = tokens <= 4 * TOKENS  # for each block. With more they would read too many partials

    def body(low: Ref, normed: Ref, up: Ref, terms: Ref, out: Any, staged: Ref, gates: Ref) -> None:
        block, (x, inject) = lax.axis_index("columns"), out
        columns, group = pl.ds(block * COLUMNS, COLUMNS), lax.div(block, GROUP // COLUMNS)
        weight = load(up.at[:, columns], direct.left_layout(3))
        launching.await_inputs()

        @_each_tile(tokens, grid["tokens"])
        def _(first: jax.Array) -> None:
            mine = pl.ds(first, TOKENS)
            own = [f32(load(normed.at[mine, stream, columns], layout)) for stream in range(STREAMS)]
            if fp8:
                whole = (normed.at[mine, stream, pl.ds(group * GROUP, GROUP)] for stream in range(STREAMS))
                bound = mean([jnp.abs(load_groups(each)) for each in whole]).max(axis=1)
                peak = plgpu.layout_cast(jnp.maximum(bound, 1e-30), group_layout(TOKENS).reduce(1))
            if terms is not None:
                at = pl.ds(first * STREAMS, TOKENS * STREAMS)
                logits = mean([load(terms.at[stream, at], lane_layout(at.size)) for stream in range(STREAMS)])
            if is_one_tile:
                staged[:, :rank] = _activated(low.at[:, mine])
                synchronise()
            inputs = load(staged.at[:, :rank] if is_one_tile else low.at[mine], direct.right_layout())
            store_transposed(gates.at[:, :TILE], sigmoid(direct.times_transposed(weight, inputs, CHAINS)))
            synchronise()
            mixed: Any = 0.0
            for stream, values in enumerate(own):
                mixed = fma(values, load(gates.at[:, pl.ds(stream * COLUMNS, COLUMNS)], layout), mixed, layout)
            synchronise()
            x.values[mine, columns] = (mixed * (1 / STREAMS)).astype(jnp.bfloat16)
            if fp8:
                x.fp8[mine, columns] = (mixed * spread(FP8_MAX / STREAMS / peak, mixed.shape, 0, layout)).astype(FP8)
                scale = functools.partial(jax.ref.set, x.scale, (group, mine), peak * (1 / FP8_MAX))
                pl.when(block * COLUMNS == group * GROUP)(scale)
            if terms is not None:
                pl.when(block == 0)(functools.partial(jax.ref.set, inject, at, 2 * sigmoid(logits)))

    inject_type = None if terms is None else jax.ShapeDtypeStruct((tokens * STREAMS,), jnp.float32)
    out_type = activation_type(tokens, width, values=True, fp8=fp8), inject_type
    scratch = plgpu.SMEM((TOKENS, rank + 32), jnp.bfloat16), _turned()
    return launch("streams_up", body, grid, out_type, scratch, brief=True, starts_early=True)(
        partials if is_one_tile else _activate(partials),
        normed.reshape(tokens, STREAMS, width),
        up.reshape(STREAMS, width, rank),
        None if terms is None else terms.reshape(STREAMS, -1),
    )
