"""Speculation, from a step's logits to the next step's tokens: draw, accept, roll back, draft.

The step has read each row's last token and its γ drafts, and has logits after every one. A token is drawn after each,
with noise that depends only on the seed and the position. So the first draw is what plain decoding would have drawn,
and so is each later one for as long as the drafts before it were drawn too.
"""

from typing import Protocol

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.table import DECODE
from jgdn.device import sampling
from jgdn.device.cache import Progress
from jgdn.device.packing import Packed, Rows, draw_positions, in_eights
from jgdn.model.batch import ForwardBatch
from jgdn.pallas.pages import Pages


class Drafter(Protocol):
    @property
    def unrolled(self) -> bool:
        """On a GPU, where a loop would break a CUDA graph in pieces."""

    def agree(self, rows: Rows, positions: jax.Array, drawn: jax.Array, drafts: jax.Array) -> jax.Array:
        """bool[R, γ]: which drafts the model drew too."""

    def read(
        self, following: jax.Array, hidden: jax.Array, pages: Pages, batch: ForwardBatch, keep: jax.Array | None
    ) -> tuple[jax.Array, Pages]:
        """The MTP head."""

    def choose(self, hidden: jax.Array, rows: Rows, position: jax.Array) -> jax.Array:
        """i32[R]: a draft, drawn with the noise that the model will draw that position with."""


def speculate(
    drafter: Drafter, step: Packed, pages: Pages | None, hidden: jax.Array, logits: jax.Array, filters: sampling.Filters
) -> tuple[jax.Array, jax.Array, Progress, Pages | None]:
    """The tokens drawn i32[R, W], how many of them stand i32[R], and where that leaves each row.

    `pages` is None for a model without an MTP head.
    """
    before, positions = step.before, draw_positions(step.before)
    # A row that is allowed no token is waiting for its grammar. It takes the same step again later.
    drawn, waits = sampling.draw_filtered(logits, filters, step.rows, positions)
    stops = (drawn[..., None] == step.rows.stop[:, None]).any(axis=-1)

    agreed = drafter.agree(step.rows, positions, drawn, before.tokens[:, 1:])
    run = jnp.where(waits, 0, accept(agreed, stops, before.count))
    after = roll_back(step, drawn, run, stops)
    if pages is not None:
        drafts, pages = draft(drafter, step, pages, hidden, drawn, run, after)
        after = after.replace(tokens=jnp.concatenate([after.tokens, drafts], axis=1))
    return (
        drawn,
        run,
        after.replace(
            count=jnp.where(waits, before.count, after.count),
            tokens=jnp.where(waits[:, None], before.tokens, after.tokens),
        ),
        pages,
    )


def accept(agreed: jax.Array, stops: jax.Array, count: jax.Array) -> jax.Array:
    """i32[R]: a run goes on while the draws equal the drafts, and ends with the first draw that does not, or stops."""
    ends = jnp.pad(~agreed, ((0, 0), (0, 1)), constant_values=True) | stops
    return jnp.minimum(ends.argmax(axis=1) + 1, count)


def roll_back(step: Packed, drawn: jax.Array, run: jax.Array, stops: jax.Array) -> Progress:
    """Nothing is undone. Keys past a row's position are never read, nor are pending updates past their count."""
    position = step.before.position + run
    pending = step.still_pending + jnp.where(step.rows.kind == DECODE, run, 0)
    ended = (run == 0) | _last(stops, run)
    count = jnp.where(ended, 0, jnp.clip(step.rows.limit - 1 - position, 0, step.bucket.width))
    return Progress(position, pending, count, _last(drawn, run)[:, None])


def draft(
    drafter: Drafter, step: Packed, pages: Pages, hidden: jax.Array, drawn: jax.Array, run: jax.Array, after: Progress
) -> tuple[jax.Array, Pages]:
    """i32[R, γ]. The first pass reads all of the step's tokens with the model's own hidden states, which overwrites
    what the last step's drafts cached. Each later pass reads one draft."""
    hidden, pages = drafter.read(step.next_tokens(drawn), hidden, pages, step.batch, in_eights(_last(step.places, run)))
    if step.bucket.width == 1:
        return drawn[:, :0], pages
    first = drafter.choose(hidden, step.rows, after.position + 1)

    def one_more(carry: tuple[jax.Array, jax.Array, Pages], made: jax.Array) -> tuple[tuple, jax.Array]:
        token, hidden, pages = carry
        batch = step.one_each(after.position + made - 1, wanted=made + 1 < after.count)
        hidden, pages = drafter.read(in_eights(token), hidden, pages, batch, None)
        token = drafter.choose(hidden, step.rows, after.position + made + 1)
        return (token, hidden, pages), token

    made = jnp.arange(1, step.bucket.width - 1)
    (_, _, pages), later = lax.scan(one_more, (first, hidden, pages), made, unroll=drafter.unrolled)
    return jnp.concatenate([first[None], later]).T, pages


def _last(values: jax.Array, run: jax.Array) -> jax.Array:
    """Of each row's values [R, W], the one at the end of its run."""
    return jnp.take_along_axis(values, jnp.maximum(run - 1, 0)[:, None], axis=1)[:, 0]
