"""The GEMM kernels: plain, float32 and SwiGLU. Each is the loop of `tile_loops` with its own epilogue.

Grid: (blocks), either a block for each tile or at most one for each SM. `tile_loops` says what the warpgroups do. An
epilogue adds a staging tile in shared memory, and SwiGLU's a barrier at which the two consumers meet.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.sizes import FP8_MAX, GROUP
from jgdn.pallas.activation import Activation
from jgdn.pallas.common import launching
from jgdn.pallas.common.groups import (
    Ref,
    activation_type,
    load_groups,
    map_groups,
    map_last_groups,
    sigmoid,
    store_group,
)
from jgdn.pallas.common.launching import compiler_params
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import load, spread, store_transposed, swizzled
from jgdn.pallas.grouped import Grouped
from jgdn.pallas.hopper.expert_pipeline import ExpertPipeline
from jgdn.pallas.hopper.mixed_input import MixedInputPipeline
from jgdn.pallas.hopper.pipeline import ROWS, TOKEN_RUN, Operands, Pipeline, Place, Tiling, block_count
from jgdn.pallas.hopper.tile_loops import multiply_tiles
from jgdn.pallas.weights import FP8


def _launch(body: Callable[..., None], tiling: Tiling, blocks: int, out_type: Any, name: str) -> Any:
    """`body` takes the block's number and then the references."""
    return launching.kernel(
        lambda *refs: body(lax.axis_index("block"), *refs),
        starts_early=True,
        out_type=out_type,
        grid=(blocks,),
        grid_names=("block",),
        num_threads=3 if tiling.blocks else 1,
        thread_name="warpgroup",
        compiler_params=compiler_params(reduction_scratch_bytes=0),
        kernel_name=name,
    )


def _multiply(tiling: Tiling, source: Operands, *rest: Any, parts: int = 1) -> None:
    kind = ExpertPipeline if source.tiles else MixedInputPipeline if isinstance(source.w, Grouped) else Pipeline
    multiply_tiles(kind, tiling, source, *rest, parts=parts)


def _transposed(total: jax.Array, dtype: Any = jnp.bfloat16) -> jax.Array:
    return plgpu.layout_cast(total.astype(dtype), plgpu.Layout.WGMMA_TRANSPOSED)


def _write_directly(out: Ref, totals: list[jax.Array], at: Place) -> None:
    for i, total in enumerate(totals):
        target = out.at[pl.ds(at.token, total.shape[1]), pl.ds(at.row + i * ROWS, ROWS)]
        target.transpose((1, 0))[...] = _transposed(total, out.dtype)


def _write_narrow(out: Ref, totals: list[jax.Array], at: Place, _: Any, staging: Ref) -> None:
    """For a weight with fewer rows than one matmul on the tensor cores has."""
    _write_directly(staging, totals, Place(0, 0, 0))
    plgpu.commit_smem()
    lanes = plgpu.Layout.TILED(plgpu.Tiling(((8, 16), (2, 16), (1,))), (-5,), (-3, -2), -1)
    out[0, pl.ds(at.token, staging.shape[0])] = load(staging.at[:, : out.shape[2]], lanes)


def _write_staged(tiling: Tiling, out: Ref, totals: list[jax.Array], at: Place, warpgroup: Any, staging: Ref) -> None:
    staging = staging.at[warpgroup]
    if tiling.tokens_left:
        totals = [total[:, start : start + ROWS] for total in totals for start in (0, ROWS)]
        token, row = at.token + warpgroup * ROWS, at.row
    else:
        token, row = at.token, at.row + warpgroup * len(totals) * ROWS
        staging = staging.at[: totals[0].shape[1]]  # an expert's tile may be half the size
    for i, total in enumerate(totals):
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        if tiling.tokens_left:
            staging[...] = total.astype(out.dtype)
        else:
            staging.transpose((1, 0))[...] = total.astype(out.dtype)
        plgpu.commit_smem()
        _copy_out(staging, out.at[at.k_split, pl.ds(token, staging.shape[0]), pl.ds(row + i * ROWS, ROWS)], at.runs)


def _copy_out(staging: Ref, target: Ref, runs: Any) -> None:
    if runs is None:
        plgpu.copy_smem_to_gmem(staging, target)
        return

    @pl.loop(0, runs)
    def _(i: jax.Array) -> None:
        run = pl.ds(i * TOKEN_RUN, TOKEN_RUN)
        plgpu.copy_smem_to_gmem(staging.at[run], target.at[run], commit_group=False)

    plgpu.commit_smem_to_gmem_group()


def _write_first(tiling: Tiling, out: Ref, totals: list[jax.Array], at: Place, warpgroup: Any, staging: Ref) -> None:
    """For a weight that has rows for only one of the warpgroups."""
    pl.when(warpgroup == 0)(lambda: _write_staged(tiling, out, totals, at, 0, staging))


def _run(block: jax.Array, source: Operands, out: Ref, tiling: Tiling) -> None:
    if tiling.blocks:
        shape = 2, ROWS if tiling.tokens_left else tiling.tokens, ROWS
        staging = swizzled(shape, jnp.bfloat16, 2 * math.gcd(out.shape[2], ROWS))  # a copy stops at the edge
        write = _write_first if out.shape[2] == ROWS else _write_staged
        _multiply(tiling, source, block, functools.partial(write, tiling, out), staging)
    elif out.shape[2] < ROWS:
        staging = plgpu.SMEM((tiling.tokens, ROWS), jnp.bfloat16)
        _multiply(tiling, source, block, functools.partial(_write_narrow, out), staging)
    else:
        _multiply(tiling, source, block, lambda totals, at, _: _write_directly(out.at[at.k_split], totals, at))


@functools.partial(jax.jit, static_argnames="tilings")
def matmuls(sources: tuple[Operands, ...], tilings: tuple[Tiling, ...]) -> tuple[jax.Array, ...]:
    """bf16[split, T, N] for each, in one launch. The first is the large one, and the small ones' blocks start first."""
    pairs, main = list(zip(sources, tilings, strict=True)), sources[0]
    blocks = [block_count(tiling, len(source.x), source.w.shape[0]) for source, tiling in pairs]
    out_types = tuple(jax.ShapeDtypeStruct((t.split, len(each.x), each.w.shape[0]), jnp.bfloat16) for each, t in pairs)

    def body(block: jax.Array, *refs: Any, last: int = len(pairs) - 1) -> None:
        own = functools.partial(_run, block, refs[last], refs[len(pairs) + last], tilings[last])
        if not last:
            return own()
        lax.cond(block < blocks[last], own, lambda: body(block - blocks[last], *refs, last=last - 1))

    kind = "grouped" if isinstance(main.w, Grouped) else "fp8" if main.w.dtype == FP8 else "bf16"
    name = ("expert_linear" if main.tiles else f"{kind}_matmul") + "_pair" * (len(pairs) > 1)
    return _launch(body, tilings[0], sum(blocks), out_types, name)(*sources)


def matmul(source: Operands, tiling: Tiling, side: Operands | None = None, side_tiling: Tiling | None = None) -> Any:
    """bf16[split, T, N], and the same of a small side matmul that further blocks compute meanwhile."""
    if side is None or side_tiling is None:
        return matmuls((source,), (tiling,))[0]
    return matmuls((source, side), (tiling, side_tiling))


def float32_matmul(source: Operands, tiling: Tiling) -> jax.Array:
    """f32[T, N], from a tiling without split-K and the weights on the left."""
    tokens, rows = len(source.x), source.w.shape[0]

    def body(block: jax.Array, source: Operands, out: Ref) -> None:
        def finish(totals: list[jax.Array], at: Place, warpgroup: Any) -> None:
            for i, total in enumerate(totals):
                row = at.row + (warpgroup * len(totals) + i) * ROWS
                store_transposed(out.at[pl.ds(at.token, tiling.tokens), pl.ds(row, ROWS)], total)

        _multiply(tiling, source, block, finish)

    out_type = jax.ShapeDtypeStruct((tokens, rows), jnp.float32)
    return _launch(body, tiling, block_count(tiling, tokens, rows), out_type, "float32_matmul")(source)


@functools.partial(jax.jit, static_argnames=("tiling", "fp8"))
def gated_matmul(source: Operands, tiling: Tiling, fp8: bool) -> Activation:
    """silu(x gateᵀ) * (x upᵀ). A tile is one group of the result's columns, so it can be rounded on the spot.

    A tile that is split cannot: it leaves partial sums of the gate and of up, which a second launch finishes.
    """
    tokens, width = len(source.x), source.w.shape[0] // 2
    split_width = (width - tiling.whole * GROUP) * (tiling.split > 1)

    def gated(totals: list[jax.Array]) -> list[jax.Array]:
        half = len(totals) // 2
        return [gate * sigmoid(gate) * up for gate, up in zip(totals[:half], totals[half:], strict=True)]

    def finish(out: Activation, totals: list[jax.Array], at: Place, warpgroup: Any, staging: Ref, meeting: Ref) -> None:
        def meet() -> None:
            if tiling.warpgroups > 1:
                plgpu.barrier_arrive(meeting)
                plgpu.barrier_wait(meeting)

        meet()
        for i, piece in enumerate(gated(totals)):
            staging.at[:, pl.ds((warpgroup + i) * ROWS, ROWS)].transpose((1, 0))[...] = piece.astype(staging.dtype)
        meet()

        def store(i: jax.Array) -> None:
            x = load_groups(staging.at[pl.ds(i * TOKEN_RUN, TOKEN_RUN)])
            store_group(x, out, pl.ds(at.token + i * TOKEN_RUN, TOKEN_RUN), lax.div(at.row, GROUP))

        pl.loop(warpgroup, tiling.tokens // TOKEN_RUN if at.runs is None else at.runs, step=tiling.warpgroups)(store)

    def finish_left(out: Activation, totals: list[jax.Array], at: Place, warpgroup: Any, staging: Ref) -> None:
        (x,), rows, staging = gated(totals), pl.ds(at.token + warpgroup * ROWS, ROWS), staging.at[warpgroup]
        x = x.astype(jnp.bfloat16).astype(jnp.float32)  # as in `finish`, so that a token's bits are the same
        peak = jnp.maximum(jnp.abs(x).max(axis=1), 1e-30)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        staging[...] = (x * spread(FP8_MAX / peak, x.shape, 0, plgpu.Layout.WGMMA)).astype(FP8)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staging, out.fp8.at[rows, pl.ds(at.row, GROUP)])
        out.scale[lax.div(at.row, GROUP), rows] = peak * (1 / FP8_MAX)

    def leave_sums(sums: Ref, totals: list[jax.Array], at: Place, warpgroup: Any) -> None:
        for part, total in enumerate(totals):
            row = at.row - width + (1 + part) * split_width
            if tiling.tokens_left:
                sums[at.k_split, pl.ds(at.token + warpgroup * ROWS, ROWS), pl.ds(row, GROUP)] = total.astype(sums.dtype)
            else:
                _write_directly(sums.at[at.k_split], [total], at._replace(row=row + warpgroup * ROWS))

    def body(block: jax.Array, source: Operands, out: Activation, sums: Ref) -> None:
        usual = functools.partial(finish_left if tiling.tokens_left else finish, out)

        def either(totals: list[jax.Array], at: Place, warpgroup: Any, *scratch: Ref) -> None:
            if isinstance(at.k_split, int):
                usual(totals, at, warpgroup, *scratch)
            else:
                leave_sums(sums, totals, at, warpgroup)

        scratch = [swizzled((2, ROWS, GROUP), FP8)]
        if not tiling.tokens_left:
            meeting = plgpu.Barrier(num_arrivals=2) if tiling.blocks else None
            scratch = [swizzled((tiling.tokens, GROUP), jnp.bfloat16), meeting]
        _multiply(tiling, source, block, either, *scratch, parts=2)

    sums_type = jax.ShapeDtypeStruct((tiling.split, tokens, 2 * split_width), jnp.bfloat16) if split_width else None
    out_type = activation_type(tokens, width, values=fp8 is not True, fp8=fp8), sums_type
    name = "expert_swiglu" if source.tiles else "swiglu"
    out, sums = _launch(body, tiling, block_count(tiling, tokens, width), out_type, name)(source)
    if not split_width:
        return out
    return map_last_groups(_gated_sums, sums, width=split_width, out=out, name="gate")


def _gated_sums(tokens: Any, group: jax.Array, sums: Ref) -> jax.Array:
    gate, up = (
        functools.reduce(jnp.add, (load_groups(sums.at[k_split, tokens, columns]) for k_split in range(sums.shape[0])))
        for columns in (pl.ds(start + group * GROUP, GROUP) for start in (0, sums.shape[2] // 2))
    )
    return gate * sigmoid(gate) * up


def gate(sums: jax.Array, fp8: bool) -> Activation:
    """From partial sums [splits, T, 2 N]."""
    return map_groups(_gated_sums, sums, shape=(sums.shape[1], sums.shape[2] // 2), fp8=fp8, name="gate")
