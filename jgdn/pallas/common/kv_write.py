"""Fused QK-norm, RoPE and write to the paged KV cache.

Grid: (runs of 8 tokens, query, key and value heads). One warpgroup. Keys and values are staged in shared memory, and
go to their pages by TMA on Hopper if they stay bfloat16, or else by plain stores. Mosaic GPU places the barriers.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.sizes import FP8_MAX
from jgdn.pallas.cards import is_portable
from jgdn.pallas.common import launching
from jgdn.pallas.common.launching import compiler_params
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import f32, load, spread
from jgdn.pallas.pages import Pages

_TOKENS = 8  # a block of the grid takes one head of this many tokens


def kv_write_needs(qkv: Any, q_norm: Any, k_norm: Any, cos: Any, *rest: Any, eps: float) -> dict[str, bool]:
    (tokens, half), d = cos.shape, len(q_norm)
    return {
        "pages in FP8 or of the tokens' type": rest[-1].is_fp8 or qkv.dtype == rest[-1].data.dtype,
        f"a multiple of {_TOKENS} tokens": tokens % _TOKENS == 0,
        "heads of a multiple of 128, partly rotated in multiples of 64": d % 128 == half % 32 == 0 and 2 * half < d,
    }


def to_fp8(x: jax.Array) -> jax.Array:
    """The bytes of the nearest e4m3, by arithmetic that every card has."""
    size = jnp.minimum(jnp.abs(x), FP8_MAX)
    bits = lax.bitcast_convert_type(size, jnp.int32)
    normal = (bits - (120 << 23) + 0x7FFFF + ((bits >> 20) & 1)) >> 20
    subnormal = lax.bitcast_convert_type(size + 2.0**14, jnp.int32) & 15  # the sum's last bit is worth 2⁻⁹
    sign = (lax.bitcast_convert_type(x, jnp.int32) >> 24) & 0x80
    return (jnp.where(size < 2.0**-6, subnormal, normal) | sign).astype(jnp.uint8)


def _store(staged: Any, line: Any) -> None:
    x = plgpu.load(staged, layout=plgpu.Layout.WG_STRIDED(staged.shape, vec_size=min(2, staged.shape[0] // 128)))
    line[...] = x if x.dtype == line.dtype else to_fp8(x.astype(jnp.float32))


def kv_write(
    qkv: jax.Array,
    q_norm: jax.Array,
    k_norm: jax.Array,
    cos: jax.Array,
    sin: jax.Array,
    destination: jax.Array,
    pages: Pages,
    *,
    eps: float,
) -> tuple[jax.Array, Pages]:
    kv_heads, page_size, d = pages.data.shape[3:]
    (tokens, half), by_tma = cos.shape, not is_portable() and not pages.is_fp8
    q_heads = qkv.shape[1] // (2 * d) - kv_heads
    # Sixteen lanes a token, 32 columns at a time: the two halves of a rotated pair then meet in one thread.
    tiling = plgpu.Tiling(((_TOKENS, 32), (2, 32), (2,)))
    layout = plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)
    pieces = ((0, half), (half, half), (2 * half, d - 2 * half))  # (first column, columns)

    def across(x: jax.Array, columns: int, axis: int) -> jax.Array:
        return spread(x, (_TOKENS, columns), axis, layout)

    def body(*refs: Any) -> None:
        qkv, q_norm, k_norm, cos, sin, destination, layer, data, q, staged = refs
        first, head = lax.axis_index("tokens") * _TOKENS, lax.axis_index("head")
        mine = pl.ds(first, _TOKENS)

        def prepare(source: Any, norm: Any, target: Any) -> None:
            xs = [f32(load(source.at[:, pl.ds(*piece)], layout)) for piece in pieces]
            weights = [1 + f32(load(norm.at[pl.ds(*piece)], layout.reduce(0))) for piece in pieces]
            c, s = load(cos.at[mine], layout), load(sin.at[mine], layout)
            scale = lax.rsqrt(sum((x * x).sum(axis=1) for x in xs) * (1 / d) + eps)
            a, b, rest = (x * across(scale, w.size, 0) * across(w, w.size, 1) for x, w in zip(xs, weights, strict=True))
            for piece, x in zip(pieces, (a * c - b * s, b * c + a * s, rest), strict=True):
                target[:, pl.ds(*piece)] = x.astype(target.dtype)

        def query() -> None:
            prepare(qkv.at[mine, pl.ds(2 * head * d, d)], q_norm, q.at[mine, pl.ds(head * d, d)])

        def key_or_value() -> None:
            source = qkv.at[mine, pl.ds((q_heads + head) * d, d)]
            is_value, kv_head = lax.div(head - q_heads, kv_heads), lax.rem(head - q_heads, kv_heads)
            pool, places = data.at[layer[0]], [destination[first + i] for i in range(_TOKENS)]

            def value() -> None:
                staged[...] = load(source, layout)

            lax.cond(is_value == 1, value, lambda: prepare(source, k_norm, staged))
            if by_tma:
                plgpu.commit_smem()
            for i, place in enumerate(places):
                line = pool.at[lax.div(place, page_size), is_value, kv_head, lax.rem(place, page_size)]
                pl.when(place >= 0)(partial(plgpu.copy_smem_to_gmem if by_tma else _store, staged.at[i], line))
            if by_tma:
                plgpu.wait_smem_to_gmem(0)

        lax.cond(head < q_heads, query, key_or_value)

    updated = jax.new_ref(pages.data)
    q = launching.kernel(
        body,
        brief=True,
        out_type=jax.ShapeDtypeStruct((tokens, q_heads * d), qkv.dtype),
        scratch_types=(plgpu.SMEM((_TOKENS, d), qkv.dtype),),
        grid=(tokens // _TOKENS, q_heads + 2 * kv_heads),
        grid_names=("tokens", "head"),
        kernel_name="kv_write",
        compiler_params=compiler_params(),
    )(qkv, q_norm, k_norm, cos, sin, destination, pages.layer, updated)
    return q, pages.replace(data=jax.freeze(updated))
