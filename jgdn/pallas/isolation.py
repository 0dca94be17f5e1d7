"""Ways to make XLA compile a function alike wherever it is called, so that it gives the same bits.

XLA chooses a sum's order by the shapes, and which products it fuses with their additions by the code around them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.sizes import round_up

TILE = 16  # tokens


def in_tiles(function: Callable[..., Any], *inputs: Any, axes: tuple[int, ...] = (), out_axis: int = 0) -> Any:
    """`function` of each tile of the inputs, put together again. Tokens lie along `axes`, by default the first."""
    axes = axes + (0,) * (len(inputs) - len(axes))
    tokens = inputs[0].shape[axes[0]]
    size = round_up(tokens, TILE)
    padded = [
        jnp.pad(x, [(0, (size - tokens) * (i == axis)) for i in range(x.ndim)])
        for x, axis in zip(inputs, axes, strict=True)
    ]

    def tile(index: Any) -> Any:
        return function(
            *(lax.dynamic_slice_in_dim(x, index * TILE, TILE, axis) for x, axis in zip(padded, axes, strict=True))
        )

    def fill(index: jax.Array, outputs: Any) -> Any:
        put = partial(lax.dynamic_update_slice_in_dim, start_index=index * TILE, axis=out_axis)
        return jax.tree.map(put, outputs, tile(index))

    def empty(like: Any) -> jax.Array:
        return jnp.zeros((*like.shape[:out_axis], size, *like.shape[out_axis + 1 :]), like.dtype)

    # XLA would unwrap a loop that it knows to have one turn, and fuse the body with whatever lies around it.
    turns = lax.optimization_barrier(jnp.int32(size // TILE))
    outputs = lax.fori_loop(0, turns, fill, jax.tree.map(empty, jax.eval_shape(tile, 0)))
    return jax.tree.map(lambda x: lax.slice_in_dim(x, 0, tokens, axis=out_axis), outputs)


def isolated(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as a branch that XLA cannot know to be taken, and so cannot fuse with anything."""

    def call(*inputs: Any) -> Any:
        def skipped(*_: Any) -> Any:
            return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *inputs))

        return lax.cond(lax.optimization_barrier(jnp.bool(True)), function, skipped, *inputs)

    return call
