"""The gated delta rule over prefill rows, in its chunked WY form: a block of tokens at a time.

Token by token, with S a head's state [V, K]:

    S ← exp(g)·S        u = β(v − S k)        S ← S + u ⊗ k        o = S q

Within a block, let D[i, j] be the decay from token j to token i, and d[i] that from the block's start. Then

    U = (I + β·tril(D ∘ K Kᵀ, −1))⁻¹ β(V − d·K Sᵀ)
    O = d·Q Sᵀ + tril(D ∘ Q Kᵀ) U
    S ← d[last]·S + Uᵀ (D[last]·K)

Every exponent is a sum of g, never its negative, so no decay overflows. On the GPU the work is two kernels:
`delta_factors` does whatever is free of S for all blocks at once, and `delta_scan` carries S from block to block.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgdn.common.sizes import BLOCK
from jgdn.pallas import portable
from jgdn.pallas.common.delta_factors import delta_chunk_needs
from jgdn.pallas.delta_state import L2_EPSILON, DeltaState, DeltaWeights
from jgdn.pallas.hopper import CARDS
from jgdn.pallas.hopper import delta_scan as hopper
from jgdn.pallas.noise import Noise
from jgdn.pallas.op import Candidate, Example, Op
from jgdn.pallas.portable.delta_chunk import delta_chunk as portable_kernel
from jgdn.pallas.rows import PrefillRows, example_prefill

_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)
_matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


@jax.custom_jvp
def _invert(lower: Array) -> Array:
    """(I + lower)⁻¹, by merging diagonal blocks in pairs. Unlike a power series, that stays accurate when keys repeat.

    On a CPU, `triangular_solve` is a LAPACK call that waits for helpers from the thread pool that it runs on. With as
    many devices as cores every thread can be in that wait at once, and the step never ends.
    """
    index = jnp.arange(lower.shape[-1])
    apart = index[:, None] ^ index  # its top bit is the size of the two blocks that an entry joins

    def merge(level: Array, inverse: Array) -> Array:
        return inverse - _matmul(_matmul(inverse, jnp.where(apart >> level == 1, lower, 0)), inverse)

    pairs = (apart == 0) - jnp.where(apart == 1, lower, 0)
    return lax.fori_loop(1, (len(index) - 1).bit_length(), merge, pairs)


@_invert.defjvp
def _invert_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _invert(*primals)
    return inverse, -_matmul(_matmul(inverse, tangents[0]), inverse)


def delta_block(state: Array, q: Array, k: Array, v: Array, g: Array, beta: Array) -> tuple[Array, Array]:
    """One block in float32, differentiable: (o [H, T, V], state).

    state [H, V, K]; q and k [H, T, K], already normalised; v [H, T, V]; g and beta [H, T].
    """
    tokens = jnp.arange(g.shape[-1])
    earlier = tokens[:, None] > tokens
    seen = tokens[:, None] >= tokens
    # Each span is summed on its own: a difference of running sums would lose a weak decay after a strong one.
    spans = _einsum("it,htj->hij", seen.astype(g.dtype), jnp.where(earlier, g[:, :, None], 0))
    decay = jnp.where(seen, jnp.exp(spans), 0)  # [H, T, T]
    entry = jnp.exp(spans[:, :, :1] + g[:, :1, None])  # [H, T, 1]

    gram = beta[:, :, None] * decay * _einsum("hik,hjk->hij", k, k)
    error = beta[:, :, None] * (v - entry * _einsum("hik,hvk->hiv", k, state))
    u = _einsum("hij,hjv->hiv", _invert(jnp.where(earlier, gram, 0)), error)
    o = entry * _einsum("hik,hvk->hiv", q, state) + _einsum("hij,hjv->hiv", decay * _einsum("hik,hjk->hij", q, k), u)
    return o, entry[:, -1:] * state + _einsum("hjv,hjk->hvk", u, decay[:, -1, :, None] * k)


def gates(ba: Array, weights: DeltaWeights) -> tuple[Array, Array]:
    """g and β, each f32[..., H]."""
    b, a = jnp.split(ba.astype(jnp.float32), 2, axis=-1)
    return -jnp.exp(weights.A_log) * jax.nn.softplus(a + weights.dt_bias), jax.nn.sigmoid(b)


def advance(recurrent: Array, qkv: Array, g: Array, beta: Array) -> tuple[Array, Array]:
    """One block of convolved tokens [T, 2 Hk K + Hv V] through one recurrent state [Hv, V, K]: (it, o [T, Hv V])."""
    (heads, value_dim, key_dim), tokens = recurrent.shape, len(qkv)
    key_width = (qkv.shape[1] - heads * value_dim) // 2
    q, k, v = jnp.split(qkv.astype(jnp.float32), [key_width, 2 * key_width], axis=1)

    def unit_heads(x: Array) -> Array:
        x = x.reshape(tokens, -1, key_dim).swapaxes(0, 1)
        x *= lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + L2_EPSILON)
        # On a GPU, XLA fuses the norm with the repeat and the matmuls' concatenation, and gets that fusion wrong.
        return jnp.repeat(lax.optimization_barrier(x), heads // x.shape[0], axis=0)

    v = v.reshape(tokens, heads, value_dim).swapaxes(0, 1)
    o, recurrent = delta_block(recurrent, unit_heads(q) * key_dim**-0.5, unit_heads(k), v, g.T, beta.T)
    return recurrent, o.swapaxes(0, 1).reshape(tokens, -1).astype(qkv.dtype)


def delta_chunk_reference(
    qkv: Array, ba: Array, weights: DeltaWeights, state: DeltaState, rows: PrefillRows
) -> tuple[Array, DeltaState]:
    """From convolved tokens [T, 2 Hk K + Hv V] and their gates [T, 2 Hv], the outputs [T, Hv V]."""
    layer, (owned,) = state.layer[0], jnp.nonzero(rows.owner >= 0, size=rows.owner.size)

    def one_block(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        out, recurrent = carry
        block = owned[index]
        row, first = rows.owner[block], block * BLOCK
        live = (first + jnp.arange(BLOCK) < rows.start[row] + rows.length[row])[:, None]
        x, own_ba = (lax.dynamic_slice_in_dim(x, first, BLOCK) for x in (qkv, ba))
        inputs = (jnp.where(live, x, 0) for x in (x, *gates(own_ba, weights)))

        slot = rows.slot[row]
        source = jnp.where(first == rows.start[row], rows.source[row], slot)
        own, o = advance(jnp.where(source >= 0, recurrent[layer, source], 0), *inputs)
        snapshot = jnp.where(rows.snapshot[block] >= 0, rows.snapshot[block], slot)
        recurrent = recurrent.at[layer, jnp.stack([slot, snapshot])].set(own)
        return lax.dynamic_update_slice_in_dim(out, o, first, axis=0), recurrent

    out = jnp.zeros((len(qkv), state.recurrent.shape[2] * state.recurrent.shape[3]), qkv.dtype)
    out, recurrent = lax.fori_loop(0, jnp.sum(rows.owner >= 0), one_block, (out, state.recurrent))
    return out, state.replace(recurrent=recurrent)


def _example(noise: Noise, qkv: Any, ba: Any, weights: DeltaWeights, state: DeltaState, _: Any) -> Example:
    rows, defined, slots = example_prefill()
    tokens = (noise((defined.size, x.shape[1]), x.dtype) for x in (qkv, ba))
    arguments = *tokens, weights.random(noise), state.example(noise, slots), rows
    return Example(arguments, lambda outputs: (outputs[0][defined], outputs[1].recurrent))


delta_chunk = Op(
    "delta_chunk",
    delta_chunk_reference,
    (
        Candidate(hopper.delta_chunk, CARDS, delta_chunk_needs),
        Candidate(portable_kernel, portable.CARDS, delta_chunk_needs),
    ),
    example=_example,
    variant=lambda qkv, *_: qkv.shape[1],
)
