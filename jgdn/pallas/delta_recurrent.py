"""The gated delta rule for decode rows: one read and one write of the state, however many drafts are verified.

With a head's memory M [V, K], a decay α, and q and k as they come, before their L2 norms r(q) and r(k):

    M ← α M        w = r(k) β (v − r(k) M k)        M ← M + w kᵀ        o = r(q) M q / √K

Which of a step's tokens stand is known only afterwards, so their (α, w, k) are left pending, and the next step folds
the accepted ones into M. The new tokens never need M itself, only its products with their own q and k. Those are one
matrix product, and the recurrence then runs on them: M x ← α M x + w (k · x).
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jgdn.model.config import ModelConfig
from jgdn.pallas.delta_factors import L2_EPSILON
from jgdn.pallas.mosaic import pl, plgpu
from jgdn.pallas.registers import column_layout, explicit_params, f32, load, spread, swizzled, take, times_transposed
from jgdn.pallas.rows import DecodeRows


class Pending(NamedTuple):
    """The last step's updates, not yet in the memory. Each value head has its own keys, so that no two share data."""

    update: jax.Array  # [S, Hv, W, K + V]  k, then w
    decay: jax.Array  # f32[S, Hv, W]  α


def init_pending(config: ModelConfig, slots: int, width: int, dtype: DTypeLike) -> Pending:
    shape = (slots, config.linear_num_value_heads, width)
    columns = config.linear_key_head_dim + config.linear_value_head_dim
    return Pending(jnp.zeros((*shape, columns), dtype), jnp.zeros(shape, jnp.float32))


def _einsum(subscripts: str, *operands: jax.Array) -> jax.Array:
    return jnp.einsum(subscripts, *operands, precision="highest")


def _fold(memory: jax.Array, pending: Pending, accepted: jax.Array) -> jax.Array:
    """One slot's memory [Hv, V, K] after the first `accepted` of its pending tokens."""
    stands = jnp.arange(pending.decay.shape[1]) < accepted
    k, w = jnp.split(jnp.where(stands[:, None], pending.update, 0).astype(jnp.float32), [memory.shape[2]], axis=2)
    decay = jnp.pad(jnp.where(stands, pending.decay, 1), ((0, 0), (0, 1)), constant_values=1)
    since = lax.cumprod(decay, axis=1, reverse=True)[..., None]  # [Hv, W + 1, 1]  the decay from each token on
    return since[:, :1] * memory + _einsum("hwv,hwk->hvk", since[:, 1:] * w, k)


def _verify(memory: jax.Array, qkv: jax.Array, decay: jax.Array, beta: jax.Array) -> tuple[jax.Array, Pending]:
    """One row's outputs [W, Hv * V] and what it leaves pending. `decay` and `beta` are [W, Hv]."""
    (heads, value_dim, key_dim), width = memory.shape, len(qkv)
    qk, v = jnp.split(qkv.astype(jnp.float32), [qkv.shape[1] - heads * value_dim], axis=1)
    qk = qk.reshape(width, 2, -1, key_dim)
    qk = jnp.repeat(qk, heads // qk.shape[2], axis=2)  # [W, 2, Hv, K]
    norms = lax.rsqrt(jnp.sum(qk * qk, axis=3, keepdims=True) + L2_EPSILON)
    overlaps = _einsum("ihk,jchk->ijch", qk[:, 1], qk)[..., None]

    def token(products: jax.Array, inputs: Any) -> tuple[jax.Array, Any]:
        i, v, decay, beta, (q_norm, k_norm), overlap = inputs
        products = decay * products  # [W, 2, Hv, V]  M q and M k of every token
        w = (k_norm * beta * (v - k_norm * products[i, 1])).astype(qkv.dtype)
        products += overlap * w
        return products, (q_norm * key_dim**-0.5 * products[i, 0], w)

    inputs = (jnp.arange(width), v.reshape(width, heads, value_dim), decay[..., None], beta[..., None], norms, overlaps)
    _, (out, w) = lax.scan(token, _einsum("hvk,wchk->wchv", memory, qk), inputs)
    update = jnp.concatenate([qk[:, 1].astype(qkv.dtype), w], axis=2)
    return out.reshape(width, -1).astype(qkv.dtype), Pending(update.swapaxes(0, 1), decay.T)


def delta_recurrent_reference(
    qkv: jax.Array,  # [T, C]  after the convolution
    ba: jax.Array,  # [T, 2 * Hv]
    A_log: jax.Array,  # f32[Hv]
    dt_bias: jax.Array,  # f32[Hv]
    memory: jax.Array,  # f32[S, Hv, V, K]
    pending: Pending,
    rows: DecodeRows,
) -> tuple[jax.Array, jax.Array, Pending]:
    """Returns the outputs [T, Hv * V], the memory with the accepted tokens folded in, and the new pending tokens."""
    b, a = jnp.split(ba.astype(jnp.float32), 2, axis=1)
    decay, beta = jnp.exp(-jnp.exp(A_log) * jax.nn.softplus(a + dt_bias)), jax.nn.sigmoid(b)
    live = rows.slot >= 0
    (live_rows,) = jnp.nonzero(live, size=len(live))

    def row(i: jax.Array, carry: tuple[jax.Array, jax.Array, Pending]) -> tuple[jax.Array, jax.Array, Pending]:
        out, memory, pending = carry
        r = live_rows[i]
        slot, start = rows.slot[r], r * rows.width
        folded = _fold(memory[slot], Pending(*(x[slot] for x in pending)), rows.accepted[r])
        o, left = _verify(folded, *(lax.dynamic_slice_in_dim(x, start, rows.width) for x in (qkv, decay, beta)))
        # Without this, the new decays do not depend on the old ones' last read, and XLA copies them to be safe.
        folded, left = lax.optimization_barrier((folded, left))
        memory, pending = jax.tree.map(
            lambda whole, new: lax.dynamic_update_index_in_dim(whole, new, slot, 0), (memory, pending), (folded, left)
        )
        return lax.dynamic_update_slice_in_dim(out, o, start, 0), memory, pending

    out = jnp.zeros((len(qkv), memory.shape[1] * memory.shape[2]), qkv.dtype)
    return lax.fori_loop(0, live.sum(), row, (out, memory, pending))


HEAD = 128  # K and V; also the threads of a block
HALF = 64  # the rows of M that are in registers at a time, one wgmma tile
AHEAD = 264  # a block asks the L2 cache for the state of the block this much later: two for each multiprocessor


def _head_step(
    refs: Any, smem: Any, row: jax.Array, head: jax.Array, slot: jax.Array, accepted: jax.Array, prefetch: Callable
) -> None:
    qkv, ba, A_log, dt_bias, memory, update, decay, out = refs
    _, heads, width = decay.shape
    key_heads = (qkv.shape[1] // HEAD - heads) // 2
    padded = smem.overlaps.shape[1]
    start, key_head, columns, tile = row * width, lax.div(head, heads // key_heads), column_layout(), plgpu.Layout.WGMMA

    for half in range(2):
        span = pl.ds(half * HALF, HALF)
        plgpu.copy_gmem_to_smem(memory.at[slot, head, span], smem.memory.at[span], smem.loaded.at[half])
    old_k, old_w = (load(update.at[slot, head, :, pl.ds(i * HEAD, HEAD)], columns) for i in range(2))
    old_decay = [decay[slot, head, i] for i in range(width)]
    q, k, v = (
        load(qkv.at[pl.ds(start, width), pl.ds(block * HEAD, HEAD)], columns)
        for block in (key_head, key_heads + key_head, 2 * key_heads + head)
    )
    gates = [(ba[start + i, head], ba[start + i, heads + head]) for i in range(width)]
    rate, bias = -lax.exp(A_log[head]), dt_bias[head]

    kept = jnp.float32(1)
    scaled: list[jax.Array] = []
    for i in reversed(range(width)):
        scaled.insert(0, kept * f32(take(old_w, i)))
        kept = lax.select(i < accepted, kept * old_decay[i], kept)
    smem.old_k[...] = f32(old_k)
    smem.old_w[...] = lax.concatenate(scaled, 0)
    smem.kq[:padded] = lax.concatenate([k, q] + [take(q, 0)] * (padded - 2 * width), 0)
    plgpu.commit_smem()
    kq = smem.kq.at[:padded]
    smem.overlaps[...] = times_transposed(smem.kq, kq)

    @pl.loop(0, 2)
    def each_half(half: jax.Array) -> None:
        span = pl.ds(pl.multiple_of(half * HALF, HALF), HALF)

        def fold(i: jax.Array, m: jax.Array) -> jax.Array:
            w = spread(load(smem.old_w.at[i, span], tile.reduce(1)), m.shape, 0, tile)
            return m + w * spread(load(smem.old_k.at[i], tile.reduce(0)), m.shape, 1, tile)

        plgpu.barrier_wait(smem.loaded.at[half])
        m = lax.fori_loop(0, accepted, fold, kept * smem.memory[span])
        memory[slot, head, span] = m
        smem.products[span, :padded] = times_transposed(m.astype(kq.dtype), kq)

    prefetch()
    plgpu.commit_smem()
    products = load(smem.products.at[:, : 2 * width].T, columns)  # [2 W, V]  M k, then M q
    outputs, updates = [], []
    for i, (b, a) in enumerate(gates):
        a = f32(a) + bias
        alpha = lax.exp(rate * (lax.max(a, 0.0) + lax.log(1 + lax.exp(-lax.abs(a)))))
        k_norm, q_norm = (lax.rsqrt(smem.overlaps[j, j] + L2_EPSILON) for j in (i, width + i))
        products *= alpha
        w = k_norm / (1 + lax.exp(-f32(b))) * (f32(take(v, i)) - k_norm * take(products, i))
        updates.append(w.astype(k.dtype))
        overlap = spread(load(smem.overlaps.at[i, : 2 * width], columns.reduce(1)), products.shape, 0, columns)
        products += overlap * lax.concatenate([f32(updates[-1])] * (2 * width), 0)
        outputs.append(q_norm * HEAD**-0.5 * take(products, width + i))
        decay[slot, head, i] = alpha
    out[pl.ds(start, width), pl.ds(head * HEAD, HEAD)] = lax.concatenate(outputs, 0).astype(out.dtype)
    update[slot, head, :, :HEAD] = k
    update[slot, head, :, HEAD:] = lax.concatenate(updates, 0)


def delta_recurrent_kernel(
    qkv: jax.Array,
    ba: jax.Array,
    A_log: jax.Array,
    dt_bias: jax.Array,
    memory: jax.Array,
    pending: Pending,
    rows: DecodeRows,
) -> tuple[jax.Array, jax.Array, Pending]:
    """One block for each row and value head."""
    heads, width = memory.shape[1], rows.width
    if memory.shape[2:] != (HEAD, HEAD) or qkv.dtype != jnp.bfloat16 or 2 * width > HALF:
        raise ValueError(
            f"delta_recurrent needs bfloat16, heads of {HEAD} × {HEAD} and at most {HALF // 2} tokens a row, "
            f"not {qkv.dtype}, {memory.shape[2:]} and {width}"
        )

    def body(slots: Any, accepted: Any, *refs: Any, **smem: Any) -> None:
        row, head = lax.axis_index("row"), lax.axis_index("head")
        slot, stand = slots[row], accepted[row]
        later = row * heads + head + AHEAD
        later_slot = slots[lax.min(lax.div(later, heads), len(rows.slot) - 1)]

        def prefetch() -> None:
            real = (later < len(rows.slot) * heads) & (later_slot >= 0)
            for state in (refs[5], refs[4]):  # its pending updates and its memory
                plgpu.async_prefetch(state.at[later_slot, lax.rem(later, heads)], predicate=real)

        pl.when(slot >= 0)(lambda: _head_step(refs, SimpleNamespace(**smem), row, head, slot, stand, prefetch))

    padded = -(-2 * width // 8) * 8
    state = [jax.new_ref(x) for x in (memory, *pending)]
    out = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((len(qkv), heads * HEAD), qkv.dtype),
        scratch_types={
            "memory": swizzled((HEAD, HEAD), jnp.float32),
            "kq": swizzled((HALF, HEAD), qkv.dtype),
            "old_k": plgpu.SMEM((width, HEAD), jnp.float32),
            "old_w": plgpu.SMEM((width, HEAD), jnp.float32),
            "overlaps": plgpu.SMEM((HALF, padded), jnp.float32),
            "products": plgpu.SMEM((HEAD, padded + 2), jnp.float32),
            "loaded": plgpu.Barrier(num_barriers=2),
        },
        grid=(len(rows.slot), heads),
        grid_names=("row", "head"),
        kernel_name="delta_recurrent",
        compiler_params=explicit_params(),
    )(rows.slot, rows.accepted, qkv, ba, A_log, dt_bias, *state)
    memory, update, decay = map(jax.freeze, state)
    return out, memory, Pending(update, decay)


def delta_recurrent_check(config: ModelConfig, op: Callable[..., Any]) -> tuple[Any, Any]:
    """Two full rows that roll back by different amounts."""
    heads, width, random = config.linear_num_value_heads, 4, np.random.default_rng(0)

    def normal(shape: tuple[int, ...], dtype: DTypeLike = jnp.float32, scale: float = 1) -> jax.Array:
        return jnp.asarray(scale * random.standard_normal(shape, np.float32), dtype)

    empty = jax.eval_shape(lambda: init_pending(config, 2, width, jnp.bfloat16))
    args = (
        normal((2 * width, config.conv_channels), jnp.bfloat16),
        normal((2 * width, 2 * heads), jnp.bfloat16),
        normal((heads,)) - 2,
        normal((heads,)),
        # A product of two vectors, to keep megabytes of constants out of the program.
        normal((2, heads, config.linear_value_head_dim, 1)) * normal((2, heads, 1, config.linear_key_head_dim)),
        Pending(normal(empty.update.shape, jnp.bfloat16, 0.7), jax.nn.sigmoid(normal(empty.decay.shape) + 2)),
        DecodeRows(jnp.array([1, 0]), jnp.array([9, 9]), jnp.array([width, width]), jnp.array([1, 3]), width),
    )
    return op(*args), delta_recurrent_reference(*args)
