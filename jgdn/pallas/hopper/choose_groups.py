"""The index's scores by `wgmma`, for a block of a prompt at a time. Its queries lie in shared memory, head by head."""

from collections.abc import Callable

import jax

from jgdn.common.sizes import BLOCK
from jgdn.pallas.common import choose_groups as common
from jgdn.pallas.common import direct
from jgdn.pallas.common.groups import Ref
from jgdn.pallas.common.mma import columns
from jgdn.pallas.common.mosaic import plgpu
from jgdn.pallas.common.registers import swizzled
from jgdn.pallas.hopper import PROCESSORS
from jgdn.pallas.hopper.wgmma import times_transposed
from jgdn.pallas.pages import IndexedPages
from jgdn.pallas.rows import DecodeRows, PrefillRows, Runs


def _hold(queries: Ref, heads: int, run: Runs, held: Ref) -> Callable[[jax.Array], list[jax.Array]]:
    for head, q in enumerate(common.queries_of(queries, heads, run, BLOCK, direct.left_layout())):
        held[head * BLOCK : (head + 1) * BLOCK] = direct.for_wgmma(q)
    plgpu.commit_smem()

    def multiply(keys: jax.Array) -> list[jax.Array]:
        products = times_transposed(direct.for_wgmma(keys), held)
        return [columns(products, head * BLOCK, BLOCK) for head in range(heads)]

    return multiply


IN_SHARED_MEMORY = common.Scorer(BLOCK, 2 * PROCESSORS, _hold, lambda heads, width: [swizzled((heads * BLOCK, width))])


def choose_groups(
    queries: jax.Array,
    pages: IndexedPages,
    tables: jax.Array,
    decode: DecodeRows,
    prefill: PrefillRows | None,
    *,
    count: int,
) -> jax.Array:
    heads, width = queries.shape[1:]
    if prefill is None or heads > 4 or width not in (64, 128):  # what the registers hold
        return common.choose_groups(queries, pages, tables, decode, prefill, count=count)
    chosen = common.choose_groups(queries, pages, tables, decode, None, count=count)
    return common.choose_for(IN_SHARED_MEMORY, Runs.of_prefill(prefill, BLOCK), queries, pages, tables, chosen)
