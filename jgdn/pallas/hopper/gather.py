"""Gathers tokens into shared memory by `cp.async`, which Hopper's TMA cannot do."""

from typing import Any

import jax
import jax.numpy as jnp

from jgdn.common.sizes import GROUP
from jgdn.jax_internals import defer_last_arrival
from jgdn.pallas.common.expert_routing import Tokens
from jgdn.pallas.common.mosaic import inline, mgpu, pl, plgpu, statement
from jgdn.pallas.common.registers import THREADS, swizzled

PIECE = 16  # bytes of one copy
ROWS = THREADS * PIECE // GROUP  # that a warpgroup copies at once


def rows_layout() -> Any:
    """For the numbers of the tokens. Eight threads have each."""
    tiling = plgpu.Tiling(((ROWS, GROUP), (ROWS // 4, GROUP), (PIECE,)))
    return plgpu.Layout.TILED(tiling, (-5,), (-3, -2), -1).reduce(1)


def gather_group(source: Tokens, group: Any, tokens: jax.Array, target: Tokens, arrived: Any) -> None:
    """Starts to copy one group of FP8 columns, and its scale, of each of these tokens. -1 names none.

    They make one arrival at the barrier. Whoever has waited for it calls `show_gathered`.
    """
    width = source.values.shape[1]

    def emit(_: Any, values: Any, scales: Any, tokens: Any, *targets: Any) -> None:
        pointers = [mgpu.utils.memref_ptr(ref) for ref in (values, scales, *targets)]
        own = [mgpu.utils.bitcast(token, tokens.mlir_dtype) for token in tokens.registers.flat]
        copies = "".join(
            f"setp.ge.s32 p, ${4 + i}, 0; mad.wide.s32 a, ${4 + i}, {width}, from;"
            f" @p cp.async.cg.shared.global [to + {i * ROWS * GROUP}], [a], {PIECE};"
            f" setp.eq.and.u32 p, piece, 0, p; mad.wide.s32 a, ${4 + i}, 4, $1;"
            f" @p cp.async.ca.shared.global [scale + {i * ROWS * 4}], [a], 4; "
            for i in range(len(own))
        )
        code = (
            "{ .reg .pred p; .reg .b32 row, piece, to, scale; .reg .b64 from, a;"
            " mov.u32 piece, %tid.x; bfe.u32 row, piece, 3, 4; and.b32 piece, piece, 7;"
            f" mad.wide.u32 from, piece, {PIECE}, $0; mad.lo.u32 scale, row, 4, $3;"
            " xor.b32 to, piece, row; and.b32 to, to, 7;"  # the swizzle
            f" mad.lo.u32 to, to, {PIECE}, $2; mad.lo.u32 to, row, {GROUP}, to;"
            f" {copies} }}"
        )
        statement(code, pointers + own, "l,l," + "r," * (2 + len(own)) + "~{memory}")

    def meaning(values: Any, scales: Any, tokens: jax.Array, *targets: Any) -> None:
        for ref, into in zip((values, scales), targets, strict=True):
            into[...] = jnp.take(ref[...], jnp.where(tokens < 0, ref.shape[0], tokens), axis=0, mode="fill")

    read, tiled = (
        plgpu.RefType(write=False),
        plgpu.RefType(swizzled(target.values.shape, target.values.dtype).transforms),
    )
    gather = inline(emit, meaning, read, read, rows_layout(), tiled, plgpu.RefType())
    gather(source.values.at[:, pl.ds(group * GROUP, GROUP)], source.scale.at[group], tokens, *target)
    plgpu.barrier_arrive(arrived)
    inline(lambda _: defer_last_arrival(), lambda: None)()


def show_gathered() -> None:
    """To the tensor cores, which do not otherwise see what `cp.async` has written."""
    plgpu.commit_smem()
