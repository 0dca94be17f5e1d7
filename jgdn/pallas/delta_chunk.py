"""The gated delta rule over prefill rows, a block of tokens at a time.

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
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgdn.model.config import ModelConfig
from jgdn.pallas.delta_factors import HEAD, L2_EPSILON, delta_factors
from jgdn.pallas.delta_scan import delta_scan
from jgdn.pallas.prefill_case import check_case
from jgdn.pallas.rows import PrefillRows
from jgdn.pallas.sizes import BLOCK

_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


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

    overlap = beta[:, :, None] * decay * _einsum("hik,hjk->hij", k, k)
    error = beta[:, :, None] * (v - entry * _einsum("hik,hvk->hiv", k, state))
    u = lax.linalg.triangular_solve(overlap, error, left_side=True, lower=True, unit_diagonal=True)
    o = entry * _einsum("hik,hvk->hiv", q, state) + _einsum("hij,hjv->hiv", decay * _einsum("hik,hjk->hij", q, k), u)
    return o, entry[:, -1:] * state + _einsum("hjv,hjk->hvk", u, decay[:, -1, :, None] * k)


def delta_chunk_reference(
    qkv: Array,  # [T, 2 Hk K + Hv V]  after the convolution
    ba: Array,  # [T, 2 Hv]
    A_log: Array,  # f32[Hv]
    dt_bias: Array,  # f32[Hv]
    memory: Array,  # f32[S, Hv, V, K]
    rows: PrefillRows,
    out: Array,  # [T, Hv V]  blocks that no row owns are kept
) -> tuple[Array, Array]:
    _, heads, value_dim, key_dim = memory.shape
    key_width = (qkv.shape[1] - heads * value_dim) // 2
    (owned,) = jnp.nonzero(rows.owner >= 0, size=rows.owner.size)

    def unit_heads(x: Array) -> Array:
        x = x.reshape(BLOCK, -1, key_dim).swapaxes(0, 1)
        x *= lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + L2_EPSILON)
        # On a GPU, XLA fuses the norm with the repeat and the products' concatenation, and gets that fusion wrong.
        return jnp.repeat(lax.optimization_barrier(x), heads // x.shape[0], axis=0)

    def advance(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        out, memory = carry
        block = owned[index]
        row, first = rows.owner[block], block * BLOCK
        live = (first + jnp.arange(BLOCK) < rows.start[row] + rows.length[row])[:, None]
        x = jnp.where(live, lax.dynamic_slice_in_dim(qkv, first, BLOCK), 0).astype(jnp.float32)
        q, k, v = jnp.split(x, [key_width, 2 * key_width], axis=1)
        b, a = jnp.split(lax.dynamic_slice_in_dim(ba, first, BLOCK).astype(jnp.float32), 2, axis=1)
        g = jnp.where(live, -jnp.exp(A_log) * jax.nn.softplus(a + dt_bias), 0)
        beta = jnp.where(live, jax.nn.sigmoid(b), 0)

        slot = rows.slot[row]
        source = jnp.where(first == rows.start[row], rows.source[row], slot)
        state = jnp.where(source >= 0, memory[source], 0)
        v = v.reshape(BLOCK, heads, value_dim).swapaxes(0, 1)
        o, state = delta_block(state, unit_heads(q) * key_dim**-0.5, unit_heads(k), v, g.T, beta.T)

        o = o.swapaxes(0, 1).reshape(BLOCK, -1).astype(out.dtype)
        snapshot = jnp.where(rows.snapshot[block] >= 0, rows.snapshot[block], slot)
        memory = memory.at[jnp.stack([slot, snapshot])].set(state)
        return lax.dynamic_update_slice_in_dim(out, o, first, axis=0), memory

    return lax.fori_loop(0, jnp.sum(rows.owner >= 0), advance, (out, memory))


def delta_chunk_kernel(
    qkv: Array, ba: Array, A_log: Array, dt_bias: Array, memory: Array, rows: PrefillRows, out: Array
) -> tuple[Array, Array]:
    if memory.shape[2:] != (HEAD, HEAD):
        raise ValueError(f"delta_chunk needs heads of {HEAD} × {HEAD}, not {memory.shape[2:]}")
    if not qkv.dtype == ba.dtype == out.dtype == jnp.bfloat16:
        raise ValueError(f"delta_chunk needs bfloat16 activations, not {qkv.dtype}, {ba.dtype} and {out.dtype}")
    if qkv.shape[0] % BLOCK:
        raise ValueError(f"delta_chunk needs a multiple of {BLOCK} tokens, not {qkv.shape[0]}")
    return delta_scan(qkv, delta_factors(qkv, ba, A_log, dt_bias, rows), memory, rows, out)


def delta_chunk_check(config: ModelConfig, op: Callable[..., tuple[Array, Array]]) -> tuple[tuple, tuple]:
    rows, defined, slots = check_case()
    heads = config.linear_num_value_heads
    shapes = (
        (defined.size, config.conv_channels),
        (defined.size, 2 * heads),
        (defined.size, heads * config.linear_value_head_dim),
        (slots, heads, config.linear_value_head_dim, config.linear_key_head_dim),
    )
    qkv, ba, out, memory = (jax.random.normal(jax.random.key(seed), shape) for seed, shape in enumerate(shapes))
    qkv, ba, out = (x.astype(jnp.bfloat16) for x in (qkv, ba, out / 64))
    case = qkv, ba, jnp.linspace(-6.0, 1.0, heads), jnp.linspace(-1.0, 1.0, heads), memory / 8, rows, out
    (o, memory), (want_o, want_memory) = op(*case), delta_chunk_reference(*case)
    return (o[defined], memory), (want_o[defined], want_memory)
