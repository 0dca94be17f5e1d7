"""Speculation, from a step's draws to the next step's tokens: accept, roll back, draft.

The step has run each row's last token and its drafts, a chain or a tree, and has logits after every one. A token is
drawn after each, with noise that depends only on the seed and the position. So the first draw is what plain decoding
would have drawn, and so is each later one for as long as the drafts that lead to it were drawn too.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jgdn.common.sizes import BLOCK, MAX_ACCEPTED
from jgdn.common.table import DEAD, DECODE, NOT_FINITE, StepResult
from jgdn.device.cache import Cache, Progress
from jgdn.device.drafter import Drafter, Outcome
from jgdn.device.packing import Packed, Verified, last_accepted, leading
from jgdn.device.sampler import Drawn
from jgdn.device.sharded import ShardedModel
from jgdn.pallas import tree
from jgdn.pallas.tree import of_nodes


def speculate(
    model: ShardedModel,
    drafter: Drafter,
    draft_weights: Any,
    step: Packed,
    cache: Cache,
    verified: Verified,
    draws: Drawn,
) -> tuple[Cache, jax.Array]:
    """Gives the host a `StepResult` for each row."""
    rows, before, width = step.rows, step.before, step.bucket.width

    # A row that is allowed no token is waiting for its grammar, and takes the same step again later.
    # So does one whose logits are not finite, without its drafts: a mask does not keep a draft's NaN from the others.
    (drawn, waits), is_finite = draws, verified.finite[:, 0]
    failed, again = (before.count == 1) & ~is_finite, jnp.where(is_finite, before.count, 1)
    waits = jnp.where(is_finite, waits, before.count > 1)

    # Accept the path of drafts that were drawn after their parents. A stop ends it, as do logits that are not finite.
    stops, parents = (drawn[..., None] == rows.stop[:, None]).any(axis=-1), tree.parents_of(before.ancestors)
    is_right = drafter.matches(rows, before, of_nodes(drawn, parents)) & ~of_nodes(stops, parents) & verified.finite
    path, accepted = _accepted_path(before, is_right, jnp.clip(rows.limit - 1 - before.position, 1, MAX_ACCEPTED))
    accepted, drawn = jnp.where(waits | failed, 0, accepted), of_nodes(drawn, path)

    # Roll back. Nothing is undone: keys past a row's position are never read, nor are pending tokens past their count.
    position, pending = before.position + accepted, step.still_pending + jnp.where(rows.kind == DECODE, accepted, 0)
    ended = (accepted == 0) | last_accepted(of_nodes(stops, path), accepted) | (position >= rows.limit - 1)
    end = step.batch.tables.shape[1] * BLOCK if step.bucket.is_tree else rows.limit - 1  # of where nodes may be cached
    count = jnp.where(ended, 0, jnp.minimum(end - position, width))
    after = Progress(position, pending, count, last_accepted(drawn, accepted)[:, None], None)
    slot, hidden = jnp.where(rows.kind == DEAD, len(cache.progress.count), rows.slot), verified.hidden
    cache = _note_output(cache, slot, before.position + 1, drawn, accepted)
    if step.bucket.is_tree:
        kept = jnp.where((rows.kind == DECODE)[:, None] & (jnp.arange(width) < accepted[:, None]), path, -1)
        cache = cache.replace(layers=model.keep_path(step.layout, cache.layers, step.batch, kept[:, :MAX_ACCEPTED]))
        step, hidden = step.along(path, hidden)

    # Draft.
    drafts, cache = drafter.propose(model, draft_weights, Outcome(step, hidden, drawn, accepted, after), cache)
    ancestors = tree.chain(width) if drafts.parents is None else tree.ancestors_from(drafts.parents)
    after = after.replace(
        count=jnp.where(waits, again, jnp.minimum(count, 1 + leading(drafts.tokens >= 0))),
        tokens=jnp.where(waits[:, None], before.tokens, jnp.concatenate([after.tokens, drafts.tokens], axis=1)),
        ancestors=jnp.where(waits[:, None], before.ancestors, ancestors),
    )
    result = StepResult(
        accepted=jnp.where(failed, NOT_FINITE, accepted),
        offered=before.count - 1,
        path=path,
        tokens=drawn,
        drafts=jnp.where(jnp.arange(1, width) < after.count[:, None], after.tokens[:, 1:], -1),
        parents=tree.parents_of(after.ancestors)[:, 1:],
    )
    return cache.replace(progress=cache.progress.with_rows(slot, after)), jnp.column_stack(result)


def _accepted_path(before: Progress, is_right: jax.Array, most: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The nodes i32[R, W] from the root to the deepest one that was reached, and then zeros; and how many they are."""
    node, depth = jnp.arange(is_right.shape[1]), tree.depths(before.ancestors)
    is_right = (is_right | (node == 0)) & (node < before.count[:, None]) & (depth < most[:, None])
    right = jnp.where(is_right, 1 << node, 0).sum(axis=1, keepdims=True)
    length = jnp.where(is_right & (before.ancestors & ~right == 0), depth + 1, 0)
    path = tree.paths(before.ancestors)[jnp.arange(len(length)), length.argmax(axis=1)]
    return jnp.pad(path.clip(0), ((0, 0), (0, len(node) - path.shape[1]))), length.max(axis=1)


def _note_output(cache: Cache, slot: jax.Array, position: jax.Array, drawn: jax.Array, accepted: jax.Array) -> Cache:
    """Counts the accepted tokens, the first of which is at `position`, for penalties, and adds them to the history."""
    ahead = jnp.arange(drawn.shape[1])
    slot = jnp.where(ahead < accepted[:, None], slot[:, None], len(cache.progress.count))
    cache = cache.replace(
        penalties=cache.penalties.replace(seen=cache.penalties.seen.at[slot, drawn].add(2, mode="drop"))
    )
    if cache.history is None:
        return cache
    return cache.replace(history=cache.history.at[slot, position[:, None] + ahead].set(drawn, mode="drop"))
