"""Moving whole pages, and keeping recurrent states in them, on one device's share of the cache.

A state that the prefix cache keeps is only bytes. It is laid over as many KV pages as it needs, so states and keys
come from one pool. The kernels never read a page's unwritten part, so what such a page leaves behind does no harm.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.pallas.delta_state import HISTORY, State
from jgdn.pallas.pages import Pages, movable


def read_pages(pages: Pages, ids: jax.Array) -> jax.Array:
    """[L, len(ids), ...]"""
    layers, count, *page = pages.data.shape
    rows = movable(pages.data).reshape(layers * count, -1)[_rows(pages, ids)]
    return rows.reshape(layers, len(ids), *page).view(pages.data.dtype)


def write_pages(pages: Pages, ids: jax.Array, data: jax.Array) -> Pages:
    rows = _rows(pages, ids)
    return pages.with_rows(rows, movable(data).reshape(len(rows), -1))


def _rows(pages: Pages, ids: jax.Array) -> jax.Array:
    layers, count = pages.data.shape[:2]
    return (jnp.arange(layers)[:, None] * count + ids).ravel()


def copy_page(pages: Pages, source_and_target: jax.Array) -> Pages:
    page = lax.optimization_barrier(read_pages(pages, source_and_target[:1]))  # fused, it would copy the whole pool
    return write_pages(pages, source_and_target[1:], page)


def pages_for_state(state: State, pages: Pages) -> int:
    return -(-sum(_sizes(state, pages)) // _page_size(pages))


def _sizes(state: State, pages: Pages) -> tuple[int, int]:
    """Of one slot's memory and of its convolution's history, in values of the pages' type."""
    (layers, _, *memory), channels, unit = state.memory.shape, state.window.shape[3], pages.data.dtype.itemsize
    return layers * math.prod(memory) * 4 // unit, layers * HISTORY * channels * state.window.dtype.itemsize // unit


def _read_as(flat: jax.Array, dtype: Any) -> jax.Array:
    each = jnp.dtype(dtype).itemsize // flat.dtype.itemsize
    return lax.bitcast_convert_type(flat if each == 1 else flat.reshape(-1, each), dtype)


def _page_size(pages: Pages) -> int:
    return pages.data.shape[0] * math.prod(pages.data.shape[2:])


def _history(state: State, position: jax.Array) -> jax.Array:
    return (position + jnp.arange(-HISTORY, 0)) % state.window.shape[2]


def save_state(pages: Pages, state: State, order: jax.Array) -> Pages:
    """`order` is a slot, the tokens that it has read, and then the pages."""
    slot, position, ids = order[0], order[1], order[2:]
    parts = state.memory[:, slot], state.window[:, slot][:, _history(state, position)]
    flat = jnp.concatenate([movable(lax.bitcast_convert_type(part, pages.data.dtype)).ravel() for part in parts])
    return write_pages(pages, ids, jnp.pad(flat, (0, len(ids) * _page_size(pages) - len(flat))))


def load_state(state: State, pages: Pages, order: jax.Array) -> State:
    slot, position, ids = order[0], order[1], order[2:]
    (memory_size, history_size), flat = _sizes(state, pages), movable(read_pages(pages, ids)).ravel()
    memory = _read_as(flat[:memory_size], jnp.float32).reshape(state.memory[:, 0].shape)
    history = _read_as(flat[memory_size:][:history_size], state.window.dtype).reshape(
        len(memory), HISTORY, state.window.shape[3]
    )
    window = state.window[:, slot].at[:, _history(state, position)].set(history)
    return state.replace(
        window=lax.dynamic_update_index_in_dim(state.window, window, slot, 1),
        memory=lax.dynamic_update_index_in_dim(state.memory, memory, slot, 1),
    )
