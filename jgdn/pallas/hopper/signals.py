"""Synchronisation between the blocks of one launch: atomic tickets, and counters with release and acquire.

CUDA starts blocks in any order, and only so many at once, so a block that waited for a given block index could wait
for ever. Here a block's work is chosen by the ticket that it takes once it is running. Every lower ticket is then held
by a block that is running or has ended, so a block may wait for lower tickets, and never for higher ones.

A block is one warpgroup, and every counter must be zero when the launch begins.
"""

from typing import Any

import jax

from jgdn.pallas.common.mosaic import inline, mgpu, pl, plgpu, statement

_FIRST_THREAD = ".reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0;"


def _at_counter(code: str, meaning: Any, counters: Any, index: Any, *shared: Any) -> None:
    """In `code`, $0 is the counter's address and $1 that of `shared`, in shared memory."""

    def emit(_: Any, *refs: Any) -> None:
        statement("{" + code + "}", [*map(mgpu.utils.memref_ptr, refs)], "l," + "r," * len(shared) + "~{memory}")

    refs = counters.at[pl.ds(index, 1)], *shared
    inline(emit, jax.named_scope("atomic")(meaning), *(plgpu.RefType() for _ in refs))(*refs)


def take_ticket(counters: Any, index: int, shared: Any) -> jax.Array:
    """How many blocks took one before this one. It reaches all threads through `shared`, i32[1] in shared memory."""

    def meaning(counter: Any, shared: Any) -> None:
        shared[0] = counter[0]
        counter[0] += 1

    code = _FIRST_THREAD + " @p atom.relaxed.gpu.add.s32 t, [$0], 1; @p st.shared.b32 [$1], t;"
    _at_counter(code, meaning, counters, index, shared)
    plgpu.commit_smem()
    return shared[0]


def signal(counters: Any, index: jax.Array) -> None:
    """Counts this block as done with its stores."""

    def meaning(counter: Any) -> None:
        counter[0] += 1

    plgpu.commit_smem()
    _at_counter(_FIRST_THREAD + " @p red.release.gpu.add.s32 [$0], 1;", meaning, counters, index)


def wait_for(counters: Any, index: jax.Array, blocks: int) -> None:
    """Spins until so many blocks, all with lower tickets, have signalled. Loads and TMA then see their stores."""

    def meaning(counter: Any) -> None:
        jax.debug.callback(_check_arrived, counter[0], blocks)

    code = (
        ".reg .pred p; .reg .b32 n; AGAIN: ld.acquire.gpu.s32 n, [$0];"
        f" setp.lt.s32 p, n, {blocks}; @p bra AGAIN; fence.proxy.async.global;"
    )
    _at_counter(code, meaning, counters, index)


def _check_arrived(count: int, blocks: int) -> None:
    if count != blocks:
        raise AssertionError(f"a block waits for {blocks} signals, and those before it gave {count}")
