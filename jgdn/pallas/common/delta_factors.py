"""The first half of the gated delta rule's chunked WY form: the UT transform, which does not depend on the state.

With q and k normalised, and D and d as in `delta_chunk`, the decay factors out of the triangular system:

    Z = (diag(1/β) + tril(K Kᵀ, −1))⁻¹        E = V − d·K Sᵀ
    O = d·Q Sᵀ + P E                          P = D ∘ (tril(Q Kᵀ) Z)
    S ← d[last]·S + Eᵀ M                      M = D[last]·Zᵀ K

It leaves P, M and d for the scan. Grid: (blocks of 64 tokens, value heads or their groups). One warpgroup. Shared
memory: k, K Kᵀ, Z and staging for P and M, with one barrier for k's arrival.

When keys repeat, the entries of Z nearly cancel. Rounded to bfloat16 they would all err the same way, and put the
state off by a fifth. In P and M the cancelling is already done, so those are safe to round.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgdn.common.sizes import BLOCK
from jgdn.pallas.cards import H100
from jgdn.pallas.common import launching
from jgdn.pallas.common.instructions import Instructions
from jgdn.pallas.common.launching import compiler_params
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import swizzled
from jgdn.pallas.delta_state import L2_EPSILON, DeltaState
from jgdn.pallas.rows import PrefillRows

HEAD = 128  # K and V
PART = 64  # value channels that a block of the scan carries: the height of a wgmma
SQUARE = (BLOCK, BLOCK)
KEY_SCALE, QUERY_SCALE, DECAY = range(3)  # the rows of `scales`
LEAST_LOG2_DECAY = -40.0  # as good as zero, and it keeps the running sums small enough to subtract


class Factors(NamedTuple):
    """Defined for the blocks that a row owns."""

    to_output: Any  # bf16[T / BLOCK, Hv, BLOCK, BLOCK]  P
    to_state: Any  # bf16[T / BLOCK, Hv, BLOCK, K]  M
    scales: Any  # f32[T / BLOCK, Hv, 3, BLOCK]  d/|k|, d/(|q|·√K) and d: the scan multiplies q and k as they are stored


class Solution(NamedTuple):
    """What the gradient needs beside the factors."""

    inverse: Any  # f16[T / BLOCK, Hv, BLOCK, BLOCK]  Z
    log_decay: Any  # f32[T / BLOCK, Hv, BLOCK]  log₂ d
    # bf16[T / BLOCK * Hv * V, K]  after each block. Here it is only room for the scan's snapshots: an array that no
    # kernel had made, XLA would make at the start of a program, for all layers at once.
    states: Any


def index(axis: int, shape: tuple[int, ...] = SQUARE) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


def by_row(x: Array, columns: int = BLOCK) -> Array:
    return lax.broadcast_in_dim(x, (BLOCK, columns), [0])


def by_column(x: Array) -> Array:
    return lax.broadcast_in_dim(x, SQUARE, [1])


def load_for_columns(ref: Any) -> Array:
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)


def _tokens(axis: int) -> Array:
    """0 to BLOCK − 1, held as the rows (0) or the columns (1) of a tile are."""
    return plgpu.broadcasted_iota(jnp.int32, (BLOCK,), 0, layout=plgpu.Layout.WGMMA.reduce(1 - axis))


def _normalised(x: Array, is_live: Array) -> tuple[Array, Array]:
    """The unit rows in float16, zero where dead, and 1/|x|."""
    x = lax.select(by_row(is_live, HEAD), x.astype(jnp.float32), jnp.zeros(x.shape, jnp.float32))
    scale = lax.rsqrt(jnp.sum(x * x, axis=1) + L2_EPSILON)
    return (x * by_row(scale, HEAD)).astype(jnp.float16), scale


def _column(ref: Any, first: Array, column: Array) -> Array:
    """A block's entries in one column of a bf16 matrix in global memory, whose width is even."""
    layout = plgpu.Layout.TILED(
        plgpu.Tiling(((64, 2), (16, 2), (8, 2))), warp_dims=(-6,), lane_dims=(-2, plgpu.Replicated(4)), vector_dim=-1
    )
    pair = plgpu.load(ref.at[pl.ds(first, BLOCK), pl.ds(column & -2, 2)], layout=layout, optimized=False)
    wanted = plgpu.broadcasted_iota(jnp.int32, pair.shape, 1, layout=layout) == column & 1
    return jnp.sum(jnp.where(wanted, pair.astype(jnp.float32), 0.0), axis=1)


def _softplus(x: Array) -> Array:
    """The fast logarithm is too coarse near 1, so small values, which are the slow decays, take a series."""
    e = jnp.exp(-jnp.abs(x))
    return jnp.maximum(x, 0.0) + jnp.where(e < 0.03, e * (1 - e * (1 / 2 - e * (1 / 3))), jnp.log(1 + e))


def _band(first: Array, width: Array | int) -> Array:
    """f16[BLOCK, BLOCK]: 1 in `width` columns from each row's `first`, else 0.

    As float16 arithmetic a mask costs half of what comparing and selecting does.
    """
    reach = (jnp.float32(width) + 1) * 0.5
    centre = first.astype(jnp.float32) + (reach - 1)
    distance = jnp.abs(by_column(_tokens(1).astype(jnp.float16)) - by_row(centre.astype(jnp.float16)))
    return jnp.clip(reach.astype(jnp.float16) - distance, 0.0, 1.0)


def _invert(use: Instructions, beta: Array, gram: Any, inverse: Any) -> None:
    """Leaves Z in `inverse`, given β and `gram` = −tril(K Kᵀ, −1).

    Diagonal blocks are merged in pairs, from 1 × 1 up: the corner of a pair is Z₂ · overlap₂₁ · Z₁. Every value on the
    way is about 1 at most, so float16 holds it. A power series would need fewer matmuls, but for equal keys its terms
    reach 10¹⁷ before they cancel.
    """

    def merge(level: Array, z: Array) -> Array:
        size = 1 << level
        return use.merged(z, lambda: _band((_tokens(0) & -size) ^ size, size), gram, inverse)

    diagonal = _band(_tokens(0), 1) * by_row(beta.astype(jnp.float16))
    inverse[...] = lax.fori_loop(0, BLOCK.bit_length() - 1, merge, diagonal)
    use.publish()


def delta_factors(qkv: Array, ba: Array, A_log: Array, dt_bias: Array, rows: PrefillRows, use: Instructions) -> Factors:
    return Factors(*_launch(qkv, ba, A_log, dt_bias, rows, use))


def factors_and_solution(
    qkv: Array, ba: Array, A_log: Array, dt_bias: Array, rows: PrefillRows, use: Instructions
) -> tuple[Factors, Solution]:
    shape, array = (len(ba) // BLOCK, len(A_log), BLOCK), jax.ShapeDtypeStruct
    states = array((shape[0] * shape[1] * HEAD, HEAD), qkv.dtype)
    solution = Solution(array((*shape, BLOCK), jnp.float16), array(shape, jnp.float32), states)
    *factors, solution = _launch(qkv, ba, A_log, dt_bias, rows, use, solution)
    return Factors(*factors), solution


def _launch(
    qkv: Array, ba: Array, A_log: Array, dt_bias: Array, rows: PrefillRows, use: Instructions, *kept: Solution
) -> Any:
    """One warpgroup takes one key head of one block, and the value heads that share it in turn: only one of them if
    blocks are too few to fill the card."""
    blocks, heads = ba.shape[0] // BLOCK, ba.shape[1] // 2
    key_heads = (qkv.shape[1] // HEAD - heads) // 2
    group = heads // key_heads
    each = 1 if blocks * heads <= 6 * H100.processors else group

    def body(
        qkv: Any, ba: Any, A_log: Any, dt_bias: Any, rows: PrefillRows,
        to_output: Any, to_state: Any, scales: Any, *others: Any,
    ) -> None:  # fmt: skip
        *kept, wide, square, k, gram, inverse, turn, loaded = others
        # Last block first: the scan starts with the factors that were written last, and are still in the L2 cache.
        block, first_head = blocks - 1 - lax.axis_index("block"), lax.axis_index("heads") * each
        row, first, key_head = rows.owner[block], block * BLOCK, lax.div(first_head, group)

        def turned(x: Array) -> Array:
            """A vector held by row, spread over the columns of a tile."""
            turn[...] = x
            return by_column(load_for_columns(turn))

        def head_tile(column: Array) -> Any:
            return qkv.at[pl.ds(first, BLOCK), pl.ds(column * HEAD, HEAD)]

        @pl.when(row >= 0)
        def _() -> None:
            use.fetch(head_tile(key_heads + key_head), wide, loaded)
            q = plgpu.load(head_tile(key_head), layout=plgpu.Layout.WGMMA, optimized=False)
            is_live = _tokens(0) < rows.start[row] + rows.length[row] - first
            q, q_scale = _normalised(q, is_live)
            use.wait(loaded)
            k[...], k_scale = _normalised(wide[...], is_live)
            use.publish()

            earlier = _band(_tokens(0) - BLOCK, BLOCK)
            gram[...] = -use.times(k, k, b_transposed=True).astype(jnp.float16) * earlier
            use.publish()
            seen = _band(_tokens(0) - (BLOCK - 1), BLOCK)
            qk = use.times(q, k, b_transposed=True).astype(jnp.float16) * seen

            @pl.loop(first_head, first_head + each)
            def _(head: Array) -> None:
                b, a = _column(ba, first, head), _column(ba, first, heads + head) + dt_bias[head]
                g = -math.log2(math.e) * jnp.exp(A_log[head]) * _softplus(a)
                g = jnp.where(is_live, jnp.maximum(g, LEAST_LOG2_DECAY), 0.0)
                total = jnp.sum(jnp.where(index(0) >= index(1), turned(g), 0.0), axis=1)
                decay = jnp.exp2(total)
                scales[block, head, KEY_SCALE] = decay * k_scale
                scales[block, head, QUERY_SCALE] = decay * q_scale * HEAD**-0.5
                scales[block, head, DECAY] = decay

                _invert(use, jnp.where(is_live, lax.logistic(b), 0.0), gram, inverse)
                for solution in kept:
                    solution.inverse[block, head], solution.log_decay[block, head] = inverse[...], total

                use.wait_until_sent(only_read=True)
                spans = jnp.minimum(by_row(total) - turned(total), 0.0)
                square[...] = (use.times(qk, inverse) * jnp.exp2(spans) * HEAD**-0.5).astype(square.dtype)

                to_end = by_row(jnp.exp2(turn[BLOCK - 1] - total))
                for half in pl.ds(0, BLOCK), pl.ds(BLOCK, BLOCK):  # one matmul would hold twice the registers
                    matmul = use.times(inverse, k.at[:, half], a_transposed=True)
                    wide[:, half] = (matmul * to_end).astype(wide.dtype)

                use.publish()
                use.send(square, to_output.at[block, head])
                use.send(wide, to_state.at[block, head])

            use.wait_until_sent(only_read=False)

    return launching.kernel(
        body,
        out_type=(
            jax.ShapeDtypeStruct((blocks, heads, *SQUARE), qkv.dtype),
            jax.ShapeDtypeStruct((blocks, heads, BLOCK, HEAD), qkv.dtype),
            jax.ShapeDtypeStruct((blocks, heads, 3, BLOCK), jnp.float32),
            *kept,
        ),
        scratch_types=(
            swizzled((BLOCK, HEAD)),  # k as it arrives, then each M as it leaves
            swizzled(SQUARE),  # each P as it leaves
            swizzled((BLOCK, HEAD), jnp.float16),
            swizzled(SQUARE, jnp.float16),
            swizzled(SQUARE, jnp.float16),
            plgpu.SMEM((BLOCK,), jnp.float32),
            plgpu.Barrier(),
        ),
        grid=(blocks, heads // each),
        grid_names=("block", "heads"),
        kernel_name="delta_factors",
        compiler_params=compiler_params(reduction_scratch_bytes=0),
    )(qkv, ba, A_log, dt_bias, rows)


def delta_chunk_needs(qkv: Array, ba: Array, weights: Any, state: DeltaState, _: Any) -> dict[str, bool]:
    return {
        "bfloat16": qkv.dtype == ba.dtype == jnp.bfloat16,
        f"heads of {HEAD} × {HEAD}": state.recurrent.shape[3:] == (HEAD, HEAD),
    }
