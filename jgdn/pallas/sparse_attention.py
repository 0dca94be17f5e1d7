"""Attention over the groups of tokens that each query has chosen, and over its own unfinished group."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.pallas.op import Op
from jgdn.pallas.pages import Pages

TILE = 16  # queries whose keys are gathered together. It is fixed, so a token's bits depend on no other


def attend_groups_reference(
    q: jax.Array,  # [T, Hq * d]
    pages: Pages,
    tables: jax.Array,  # i32[R, max pages]
    row: jax.Array,  # i32[T]
    position: jax.Array,  # i32[T]  -1 for a token to leave as it is
    chosen: jax.Array,  # i32[T, K]  distinct groups, all complete at that position
    out: jax.Array,  # [T, Hq * d]
    *,
    group_size: int,
) -> jax.Array:
    """`out`, with the tokens that have a position replaced."""
    precision = "highest" if q.dtype == jnp.float32 else None
    einsum = partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)
    (wanted,) = jnp.nonzero(position >= 0, size=len(q) + -len(q) % TILE, fill_value=len(q))
    grouped = pages.data.reshape(*pages.data.shape[:4], -1, group_size, pages.head_dim)

    def one_token(q: jax.Array, row: jax.Array, position: jax.Array, chosen: jax.Array) -> jax.Array:
        groups = jnp.append(chosen, (position + 1) // group_size)
        page, within = jnp.divmod(groups, grouped.shape[4])
        seen = groups[:, None] * group_size + jnp.arange(group_size) <= position
        stored = grouped[pages.layer[0], tables[row, page], :, :, within]  # [K + 1, 2, Hkv, group size, d]
        kv = jnp.where(seen[:, None, None, :, None], pages.values(stored), 0).astype(q.dtype)
        scores = einsum("hgd,khsd->hgks", q.reshape(pages.heads, -1, pages.head_dim), kv[:, 0])
        weights = jax.nn.softmax(jnp.where(seen, scores * pages.head_dim**-0.5, -jnp.inf), axis=(2, 3))
        return einsum("hgks,khsd->hgd", weights.astype(q.dtype), kv[:, 1]).ravel().astype(q.dtype)

    def one_tile(i: jax.Array, out: jax.Array) -> jax.Array:
        tokens = lax.dynamic_slice_in_dim(wanted, i * TILE, TILE)
        inputs = (jnp.take(x, tokens, axis=0, mode="clip") for x in (q, row, position, chosen))
        return out.at[tokens].set(jax.vmap(one_token)(*inputs), mode="drop")

    return lax.fori_loop(0, -(-(position >= 0).sum() // TILE), one_tile, out)


attend_groups = Op("attend_groups", attend_groups_reference, ())
