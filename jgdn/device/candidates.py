"""Candidate drafts, each with its chance of being accepted, and the best tree that a row has room for.

A step's expected length is the sum of its nodes' chances. No node's chance is above its parent's, so the likeliest
candidates always form a tree. A node is named by a hash of the tokens that lead to it, which lets two sources of drafts
share nodes. A collision only wastes a draft.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.device.drafter import Drafts
from jgdn.device.sampling import MAX_VOCAB
from jgdn.pallas.noise import mix


class Candidates(NamedTuple):
    """Each array is [R, N]. Parents come before their children."""

    token: jax.Array
    name: jax.Array  # u32
    parent: jax.Array  # the name of its parent. The root's is 0
    chance: jax.Array  # that it is accepted, and so all of its ancestors too. 0 where there is no candidate


def name_part(token: jax.Array, depth: jax.Array | int) -> jax.Array:
    """What a draft adds to its parent's name."""
    return mix((token + depth * MAX_VOCAB).astype(jnp.uint32))


def with_branch(known: Candidates, tokens: jax.Array, chances: jax.Array) -> Candidates:
    """Adds a chain i32[R, L] from the root, which ends at its first -1. `chances` are given the token before.

    Where the known candidates agree with it and are surer, the rest of it gains by that.
    """
    parts = name_part(tokens, 1 + jnp.arange(tokens.shape[1]))
    names, alone = jnp.cumsum(parts, axis=1, dtype=jnp.uint32), jnp.cumprod(jnp.maximum(chances, 1e-2), axis=1)
    agreed = jnp.where(names[..., None] == known.name[:, None], known.chance[:, None], 0).max(axis=2)
    chance = alone * jnp.maximum(lax.cummax(agreed / alone, axis=1), 1)
    branch = Candidates(tokens, names, names - parts, jnp.where(lax.cummin(tokens, axis=1) >= 0, chance, 0))
    return jax.tree.map(lambda *both: jnp.concatenate(both, axis=1), known, branch)


def best_tree(candidates: Candidates, count: int) -> Drafts:
    """The `count` likeliest, in falling order. They are ranked by counting, which for so few is quicker than a sort."""
    token, name, parent, chance = candidates
    index, own, others = jnp.arange(token.shape[1]), chance[..., None], chance[:, None]
    ahead = jnp.where(index < index[:, None], others >= own, others > own)  # [R, N, N]
    is_first = (chance > 0) & ~(ahead & (name[..., None] == name[:, None])).any(axis=2)
    rank = jnp.where(is_first, (ahead & is_first[:, None]).sum(axis=2), -1)
    node = 1 + jnp.arange(count)
    picks = rank[:, None] == node[:, None] - 1  # [R, count, N]
    token, name, parent = (jnp.where(picks, x[:, None], 0).max(axis=2) for x in (token + 1, name, parent))
    follows = (parent[..., None] == name[:, None]) & (node < node[:, None]) & (token[:, None] > 0)
    return Drafts(token - 1, jnp.where(follows, node, 0).max(axis=2))
