"""One tile of `fused_experts`: it streams 128 rows of an expert's weights past all of the tokens.

The warpgroup refills its own ring of stages by TMA. Each stage has a barrier, and the tokens' scales have one more.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.sizes import FP8_MAX, GROUP
from jgdn.pallas.common.expert_routing import Tokens
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import TILE, lane_layout, load, spread, store_transposed, swizzled
from jgdn.pallas.hopper.cache_hint import read_once
from jgdn.pallas.hopper.expert_pipeline import Weights, expert_scales, with_matrix
from jgdn.pallas.weights import FP8

RING_BYTES = 74 * 1024  # of shared memory: three blocks to an SM


def _fetch_token_scales(source: Any, target: Any, arrived: Any) -> None:
    """It ends with a barrier between the threads."""
    if copied := math.prod(target.shape) % 32 == 0:  # TMA moves multiples of 128 bytes
        plgpu.copy_gmem_to_smem(source, target, arrived)
    else:
        for i in range(target.shape[0]):
            target[i] = load(source.at[i], lane_layout(target.shape[1]))
    plgpu.commit_smem()
    if copied:
        plgpu.barrier_wait(arrived)


def multiply(
    weights: Weights,
    expert: jax.Array,
    rows: tuple[Any, Any],
    x: Tokens,
    tokens: Any,
    wait: Callable[[], None] | None = None,
) -> list[jax.Array]:
    """For each of two runs of TILE weight rows, its matmul with the tokens: f32[TILE, tokens].

    The first weights are asked for before `wait` is called, and the tokens after.
    """
    routed, shared = weights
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
                    read_once()

            with_matrix(routed.w, shared.w, expert, fetch_from)

        def fetch_tokens(step: jax.Array) -> None:
            stage, columns = lax.rem(step, stages), pl.ds(step * span, span)
            plgpu.copy_gmem_to_smem(x.values.at[tokens, columns], x_ring.at[stage], full.at[stage])

        def fetch(step: jax.Array) -> None:
            fetch_weights(step)
            fetch_tokens(step)

        def add(stage: jax.Array, first: jax.Array, offsets: range, totals: list[jax.Array]) -> list[jax.Array]:
            pieces, totals = [(offset, i) for offset in offsets for i in range(2)], list(totals)

            def matmuls(*accumulators: Any) -> list[jax.Array]:
                for (offset, i), acc in zip(pieces, accumulators, strict=True):
                    columns = pl.ds(offset, group)
                    plgpu.wgmma(acc, w_ring.at[stage, i, :, columns], x_ring.at[stage, :, columns].T)
                return [acc[...] for acc in accumulators]

            parts = pl.run_scoped(matmuls, *[plgpu.ACC(shape)] * len(pieces))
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
                loaded = expert_scales(routed.scale, shared.scale, expert, lax.div(row, GROUP))
                w_scales[i, ... if loaded.ndim else 0] = loaded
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


def by_token(parts: list[jax.Array], use: Callable[[Any], None]) -> None:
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


def hidden_type_of(rows: int, down: Weights) -> Tokens:
    """In FP8 it has a scale for each TILE columns, since that is what one block computes."""
    w = down[1].w
    scale = jax.ShapeDtypeStruct((w.shape[1] // TILE, rows), jnp.float32) if w.dtype == FP8 else None
    return Tokens(jax.ShapeDtypeStruct((rows, w.shape[1]), w.dtype), scale)


def gated_hidden(weights: Weights, expert: Any, block: Any, x: Tokens, out: Tokens, out_rows: Any) -> None:
    layout, tokens = _token_layout(), pl.ds(0, x.values.shape[0])
    gate, up = multiply(weights, expert, (block * TILE, block * TILE + out.values.shape[1]), x, tokens)

    def store(buffer: Any) -> None:
        hidden = load(buffer, layout)
        if out.scale is not None:
            peak = lax.max(lax.abs(hidden).max(1), 1e-30)
            out.scale[block, out_rows] = peak * (1 / FP8_MAX)
            hidden *= spread(FP8_MAX / peak, hidden.shape, 0, layout)
        out.values[out_rows, pl.ds(block * TILE, TILE)] = hidden.astype(out.values.dtype)

    by_token([gate * up * (0.5 + 0.5 * lax.tanh(0.5 * gate))], store)
