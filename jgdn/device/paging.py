"""Copies whole pages, and keeps snapshots of recurrent states in them, on one device's shard of the cache.

A snapshot is only bytes. It is laid over as many KV pages as it needs, so that states and keys come from one pool. The
kernels never read a page's unwritten part, so what a snapshot leaves behind does no harm.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.device.cache import Cache, CacheLayout
from jgdn.pallas.pages import Pages, movable, with_rows


def read_pages(pages: Pages, ids: jax.Array) -> tuple[jax.Array, ...]:
    """[L, len(ids), ...] of each of its pools."""
    return tuple(_read(pool, ids) for pool in pages.pools)


def write_pages(cache: Cache, ids: jax.Array, parts: tuple[jax.Array, ...]) -> Cache:
    pools = (_written(pool, ids, part) for pool, part in zip(cache.pages.pools, parts, strict=True))
    return cache.with_pages(cache.pages.with_pools(*pools))


def copy_page(cache: Cache, source_and_target: jax.Array) -> Cache:
    page = read_pages(cache.pages, source_and_target[:1])
    return write_pages(cache, source_and_target[1:], lax.optimization_barrier(page))  # fused, it would copy the pool


def pages_for_state(layout: CacheLayout) -> int:
    cache = jax.eval_shape(layout.empty)
    snapshot = jax.tree.leaves(jax.eval_shape(lambda cache: _snapshot(layout, cache, 0, 0), cache))
    return -(-sum(_size_in(cache.pages, part) for part in snapshot) // _page_size(cache.pages))


def save_state(layout: CacheLayout, cache: Cache, transfer: jax.Array) -> Cache:
    """`transfer` is a slot, its position, and then the pages."""
    slot, position, ids, dtype = transfer[0], transfer[1], transfer[2:], cache.pages.data.dtype
    parts = jax.tree.leaves(_snapshot(layout, cache, slot, position))
    if not parts:
        return cache
    flat = jnp.concatenate([movable(lax.bitcast_convert_type(part, dtype)).ravel() for part in parts])
    flat = jnp.pad(flat, (0, len(ids) * _page_size(cache.pages) - len(flat)))
    return cache.with_pages(cache.pages.replace(data=_written(cache.pages.data, ids, flat, unique=True)))


def load_state(layout: CacheLayout, cache: Cache, transfer: jax.Array) -> Cache:
    slot, position, ids = transfer[0], transfer[1], transfer[2:]
    flat, start = movable(_read(cache.pages.data, ids)).ravel(), 0

    def take(like: Any) -> jax.Array:
        nonlocal start
        size, each = _size_in(cache.pages, like), like.dtype.itemsize // flat.dtype.itemsize
        part, start = flat[start : start + size], start + size
        return lax.bitcast_convert_type(part if each == 1 else part.reshape(-1, each), like.dtype).reshape(like.shape)

    saved = jax.tree.map(take, jax.eval_shape(lambda: _snapshot(layout, cache, slot, position)))
    return cache.replace(
        layers={
            name: kind.restore(cache.layers[name], slot, position, saved[name]) for name, kind in layout.kinds.items()
        }
    )


def _snapshot(layout: CacheLayout, cache: Cache, slot: Any, position: Any) -> dict[str, tuple[jax.Array, ...]]:
    return {name: kind.snapshot(cache.layers[name], slot, position) for name, kind in layout.kinds.items()}


def _read(pool: jax.Array, ids: jax.Array) -> jax.Array:
    layers, count, *page = pool.shape
    rows = movable(pool).reshape(layers * count, -1)[_rows(pool, ids)]
    return rows.reshape(layers, len(ids), *page).view(pool.dtype)


def _written(pool: jax.Array, ids: jax.Array, data: jax.Array, unique: bool = False) -> jax.Array:
    rows = _rows(pool, ids)
    return with_rows(pool, rows, movable(data).reshape(len(rows), -1), unique)


def _rows(pool: jax.Array, ids: jax.Array) -> jax.Array:
    layers, count = pool.shape[:2]
    return (jnp.arange(layers)[:, None] * count + ids).ravel()


def _size_in(pages: Pages, array: Any) -> int:
    """In values of the pages' type, as is `_page_size`."""
    return array.size * array.dtype.itemsize // pages.data.dtype.itemsize


def _page_size(pages: Pages) -> int:
    return pages.data.shape[0] * math.prod(pages.data.shape[2:])
