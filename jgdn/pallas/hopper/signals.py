"""Lets a block read what earlier blocks of the same launch have written.

Blocks start in the order of their numbers, and one that has started keeps its place until it ends. So a block may wait
for those with lower numbers, if they wait for nothing. NVIDIA's cards keep that order, but CUDA does not promise it.
A counter must be zero when the launch begins.
"""

from typing import Any

import jax

from jgdn.pallas.hopper.mosaic import pl, plgpu


def _at_counter(code: str, meaning: Any, counter: Any) -> None:
    def run(_: Any, counter: Any) -> None:
        from jax.experimental.mosaic import gpu as mgpu
        from jax.extend.mlir import ir
        from jaxlib.mlir.dialects import llvm

        address, constraints = [mgpu.utils.memref_ptr(counter)], "l,~{memory}"
        llvm.inline_asm(ir.Type.parse("!llvm.void"), address, "{" + code + "}", constraints, has_side_effects=True)

    run.meaning = jax.named_scope("atomic")(meaning)  # type: ignore[attr-defined]
    plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))(run)(counter)


def signal(counters: Any, index: jax.Array) -> None:
    """Counts this block, which is one warpgroup, as done with its stores."""

    def meaning(counter: Any) -> None:
        counter[0] += 1

    plgpu.commit_smem()
    code = ".reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0; @p red.release.gpu.add.s32 [$0], 1;"
    _at_counter(code, meaning, counters.at[pl.ds(index, 1)])


def wait_for(counters: Any, index: jax.Array, blocks: int) -> None:
    """Until so many have signalled. Their stores are then seen by loads and by bulk copies."""

    def meaning(counter: Any) -> None:
        jax.debug.callback(_check_arrived, counter[0], blocks)

    code = (
        ".reg .pred p; .reg .b32 n; AGAIN: ld.acquire.gpu.s32 n, [$0];"
        f" setp.lt.s32 p, n, {blocks}; @p bra AGAIN; fence.proxy.async.global;"
    )
    _at_counter(code, meaning, counters.at[pl.ds(index, 1)])


def _check_arrived(count: int, blocks: int) -> None:
    if count != blocks:
        raise AssertionError(f"a block waits for {blocks} signals, and those before it gave {count}")
