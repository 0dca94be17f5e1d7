"""Speculation, from a step's logits to the next step's tokens: draw, accept, roll back, draft.

The step has run each row's last token and its γ drafts, and has logits after every one. A token is drawn after each,
with noise that depends only on the seed and the position. So the first draw is what plain decoding would have drawn,
and so is each later one for as long as the drafts before it were drawn too.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jgdn.common.table import DEAD, DECODE, NOT_FINITE
from jgdn.device import sampling
from jgdn.device.cache import Cache, Progress
from jgdn.device.drafter import Drafter, Outcome
from jgdn.device.packing import Packed, Verified, draw_positions, last_accepted
from jgdn.device.sharded import ShardedModel


def speculate(
    model: ShardedModel,
    drafter: Drafter,
    draft_weights: Any,
    step: Packed,
    cache: Cache,
    verified: Verified,
    filters: sampling.Filters,
) -> tuple[Cache, jax.Array]:
    """Gives the host i32[R, 2W]: the accepted length or NOT_FINITE, the W tokens drawn, and the next step's drafts."""
    rows, before, positions, width = step.rows, step.before, draw_positions(step.before), step.bucket.width
    if drafter.parents(width - 1) != list(range(width - 1)):
        raise NotImplementedError("The layer kinds verify only a chain of drafts.")

    # Draw. A row that is allowed no token is waiting for its grammar, and takes the same step again later.
    drawn, waits = sampling.draw_filtered(verified.logits, filters, rows, positions)
    stops = (drawn[..., None] == rows.stop[:, None]).any(axis=-1)
    failed = (before.count > 0) & ~verified.finite[:, 0]
    waits &= ~failed

    # Accept, up to the first draw that differs from its draft or stops. Logits that are not finite give no token.
    goes_on = drafter.matches(rows, positions[:, :-1], drawn[:, :-1], before.tokens[:, 1:])
    goes_on &= ~stops[:, :-1] & verified.finite[:, 1:]
    accepted = jnp.where(waits | failed, 0, jnp.minimum(1 + _leading(goes_on), before.count))

    # Roll back. Nothing is undone: keys past a row's position are never read, nor are pending tokens past their count.
    position, pending = before.position + accepted, step.still_pending + jnp.where(rows.kind == DECODE, accepted, 0)
    ended = (accepted == 0) | last_accepted(stops, accepted)
    count = jnp.where(ended, 0, jnp.clip(rows.limit - 1 - position, 0, width))
    after = Progress(position, pending, count, last_accepted(drawn, accepted)[:, None])
    slot = jnp.where(rows.kind == DEAD, len(cache.progress.count), rows.slot)
    seen = cache.penalties.seen.at[slot[:, None], drawn].add(2 * (jnp.arange(width) < accepted[:, None]), mode="drop")
    cache = cache.replace(penalties=cache.penalties.replace(seen=seen))

    # Draft.
    drafts, cache = drafter.propose(model, draft_weights, Outcome(step, verified.hidden, drawn, accepted, after), cache)
    tokens = jnp.where(waits[:, None], before.tokens, jnp.concatenate([after.tokens, drafts], axis=1))
    after = after.replace(
        count=jnp.where(waits, before.count, jnp.minimum(count, 1 + _leading(drafts >= 0))),
        tokens=jnp.pad(tokens, ((0, 0), (0, cache.progress.tokens.shape[1] - width))),
    )
    progress = jax.tree.map(lambda old, new: old.at[slot].set(new, mode="drop"), cache.progress, after)
    result = jnp.concatenate([jnp.where(failed, NOT_FINITE, accepted)[:, None], drawn, tokens[:, 1:]], axis=1)
    return cache.replace(progress=progress), result


def _leading(flags: jax.Array) -> jax.Array:
    """i32[R]: how many of each row's flags are true before the first that is not."""
    return jnp.pad(flags, ((0, 0), (0, 1))).argmin(axis=1).astype(jnp.int32)
