"""Moves lines within a cache, in every layer: how the accepted path through a tree of drafts is made contiguous."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.pallas.common import move_lines as common
from jgdn.pallas.noise import Noise
from jgdn.pallas.op import Example, Op, on_every_card
from jgdn.pallas.pages import movable, with_rows


def move_lines_reference(data: jax.Array, source: jax.Array, target: jax.Array) -> jax.Array:
    """In data [L, A, H, N, C], copies [:, a, :, n] from each `source` to its `target`, i32[R, moves] of a * N + n.

    A target of -1 is no move. No move reads what an earlier one of its row wrote, and no two rows share an `a`.
    """
    layers, count, heads, lines, width = data.shape

    def in_every_layer(place: jax.Array) -> jax.Array:
        outer, line = jnp.divmod(place.reshape(-1, 1, 1), lines)
        return ((jnp.arange(layers)[:, None] * count + outer) * heads + jnp.arange(heads)) * lines + line

    written = jnp.where(target.reshape(-1, 1, 1) >= 0, in_every_layer(target), data.size // width)
    moved = movable(data).reshape(-1, width).at[in_every_layer(source).ravel()].get(mode="clip")
    return with_rows(data, written.ravel(), lax.optimization_barrier(moved))  # fused, XLA would copy all of the data


def _example(noise: Noise, data: Any, *_: Any) -> Example:
    """A row whose second move overwrites the first's source, one with no move, and one that changes its `a`."""
    lines = data.shape[3]
    source = jnp.array([[2, 3, 0], [0, 0, 0], [0, 0, 2 * lines + 1]])
    target = jnp.array([[1, 2, -1], [-1, -1, -1], [-1, -1, 2 * lines - 1]])
    values = jnp.abs(noise((2, 3, *data.shape[2:]), jnp.float32, 50)).astype(data.dtype)
    return Example((values, source, target))


move_lines = Op(
    "move_lines",
    move_lines_reference,
    on_every_card(common.move_lines, common.move_lines_needs),
    tolerance=1e-6,
    example=_example,
    variant=lambda data, *_: (data.shape[2:], data.dtype),
)
