"""The fused recurrent gated delta rule for decode rows, with the convolution before it and the gated norm after.

Grid: (rows, value heads). One warpgroup, or with few rows a team of four. `delta_head.py` has a block's work.
"""

from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.sizes import MAX_ACCEPTED, MAX_WIDTH, round_up
from jgdn.pallas.activation import Activation
from jgdn.pallas.common import launching
from jgdn.pallas.common.delta_head import HEAD, Head
from jgdn.pallas.common.groups import activation_needs, activation_type
from jgdn.pallas.common.launching import explicit_params
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import (
    TILE,
    fence_code,
    swizzled,
)
from jgdn.pallas.common.team import Team
from jgdn.pallas.delta_state import HISTORY, DeltaState, DeltaWeights
from jgdn.pallas.rows import DecodeRows
from jgdn.pallas.tree import predecessors

FEW_ROWS = 2  # so many leave SMs idle, and a block's latency is the kernel's time
# In shared memory, these are the last lines of `pair_dots`, since every array there takes a multiple of 1 KiB.
VECTORS = "alpha", "beta", "log_decay", "decay", "norms", "kept"


def delta_decode_needs(
    qkvz: Any, ba: Any, weights: Any, state: DeltaState, rows: DecodeRows, **_: Any
) -> dict[str, bool]:
    return activation_needs(qkvz) | {
        f"heads of {HEAD} × {HEAD}": state.recurrent.shape[3:] == (HEAD, HEAD),
        f"at most {MAX_WIDTH} tokens a row": rows.width <= MAX_WIDTH,
    }


def delta_decode(
    kind: type[Head],
    qkvz: jax.Array,
    ba: jax.Array,
    weights: DeltaWeights,
    state: DeltaState,
    rows: DecodeRows,
    *,
    eps: float,
    fp8: bool,
    gate: str = "silu",
) -> tuple[Activation, DeltaState]:
    heads, width, row_count, trees = state.decay.shape[2], rows.width, len(rows.slot), None
    if rows.tree:
        lines = [HISTORY + node for node in predecessors(rows.tree.ancestors, HISTORY)]
        paths = jnp.pad(rows.tree.ancestors | 1 << jnp.arange(width), ((0, 0), (0, -width % 8)))
        trees = jnp.concatenate([jnp.tile(paths, 8)[:, :TILE], *lines], axis=1)
    warpgroups, padded = kind.warpgroups(row_count), round_up(width, 8)

    def body(
        qkvz: Any, ba: Any, weights: Any, rows: Any, trees: Any, layer: Any, pool: Any, out: Activation, **smem: Any
    ) -> None:
        row, head = lax.axis_index("row"), lax.axis_index("head")
        kind.start_early(pool, layer, rows.slot, row, head)
        layer = layer[0]
        slot, scalars = rows.slot[row], (rows.position[row], rows.pending[row], rows.fold[row] > 0)
        fence_code()  # or these loads would move into the branch, and wait for that of the slot

        @pl.when(slot >= 0)
        def _() -> None:
            tokens = qkvz.at[pl.ds(row * width, width)], ba, row * width
            own = DeltaState(*(x.at[layer, slot] for x in (pool.window, pool.recurrent, pool.update, pool.decay)))
            tree = None if trees is None else trees.at[row]
            smem.update({name: smem["pair_dots"].at[padded + i, :TILE] for i, name in enumerate(VECTORS)})
            team = Team(warpgroups, smem.pop("met", None))
            block = kind(*tokens, weights, own, SimpleNamespace(**smem), head, *scalars, gate, tree, team)
            block.run(out, eps)

    def floats(*shape: int) -> Any:
        return plgpu.SMEM(shape, jnp.float32)

    pool = jax.tree.map(jax.new_ref, state.replace(layer=None))
    out = launching.kernel(
        body,
        starts_early=True,
        out_type=activation_type(len(qkvz), heads * HEAD, values=fp8 is not True, fp8=fp8),
        scratch_types={
            **kind.scratch(warpgroups),
            **({"met": plgpu.Barrier(num_arrivals=warpgroups)} if warpgroups > 1 else {}),
            "operands": swizzled((max(2 * padded + 2 * MAX_ACCEPTED, TILE), HEAD), qkvz.dtype, 32),
            "pair_dots": floats(padded + len(VECTORS), TILE + 4),  # this and the next are padded against bank conflicts
            "recalled": floats(HEAD, 2 * padded + 2),
            "values": plgpu.SMEM((width, HEAD), qkvz.dtype),  # v, and then the outputs
            **({} if trees is None else {"inputs": floats(min(warpgroups, 3), HISTORY + width, HEAD)}),
        },
        num_threads=warpgroups,
        thread_name="warpgroup",
        grid=(row_count, heads),
        grid_names=("row", "head"),
        kernel_name="delta_decode",
        compiler_params=explicit_params(),
    )(qkvz, ba, weights, rows.replace(tree=None), trees, state.layer, pool)
    return out, jax.tree.map(jax.freeze, pool).replace(layer=state.layer)
