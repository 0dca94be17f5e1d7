"""Batch-invariant forms of the ops that otherwise split by the number of tokens, or leave a matmul to cuBLAS."""

from typing import Any

import jax
import jax.numpy as jnp

from jgdn.common.sizes import GROUP
from jgdn.pallas.activation import Activation
from jgdn.pallas.cards import processors
from jgdn.pallas.common import near_keys
from jgdn.pallas.common.groups import activation_needs
from jgdn.pallas.common.registers import TILE
from jgdn.pallas.pages import Pages
from jgdn.pallas.portable.attention import attend_splits, far_prefill
from jgdn.pallas.portable.experts import routed_by
from jgdn.pallas.portable.linear import linear, times
from jgdn.pallas.portable.matmul import matmul
from jgdn.pallas.rows import DecodeRows, PrefillRows
from jgdn.pallas.weights import Dense, Experts, Weight


def matmul_needs(a: Any, w: Weight, *_: Any, parts: int = 1, **__: Any) -> dict[str, bool]:
    return activation_needs(a) | {f"whole tiles of {TILE} weight rows": w.shape[0] % (parts * TILE) == 0}


def _small_matmul(x: jax.Array, w: jax.Array, dtype: Any) -> jax.Array:
    return matmul(x, Dense(jnp.pad(w.astype(x.dtype), ((0, -len(w) % TILE), (0, 0)))), dtype=dtype)[0, :, : len(w)]


def _fixed_split(rows: int, depth: int) -> int:
    """Split-K by the weight's shape alone, for about two blocks on each SM. Each piece is whole steps of any tiling, so
    all tilings cut at the same columns."""
    most = min(4, depth // (8 * GROUP), 5 * processors() * TILE // (2 * rows))
    return next((split for split in range(most, 1, -1) if depth % (split * 2 * GROUP) == 0), 1)


def output_projection(a: Activation, w: Weight) -> jax.Array:
    return times(a, w, split=_fixed_split(*w.shape))


def delta_projection(a: Activation, qkvz: Weight, ba: Dense) -> tuple[jax.Array, jax.Array]:
    return linear(a, qkvz), _small_matmul(a.dense(), ba.w, a.dtype)


def attention_decode(q: jax.Array, pages: Pages, tables: jax.Array, rows: DecodeRows) -> jax.Array:
    return near_keys.attention_decode(attend_splits, processors(), q, pages, tables, rows)


def attention_prefill(q: jax.Array, pages: Pages, tables: jax.Array, rows: PrefillRows, out: jax.Array) -> jax.Array:
    return near_keys.finish_prefill(q, pages, tables, rows, far_prefill(q, pages, tables, rows), out)


def experts(a: Activation, moe: Experts, live: jax.Array, *, top_k: int) -> jax.Array:
    return routed_by(_small_matmul(a.dense(), moe.router, jnp.float32), a, moe, live, top_k)
