"""A tree of drafts as the kernels see it: one word for each node, whose bit j says that node j is its ancestor.

Node 0, the root, is the last token output, and every node comes after its parent. So a prefix of a tree is a tree,
and a chain is the tree in which all earlier nodes are ancestors.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax

from jgdn.common.sizes import MAX_ACCEPTED, MAX_WIDTH


class TreeRows(struct.PyTreeNode):
    """Node j is cached at `root + j`, whatever its depth. A row's tokens are the tree's last nodes, and often all."""

    root: jax.Array  # i32[R]  the position of node 0
    ancestors: jax.Array  # i32[R, W]  of each of the row's tokens

    def visible(self, position: jax.Array) -> jax.Array:
        """i32[R, W]: the nodes that each token attends to, given where each row's first token is cached."""
        own = (position - self.root)[:, None] + jnp.arange(self.ancestors.shape[1])
        return self.ancestors | (1 << own)

    @classmethod
    def example(cls, root: jax.Array, width: int) -> "TreeRows":
        """Every row has a tree of its own."""
        rng = np.random.default_rng(0)
        parents = [[rng.integers(max(0, node - 3), node + 1) for node in range(width - 1)] for _ in range(len(root))]
        return cls(root, ancestors_from(jnp.array(parents, jnp.int32)))


def chain(width: int) -> np.ndarray:
    """i32[W]: the ancestors in a chain."""
    return (1 << np.arange(width, dtype=np.int32)) - 1


def ancestors_from(parents: jax.Array) -> jax.Array:
    """i32[R, W], from the drafts' parents i32[R, W - 1], by pointer jumping."""
    up, ancestors = (jnp.pad(x, ((0, 0), (1, 0))) for x in (parents, 1 << parents))
    for _ in range(min(parents.shape[1], MAX_WIDTH).bit_length()):
        ancestors, up = ancestors | of_nodes(ancestors, up), of_nodes(up, up)
    return ancestors


def depths(ancestors: Any) -> jax.Array:
    return lax.population_count(jnp.asarray(ancestors))


def parents_of(ancestors: Any) -> jax.Array:
    """The root's is -1."""
    return 31 - lax.clz(jnp.asarray(ancestors))


def of_nodes(values: jax.Array, nodes: jax.Array) -> jax.Array:
    """Each row's values [R, W] at its nodes i32[R, ...]."""
    flat = jnp.take_along_axis(values, nodes.reshape(len(nodes), -1), axis=1, mode="clip")
    return flat.reshape(nodes.shape)


def paths(ancestors: Any) -> jax.Array:
    """i32[R, W, MAX_ACCEPTED or W]: the nodes from the root to each node, and then -1s."""
    node = jnp.arange(ancestors.shape[1])
    on_path = ((ancestors | (1 << node))[..., None] >> node) & 1  # [R, W, W]
    at_depth = depths(ancestors)[:, None] == node[:MAX_ACCEPTED, None]  # [R, depth, W]
    return jnp.where((on_path[:, :, None] > 0) & at_depth[:, None], node, -1).max(axis=-1)


def predecessors(ancestors: Any, count: int) -> Sequence[jax.Array]:
    """The `count` tokens before each node, the furthest first. The tokens before the root are -1, -2 and so on."""
    found, rest = [], ancestors
    for back in range(1, count + 1):
        nearest = parents_of(rest)
        found.append(jnp.where(rest > 0, nearest, depths(ancestors) - back))
        rest &= ~(1 << jnp.maximum(nearest, 0))
    return found[::-1]
