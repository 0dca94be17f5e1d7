"""FlashAttention for a run of a prompt's tokens, over the `Union` of their groups. A mask leaves each token its own.

The L2 cache limits gathering, and a group that several of the tokens chose is read once. A tile has a line for each
head and token.

Grid: (runs, KV heads), with two blocks on an SM. One warpgroup. Shared memory: the queries with a barrier for their
arrival, and a page each of keys and of values. Each is gathered by `cp.async` while the other is multiplied.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.pallas.common import flash, launching
from jgdn.pallas.common.flash import HEAD, PAGE, TILE, Softmax
from jgdn.pallas.common.groups import Ref
from jgdn.pallas.common.indexed import pointer
from jgdn.pallas.common.mma import synchronise
from jgdn.pallas.common.mosaic import inline, ir, llvm, mgpu, pl, plgpu, statement
from jgdn.pallas.common.registers import iota, load, swizzled
from jgdn.pallas.hopper.group_union import GROUP, IN_PAGE, RUN, Union
from jgdn.pallas.hopper.wgmma import plus_matmul, scale_rows, times_transposed
from jgdn.pallas.pages import Pages


def can_unite(q: jax.Array, pages: Pages, group_size: int) -> bool:
    return group_size == GROUP and flash.group_size(q, pages) * RUN <= TILE and not pages.is_fp8


def _group_layout() -> Any:
    """For a page's groups: eight neighbouring threads have one."""
    return plgpu.Layout.TILED(plgpu.Tiling(((IN_PAGE,), (4,), (1,))), (-3,), (-2, plgpu.Replicated(8)), -1)


def _start_gathering(pool: Ref, groups: jax.Array, valid: jax.Array, page: Ref) -> None:
    """Fills a swizzled page with these groups of the pool [N, GROUP, HEAD]. Its lines from `valid` on are zeros."""
    # Thread t copies the 16 bytes t % 8 of every 128 in the group t / 8. Eight lines of 128 bytes make a swizzled tile.
    code = (
        ".reg .b32 t, line, at, to, size; .reg .b64 from; .reg .pred p; mov.u32 t, %tid.x; and.b32 at, t, 7;"
        f" mad.wide.u32 from, $1, {GROUP * HEAD * 2}, $0; mad.wide.u32 from, at, 16, from;"
    )
    for i in range(GROUP):
        code += (
            f" shr.u32 line, t, 3; mad.lo.u32 line, line, {GROUP}, {i}; setp.lt.s32 p, line, $2;"
            f" selp.b32 size, 16, 0, p; shr.u32 to, t, 4; mad.lo.u32 to, to, {8 * HEAD * 2}, $3;"
            " and.b32 line, line, 7; mad.lo.u32 to, line, 128, to; xor.b32 line, line, at; mad.lo.u32 to, line, 16, to;"
        )
        for tile in range(HEAD * 2 // 128):
            code += f" cp.async.cg.shared.global [to+{tile * 1024}], [from+{i * HEAD * 2 + tile * 128}], 16, size;"

    def emit(_: Any, pool: Any, groups: Any, valid: Any, page: Any) -> None:
        group = llvm.extractelement(groups.registers.item(), mgpu.c(0, ir.IntegerType.get_signless(32)))
        operands = [pointer(pool), group, valid.registers.item(), pointer(page)]
        statement(f"{{ {code} cp.async.commit_group; }}", operands, "l,r,r,r,~{memory}")

    def meaning(pool: Ref, groups: jax.Array, valid: jax.Array, page: Ref) -> None:
        lines = jnp.take(pool[...], groups, axis=0, mode="fill").reshape(page.shape)
        page[...] = jnp.where(jnp.arange(PAGE)[:, None] < valid, lines, 0)

    types = plgpu.RefType(write=False), _group_layout(), plgpu.Layout.WG_SPLAT(())
    inline(emit, meaning, *types, plgpu.RefType(swizzled(page.shape).transforms))(pool, groups, valid, page)


def _await_all_but(last: int) -> None:
    """Then the tensor cores and TMA may read the other pages, and all else that is in shared memory."""
    inline(lambda _: statement(f"cp.async.wait_group {last};", [], "~{memory}"), lambda: None)()
    plgpu.commit_smem()


def attend_union(q: jax.Array, pages: Pages, union: Union, out: jax.Array) -> jax.Array:
    """`out`, with the live runs replaced."""
    heads, kv_heads = flash.group_size(q, pages), pages.heads

    def body(q: Ref, pool: Ref, layer: Ref, union: Union, out: Ref, tile: Ref, k: Ref, v: Ref, loaded: Ref) -> None:
        run, kv_head = lax.axis_index("run"), lax.axis_index("kv_head")
        start, length, first_page = union.span[run, 0], union.span[run, 1], layer[0] * pages.data.shape[1]
        own = [(pl.ds(run * RUN, RUN), pl.ds((kv_head * heads + i) * HEAD, HEAD)) for i in range(heads)]
        token = iota((TILE,), 0, plgpu.Layout.WGMMA.reduce(1)) & (RUN - 1)
        visible = ((0 * token + 2) << token) - 1  # a line's token, and those before it in the run

        def groups_of(step: Any) -> jax.Array:
            return load(union.groups.at[run, pl.ds(step * IN_PAGE, IN_PAGE)], _group_layout())

        def fetch(step: Any, groups: jax.Array, part: int, page: Ref) -> None:
            within = groups & (IN_PAGE - 1)
            at = ((first_page * IN_PAGE + groups - within) * 2 + part * IN_PAGE) * kv_heads + kv_head * IN_PAGE + within
            _start_gathering(pool, at, length - step * PAGE, page)

        def add_page(step: jax.Array, carry: tuple[Softmax, jax.Array]) -> tuple[Softmax, jax.Array]:
            state, following = carry
            _await_all_but(1)
            hide, later = union.mask.for_page(run * RUN + token, step), groups_of(step + 2)
            scores = times_transposed(tile, k)
            synchronise()
            fetch(step + 1, following, 0, k)
            peak, total, fade, weights = state.tally(hide(scores), start - step * PAGE, visible)
            weighted = scale_rows(state.weighted, fade)
            _await_all_but(1)
            state = Softmax(peak, total, plus_matmul(weighted, weights.astype(jnp.bfloat16), v))
            synchronise()
            fetch(step + 1, following, 1, v)
            return state, later

        @pl.when(length > 0)
        def _() -> None:
            for i, place in enumerate(own):
                plgpu.copy_gmem_to_smem(q.at[place], tile.at[pl.ds(i * RUN, RUN)], loaded)
            for part, page in enumerate((k, v)):
                fetch(0, groups_of(0), part, page)
            plgpu.barrier_wait(loaded)
            state, _ = lax.fori_loop(0, lax.div(length + PAGE - 1, PAGE), add_page, (Softmax.empty(), groups_of(1)))
            tile[...] = state.output()
            _await_all_but(0)
            for i, place in enumerate(own):
                plgpu.copy_smem_to_gmem(tile.at[pl.ds(i * RUN, RUN)], out.at[place])
            plgpu.wait_smem_to_gmem(0)

    launching.kernel(
        body,
        scratch_types=(*[swizzled((TILE, HEAD))] * 3, plgpu.Barrier(num_arrivals=heads)),
        grid=(kv_heads, len(q) // RUN),
        grid_names=("kv_head", "run"),
        kernel_name="attend_union",
        compiler_params=launching.explicit_params(),
    )(q, pages.data.reshape(-1, GROUP, HEAD), pages.layer, union, result := jax.new_ref(out))
    return jax.freeze(result)
