"""Normalise and rotate the queries and keys of an attention layer, and put the keys and values into their pages."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from jgdn.model.config import ModelConfig
from jgdn.pallas import flash
from jgdn.pallas.mosaic import pl, plgpu
from jgdn.pallas.sizes import BLOCK

_TOKENS = 8  # a block of the grid takes one head of this many tokens


def kv_write_reference(
    qkv: jax.Array,  # [T, (2Hq + 2Hkv) * d]  each head's query then its gate | k | v
    q_norm: jax.Array,  # f32[d]
    k_norm: jax.Array,  # f32[d]
    cos: jax.Array,  # f32[T, rotary / 2]
    sin: jax.Array,
    destination: jax.Array,  # i32[T]  page * page_size + offset, or -1 for nowhere
    cache: jax.Array,  # [P, 2, Hkv, page_size, d]
    *,
    eps: float,
) -> tuple[jax.Array, jax.Array]:
    """Returns the queries [T, Hq*d] and the cache."""
    _, _, kv_heads, page_size, d = cache.shape
    tokens, half = cos.shape
    heads = qkv.reshape(tokens, -1, d)
    q, k, v = heads[:, : -2 * kv_heads : 2], heads[:, -2 * kv_heads : -kv_heads], heads[:, -kv_heads:]

    def prepare(x: jax.Array, weight: jax.Array) -> jax.Array:
        x = x.astype(jnp.float32)
        x = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps) * (1 + weight)
        a, b, c, s = x[..., :half], x[..., half : 2 * half], cos[:, None], sin[:, None]
        return jnp.concatenate([a * c - b * s, b * c + a * s, x[..., 2 * half :]], -1).astype(qkv.dtype)

    # Scattering whole rows of a matrix is the one form that XLA does in place on every backend.
    lines = cache.reshape(-1, d)
    page, offset = jnp.divmod(destination[:, None], page_size)
    line = (page * 2 * kv_heads + jnp.arange(2 * kv_heads)) * page_size + offset
    line = jnp.where(destination[:, None] >= 0, line, lines.shape[0])
    new = jnp.concatenate([prepare(k, k_norm), v], 1).astype(cache.dtype)
    lines = lines.at[line.reshape(-1)].set(new.reshape(-1, d), mode="drop")
    cache = lines.reshape(cache.shape)
    if kv_heads == 1 and jax.default_backend() == "cpu":  # XLA would move that axis, and copy all pages to move it back
        cache = with_layout_constraint(cache, Layout(tuple(range(cache.ndim))))
    return prepare(q, q_norm).reshape(tokens, -1), cache


def kv_write_kernel(
    qkv: jax.Array,
    q_norm: jax.Array,
    k_norm: jax.Array,
    cos: jax.Array,
    sin: jax.Array,
    destination: jax.Array,
    cache: jax.Array,
    *,
    eps: float,
) -> tuple[jax.Array, jax.Array]:
    _, _, kv_heads, page_size, d = cache.shape
    tokens, half = cos.shape
    q_heads = qkv.shape[1] // (2 * d) - kv_heads
    if tokens % _TOKENS or d % 128 or half % 32 or 2 * half >= d or qkv.dtype != cache.dtype:
        raise ValueError(
            f"kv_write needs tokens in eights, heads in multiples of 128, partly rotated in multiples of 64, "
            f"and one dtype; got {tokens} tokens, heads of {d}, {2 * half} rotated, {qkv.dtype} and {cache.dtype}"
        )
    # Sixteen lanes a token, 32 columns at a time: the two halves of a rotated pair then meet in one thread.
    tiling = plgpu.Tiling(((_TOKENS, 32), (2, 32), (2,)))
    layout = plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)
    pieces = ((0, half), (half, half), (2 * half, d - 2 * half))  # (first column, columns)

    def load(ref: Any, layout: Any = layout) -> jax.Array:
        return plgpu.load(ref, layout=layout, optimized=False).astype(jnp.float32)

    def spread(x: jax.Array, columns: int, axis: int) -> jax.Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(x, (_TOKENS, columns), [axis]), layout)

    def body(*refs: Any) -> None:
        qkv, q_norm, k_norm, cos, sin, destination, cache, q, staged = refs
        first, head = lax.axis_index("tokens") * _TOKENS, lax.axis_index("head")
        mine = pl.ds(first, _TOKENS)

        def prepare(source: Any, norm: Any, target: Any) -> None:
            xs = [load(source.at[:, pl.ds(*piece)]) for piece in pieces]
            weights = [1 + load(norm.at[pl.ds(*piece)], layout.reduce(0)) for piece in pieces]
            c, s = load(cos.at[mine]), load(sin.at[mine])
            scale = lax.rsqrt(sum((x * x).sum(axis=1) for x in xs) * (1 / d) + eps)
            a, b, rest = (x * spread(scale, w.size, 0) * spread(w, w.size, 1) for x, w in zip(xs, weights, strict=True))
            for piece, x in zip(pieces, (a * c - b * s, b * c + a * s, rest), strict=True):
                target[:, pl.ds(*piece)] = x.astype(target.dtype)

        def query() -> None:
            prepare(qkv.at[mine, pl.ds(2 * head * d, d)], q_norm, q.at[mine, pl.ds(head * d, d)])

        def key_or_value() -> None:
            source = qkv.at[mine, pl.ds((q_heads + head) * d, d)]
            is_value, kv_head = lax.div(head - q_heads, kv_heads), lax.rem(head - q_heads, kv_heads)
            places = [destination[first + i] for i in range(_TOKENS)]

            def value() -> None:
                staged[...] = plgpu.load(source, layout=layout, optimized=False)

            lax.cond(is_value == 1, value, lambda: prepare(source, k_norm, staged))
            plgpu.commit_smem()
            for i, place in enumerate(places):
                line = cache.at[lax.div(place, page_size), is_value, kv_head, lax.rem(place, page_size)]
                pl.when(place >= 0)(partial(plgpu.copy_smem_to_gmem, staged.at[i], line))
            plgpu.wait_smem_to_gmem(0)

        lax.cond(head < q_heads, query, key_or_value)

    updated = jax.new_ref(cache)
    q = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((tokens, q_heads * d), qkv.dtype),
        scratch_types=(plgpu.SMEM((_TOKENS, d), cache.dtype),),
        grid=(tokens // _TOKENS, q_heads + 2 * kv_heads),
        grid_names=("tokens", "head"),
        kernel_name="kv_write",
        compiler_params=flash.compiler_params(),
    )(qkv, q_norm, k_norm, cos, sin, destination, updated)
    return q, jax.freeze(updated)


def kv_write_check(config: ModelConfig, op: Any) -> tuple[Any, Any]:
    """Tokens on both sides of a page boundary, and two that go nowhere."""
    rng = np.random.default_rng(0)
    d, kv_heads = config.head_dim, config.num_key_value_heads
    qkv = jnp.asarray(rng.standard_normal((8, 2 * (config.num_attention_heads + kv_heads) * d)), jnp.bfloat16)
    norms = jnp.asarray(rng.uniform(-0.5, 0.5, (2, d)), jnp.float32)
    angles = jnp.asarray(rng.uniform(0, 6, (8, config.rotary_dim // 2)), jnp.float32)
    destination = jnp.array([190, 191, 64, 65, -1, 3, 4, -1])
    cache = jnp.zeros((3, 2, kv_heads, BLOCK, d), jnp.bfloat16)
    arguments = (qkv, *norms, jnp.cos(angles), jnp.sin(angles), destination, cache)
    return op(*arguments, eps=config.rms_norm_eps), kv_write_reference(*arguments, eps=config.rms_norm_eps)
