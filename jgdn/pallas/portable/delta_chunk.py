"""The gated delta rule's chunked WY form: `common/delta_factors.py` on `mma`, and then the scan of the recurrent state.

The scan's grid: (lanes of rows, value heads, halves of a head's value channels). One warpgroup, with its half of the
state in registers. Shared memory has room for one block's inputs, so q, k and v come by `cp.async` while the factors
are in use, and the reverse. Mosaic GPU places the barriers.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgdn.common.sizes import BLOCK
from jgdn.pallas.cards import processors
from jgdn.pallas.common import launching, mma
from jgdn.pallas.common.delta_factors import (
    DECAY,
    HEAD,
    KEY_SCALE,
    PART,
    QUERY_SCALE,
    Factors,
    by_column,
    delta_factors,
    index,
    load_for_columns,
)
from jgdn.pallas.common.launching import compiler_params
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import copy_tiles, load, store_transposed
from jgdn.pallas.delta_state import DeltaState, DeltaWeights
from jgdn.pallas.portable.instructions import PortableInstructions
from jgdn.pallas.portable.pipeline import start, wait
from jgdn.pallas.rows import PrefillRows


def delta_chunk(
    qkv: Array, ba: Array, weights: DeltaWeights, state: DeltaState, rows: PrefillRows
) -> tuple[Array, DeltaState]:
    factors = delta_factors(qkv, ba, weights.A_log, weights.dt_bias, rows, PortableInstructions())
    return delta_scan(qkv, factors, state, rows)


def delta_scan(qkv: Array, factors: Factors, state: DeltaState, rows: PrefillRows) -> tuple[Array, DeltaState]:
    """The states are stored in the type of their pool."""
    to_output, to_state, scales = factors
    heads, parts, row_count = state.recurrent.shape[2], HEAD // PART, rows.length.size
    key_heads = (qkv.shape[1] // HEAD - heads) // 2
    lanes = max(1, min(processors() // (heads * parts), row_count))

    def body(inputs: Any, rows: PrefillRows, layer: Any, recurrent: Any, out: Any, *shared: Any) -> None:
        (qkv, to_output, to_state, scales), (q, k, v, p, m) = inputs, shared
        lane, head, part = (lax.axis_index(name) for name in ("lane", "head", "part"))
        key_head, channel = lax.div(head, heads // key_heads), head * HEAD + part * PART

        def stored(slot: Array) -> Any:
            return recurrent.at[layer[0], slot, head, pl.ds(part * PART, PART)]

        def fetch_tokens(block: Array) -> None:
            firsts = key_head * HEAD, (key_heads + key_head) * HEAD, 2 * key_heads * HEAD + channel
            own = [
                qkv.at[pl.ds(block * BLOCK, BLOCK), pl.ds(at, to.shape[1])]
                for at, to in zip(firsts, (q, k, v), strict=True)
            ]
            start(list(zip(own, (q, k, v), strict=True)))

        def walk(row: Array) -> None:
            first, blocks = lax.div(rows.start[row], BLOCK), lax.div(rows.length[row] + BLOCK - 1, BLOCK)

            def one_block(step: Array, state: Array) -> Array:
                block, own = first + step, pl.ds(((first + step) * heads + head) * BLOCK, BLOCK)
                key_scale, query_scale = (load_for_columns(scales.at[block, head, i]) for i in (KEY_SCALE, QUERY_SCALE))
                decay, rounded = scales[block, head, DECAY, BLOCK - 1], mma.as_left(state.astype(k.dtype))
                wait()
                start([(to_output.at[own], p), (to_state.at[own], m)])
                values = plgpu.load(v.T, layout=plgpu.Layout.WGMMA).astype(jnp.float32)
                error = values - mma.times(rounded, k, transposed=True) * by_column(key_scale)
                # Dead tokens may hold NaN, which the next matmuls would spread.
                error = mma.as_left(jnp.where(index(1) < rows.length[row] - step * BLOCK, error, 0.0).astype(k.dtype))
                output = mma.times(rounded, q, transposed=True) * by_column(query_scale)

                wait()
                pl.when(step + 1 < blocks)(lambda: fetch_tokens(block + 1))
                output = mma.plus_matmul(output, error, p, transposed=True)
                store_transposed(out.at[pl.ds(block * BLOCK, BLOCK), pl.ds(channel, PART)], output)
                state = mma.plus_matmul(state * decay, error, m)

                @pl.when(rows.snapshot[block] >= 0)
                def _() -> None:
                    stored(rows.snapshot[block])[...] = state.astype(recurrent.dtype)

                return state

            fetch_tokens(first)
            source, slot = rows.source[row], rows.slot[row]
            state = jnp.where(source >= 0, load(stored(lax.select(source >= 0, source, slot)), plgpu.Layout.WGMMA), 0.0)
            stored(slot)[...] = lax.fori_loop(0, blocks, one_block, state.astype(jnp.float32)).astype(recurrent.dtype)

        @pl.loop(0, lax.div(row_count - lane + lanes - 1, lanes))
        def _(turn: Array) -> None:
            row = lane + turn * lanes
            pl.when(rows.length[row] > 0)(lambda: walk(row))

    recurrent = jax.new_ref(state.recurrent)
    out = launching.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((len(qkv), heads * HEAD), qkv.dtype),
        scratch_types=[copy_tiles(BLOCK, width) for width in (HEAD, HEAD, PART, BLOCK, HEAD)],
        grid=(lanes, heads, parts),
        grid_names=("lane", "head", "part"),
        kernel_name="portable_delta_scan",
        compiler_params=compiler_params(),
    )((qkv, to_output.reshape(-1, BLOCK), to_state.reshape(-1, HEAD), scales), rows, state.layer, recurrent)
    return out, state.replace(recurrent=jax.freeze(recurrent))
