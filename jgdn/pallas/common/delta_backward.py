"""The backward pass of the gated delta rule's chunked WY form, in the letters of `delta_factors`.

`scan_backward` takes G, the gradient of the state after a block, from a sequence's last block to its first:

    dV = Pᵀ dO + M Gᵀ        G ← d[last]·G + dOᵀ (d·Q) − dVᵀ (d·K)

Grid: (sequences, value heads, halves of a head's value channels). One warpgroup, with its half of G in registers.
Shared memory: stages of P, M and dO and of q and k, each with a barrier, and staging for G and dV.

`token_gradients` does the rest for all blocks at once. U = (D ∘ Z) E solves a triangular system whose matrix has the
gradient −dV Uᵀ, so nothing is differentiated through the inversion:

    A = −D ∘ tril(dV Uᵀ, −1)        dQ = d·dO S + B K
    B = D ∘ tril(dO Uᵀ)             dK = (A K − d·dV S) + (Aᵀ K + Bᵀ Q + D[last]·U G)        dβ = diag(dV Uᵀ) / β²

Grid: (blocks, key heads). One warpgroup takes the key head's value heads in turn. Shared memory: q and k, S and then
G, E and then U, A and B, with a barrier for the tokens and one for the states.

A decay's gradient is what is read after it less what is written after it, and under strong decay those nearly cancel.
Both come from the same rounded A and B and the unrounded q and k, so they cancel in float32.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgdn.common.sizes import BLOCK
from jgdn.pallas.cards import is_portable
from jgdn.pallas.common import launching, mma
from jgdn.pallas.common.delta_factors import (
    DECAY,
    HEAD,
    KEY_SCALE,
    PART,
    QUERY_SCALE,
    SQUARE,
    Factors,
    Solution,
    by_column,
    index,
    load_for_columns,
)
from jgdn.pallas.common.instructions import Copy, Instructions, Stream, in_turns
from jgdn.pallas.common.launching import compiler_params
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import f32, load, per_row, swizzled
from jgdn.pallas.delta_state import L2_EPSILON


class GateSums(NamedTuple):
    """Each is f32[T / BLOCK, Hv, BLOCK]. A token's g has the gradient of all `carried` and of `net` from it on."""

    net: Any  # what a token reads, less what it writes
    carried: Any  # parts of what reaches the next block
    own: Any  # diag(dV Uᵀ)


def _tile(ref: Any, block: Any, column: Any, width: int = HEAD) -> Any:
    return ref.at[pl.ds(block * BLOCK, BLOCK), pl.ds(column * width, width)]


def _rounded(x: Array) -> Array:
    return x.astype(jnp.bfloat16)


def _scaled(x: Array, factors: Array) -> Array:
    return f32(x) * per_row(factors, x.shape[1])


def _dot(ref: Any, x: Array) -> Array:
    return jnp.sum(f32(ref[...]) * f32(x), axis=1)


def scan_backward(qkv: Array, d_out: Array, factors: Factors, sequences: int, use: Instructions) -> tuple[Array, Array]:
    """An array like qkv of which only dV is written, and each block's G, bf16[T / BLOCK * Hv * V, K]."""
    blocks, heads = factors.scales.shape[:2]
    key_heads, steps, parts = (qkv.shape[1] // HEAD - heads) // 2, blocks // sequences, HEAD // PART
    stages = 1 if is_portable() else 3

    def body(qkv: Any, d_out: Any, factors: Factors, d_qkv: Any, d_states: Any, *scratch: Any) -> None:
        (p, m, d_o, q, k), (state_staging, value_staging), arrived = scratch
        sequence, head, part = (lax.axis_index(name) for name in ("sequence", "head", "part"))
        last, key_head = (sequence + 1) * steps - 1, lax.div(head, heads // key_heads)

        def for_values(step: Any, stage: Any) -> list[Copy]:
            own = pl.ds(((last - step) * heads + head) * BLOCK, BLOCK)
            d_output = _tile(d_out, last - step, head * parts + part, PART)
            sources = factors.to_output.at[own], factors.to_state.at[own], d_output
            return [(source, target.at[stage]) for source, target in zip(sources, (p, m, d_o), strict=True)]

        def for_state(step: Any, stage: Any) -> list[Copy]:
            return [(_tile(qkv, last - step, i * key_heads + key_head), x.at[stage]) for i, x in enumerate((q, k))]

        def scales_of(block: Array) -> tuple[Array, ...]:
            scales = factors.scales.at[block, head]
            return *(load_for_columns(scales.at[i]) for i in (KEY_SCALE, QUERY_SCALE)), scales[DECAY, BLOCK - 1]

        def one_block(step: Array, stage: Any, turn: Callable[[], None], carry: Any) -> Any:
            block, (gradient, (key_scale, query_scale, decay)) = last - step, carry
            upcoming = scales_of(jnp.maximum(block - 1, 0))
            use.wait_until_sent(only_read=True)
            state_staging[...] = _rounded(gradient)
            use.publish()
            use.send(state_staging, d_states.at[pl.ds(((block * heads + head) * parts + part) * PART, PART)])

            d_output = plgpu.load(d_o.at[stage].T, layout=plgpu.Layout.WGMMA)
            d_values = use.plus(use.times(d_output, p.at[stage]), state_staging, m.at[stage], b_transposed=True)
            read = _rounded(f32(d_output) * by_column(query_scale))
            values = _tile(d_qkv, block, (2 * key_heads + head) * parts + part, PART)
            use.send_transposed(d_values, value_staging, values)
            turn()
            gradient = use.plus(gradient * decay, read, q.at[stage])
            return use.plus(gradient, _rounded(-d_values * by_column(key_scale)), k.at[stage]), upcoming

        streams = Stream(for_values, arrived[0]), Stream(for_state, arrived[1])
        in_turns(use, steps, streams, one_block, (mma.zeros(PART, HEAD), scales_of(last)), stages)
        use.wait_until_sent(only_read=False)

    matrices = Factors(factors.to_output.reshape(-1, BLOCK), factors.to_state.reshape(-1, HEAD), factors.scales)
    return launching.kernel(
        body,
        out_type=tuple(jax.ShapeDtypeStruct(shape, qkv.dtype) for shape in (qkv.shape, (blocks * heads * HEAD, HEAD))),
        scratch_types=(
            [swizzled((stages, BLOCK, width)) for width in (BLOCK, HEAD, PART, HEAD, HEAD)],
            [swizzled((PART, HEAD)), swizzled((BLOCK, PART))],
            [plgpu.Barrier(num_arrivals=copies, num_barriers=stages) for copies in (3, 2)],
        ),
        grid=(sequences, heads, parts),
        grid_names=("sequence", "head", "part"),
        kernel_name="delta_scan_backward",
        compiler_params=compiler_params(reduction_scratch_bytes=0),
    )(qkv, d_out, matrices)


def token_gradients(
    qkv: Array, d_out: Array, solution: Solution, d_states: Array, d_qkv: Array, use: Instructions
) -> tuple[Array, GateSums]:
    """Adds dQ and dK to `d_qkv`.

    A sequence's first token forgets all, so its block may start from any finite state.
    """
    blocks, heads = solution.log_decay.shape[:2]
    key_heads = (qkv.shape[1] // HEAD - heads) // 2
    group = heads // key_heads

    def body(
        qkv: Any, d_out: Any, solution: Solution, d_states: Any, d_qkv: Any, sums: GateSums, *scratch: Any
    ) -> None:
        (q, k, u), state, (a, b), turn, tokens_arrived, state_arrived = scratch
        block, key_head, result = lax.axis_index("block"), lax.axis_index("key_head"), plgpu.Layout.WGMMA
        for column, target in (key_head, q), (key_heads + key_head, k):
            use.fetch(_tile(qkv, block, column), target, tokens_arrived)
        use.wait(tokens_arrived)
        # The matmuls take q and k as they are stored, so their norms go into A, B and the decays.
        q_norm, k_norm = (lax.rsqrt(_dot(x, x[...]) + L2_EPSILON) for x in (q, k))
        q_scale = q_norm * HEAD**-0.5
        turn[...] = k_norm

        @pl.loop(0, group)
        def _(member: Array) -> None:
            head = key_head * group + member
            value_head, log_decay = 2 * key_heads + head, solution.log_decay.at[block, head]
            before = solution.states.at[pl.ds((jnp.maximum(block - 1, 0) * heads + head) * HEAD, HEAD)]

            def decays() -> Array:
                spans = per_row(total, BLOCK) - by_column(load_for_columns(log_decay))
                return jnp.where(index(0) >= index(1), jnp.exp2(jnp.minimum(spans, 0.0)), 0.0)

            def pairs(products: Array, row_scale: Array) -> Array:
                return _scaled(products * decays(), row_scale) * by_column(load_for_columns(turn))

            def finish(column: Array, x: Any, norm: Array, gradient: Array, along: Array) -> None:
                """Through the normalisation, and added to what the earlier value heads gave."""
                target, gradient = _tile(d_qkv, block, column), gradient - _scaled(x[...], along * norm * norm)
                add = lambda: _rounded(gradient + f32(load(target, result)))  # noqa: E731
                target[...] = lax.cond(member > 0, add, lambda: _rounded(gradient)) if group > 1 else _rounded(gradient)

            use.publish()  # the last head has read `state`
            use.fetch(before, state, state_arrived)
            total, end = load(log_decay, result.reduce(1)), log_decay[BLOCK - 1]
            v, inverse = load(_tile(qkv, block, value_head), result), load(solution.inverse.at[block, head], result)
            d_o, entry = load(_tile(d_out, block, head), result), jnp.exp2(total)
            use.wait(state_arrived)
            u[...] = _rounded(f32(v) - _scaled(use.times(k, state, b_transposed=True), entry * k_norm))
            use.publish()
            inverse = f32(inverse) * decays()
            high = _rounded(inverse)  # Z needs more than the 8 bits of one term
            u[...] = _rounded(use.plus(use.times(high, u), _rounded(inverse - f32(high)), u))
            use.publish()

            b[...] = _rounded(pairs(use.times(d_o, u, b_transposed=True), q_scale))
            use.publish()
            d_q = _scaled(use.times(d_o, state), entry * q_scale)
            d_q = use.plus(d_q, b, k)
            queried = _dot(q, d_q)
            finish(key_head, q, q_norm, d_q, queried)

            d_v = load(_tile(d_qkv, block, value_head), result)
            products = use.times(d_v, u, b_transposed=True)
            sums.own[block, head] = jnp.sum(jnp.where(index(0) == index(1), products, 0.0), axis=1)
            a[...] = _rounded(jnp.where(index(0) > index(1), pairs(products, -k_norm), 0.0))
            use.publish()
            d_k = _scaled(use.times(d_v, state), -entry * k_norm)
            use.fetch(d_states.at[pl.ds((block * heads + head) * HEAD, HEAD)], state, state_arrived)
            d_k = use.plus(d_k, a, k)
            recalled = _dot(k, d_k)
            d_k = use.plus(use.plus(d_k, a, k, a_transposed=True), b, q, a_transposed=True)
            within = _dot(k, d_k)
            use.wait(state_arrived)
            d_k = use.plus(d_k, _rounded(_scaled(u[...], jnp.exp2(end - total) * k_norm)), state)
            along = _dot(k, d_k)
            finish(key_heads + key_head, k, k_norm, d_k, along)

            first, second = (_dot(state.at[x], load(before.at[x], result)) for x in (pl.ds(0, PART), pl.ds(PART, PART)))
            sums.net[block, head] = queried + recalled - (along - recalled)
            sums.carried[block, head] = along - within + (first + second) * jnp.exp2(end)

    written = jax.new_ref(d_qkv)
    (sums,) = launching.kernel(
        body,
        out_type=[GateSums(*[jax.ShapeDtypeStruct((blocks, heads, BLOCK), jnp.float32)] * 3)],
        scratch_types=(
            [swizzled((BLOCK, HEAD))] * 3,
            swizzled((HEAD, HEAD)),
            [swizzled(SQUARE)] * 2,
            plgpu.SMEM((BLOCK,), jnp.float32),
            plgpu.Barrier(num_arrivals=2),
            plgpu.Barrier(),
        ),
        grid=(blocks, key_heads),
        grid_names=("block", "key_head"),
        kernel_name="delta_token_gradients",
        compiler_params=compiler_params(reduction_scratch_bytes=0),
    )(qkv, d_out, solution, d_states, written)
    return jax.freeze(written), sums
