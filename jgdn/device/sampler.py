"""A step's sampler: the parts of `sampling.py` put together, with and without the options that few requests ask for.

For a single step the host runs the parts that its rows need, each as a program. In multi-step decoding the device
chooses. A branch costs a CUDA graph several microseconds, so a step with no option takes only one.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jgdn.common.table import MAX_NAMED_TOKENS
from jgdn.device import sampling
from jgdn.device.cache import Penalties, Progress
from jgdn.device.packing import Rows, drafts_before, draw_positions
from jgdn.device.sampling import Filters
from jgdn.model.numerics import Numerics


class Drawn(NamedTuple):
    tokens: Any  # i32[R, W]  after each node
    waits: Any  # bool[R]  its grammar allowed no token at its first position


class Needs(NamedTuple):
    """Whether any row that draws in a step asks for each kind of option."""

    penalties: Any  # or anything else that changes its logits, a grammar aside
    wide_filter: Any
    logprobs: Any
    any_option: Any

    @classmethod
    def of(cls, rows: Rows) -> "Needs":
        """The rows may be the host's or the device's."""
        wide = sampling.has_wide_top_k(rows) | sampling.has_wide_top_p(rows)
        asked = (rows.penalised > 0) | (rows.min_length > 0), wide, rows.logprobs > 0
        return cls(*((wanted & (rows.samples > 0)).any() for wanted in (*asked, asked[0] | asked[1] | asked[2])))


class Scores(NamedTuple):
    """Log-probabilities after each node: raw, or as `Sampler.processed` has them. They travel as one int32 array."""

    values: Any  # f32[..., 1 + N]  of the token drawn, and of the N likeliest
    ids: Any  # i32[..., N]  of those
    named: Any  # f32[..., MAX_NAMED_TOKENS]  of the tokens that the row names

    @staticmethod
    def words(count: int) -> int:
        return 1 + 2 * count + MAX_NAMED_TOKENS

    @classmethod
    def of(cls, words: np.ndarray) -> "Scores":
        count = (words.shape[-1] - cls.words(0)) // 2
        values, named, ids = np.split(words, [1 + count, -count], axis=-1)
        return cls(values.view(np.float32), ids, named.view(np.float32))


def score(logits: jax.Array, tokens: jax.Array, named: jax.Array, count: int, top: Any = None) -> jax.Array:
    """The words of `Scores`. `named` is i32[R, MAX_NAMED_TOKENS], and `top` the logits' shortlists, if known."""
    asked = jnp.broadcast_to(named[:, None], (*tokens.shape, named.shape[1]))
    values, ids = sampling.logprobs(logits, tokens, count, asked, top)
    return jnp.concatenate([lax.bitcast_convert_type(values, jnp.int32), ids], axis=-1)


@dataclass(frozen=True)
class Sampler:
    """Draws from the logits f32[R, W, vocab] after a step's nodes."""

    logits: jax.Array
    rows: Rows
    before: Progress  # by row
    numerics: Numerics

    def draw(self) -> Drawn:
        """For rows that have no option but those of `sampling.short_floor`."""
        filters = sampling.short_floor(self.logits, self.rows)
        return _drawn(sampling.draw_filtered(self.logits, filters, self.rows, draw_positions(self.before)), filters)

    def draw_with_options(self, needs: Needs, penalties: Penalties, masks: jax.Array | None) -> tuple[Drawn, Filters]:
        positions = draw_positions(self.before)
        logits = self._penalised(positions, penalties, masks)
        filters = sampling.short_floor(logits, self.rows)
        tokens = lax.cond(
            needs.wide_filter,
            lambda: sampling.draw_wide(logits, filters, self.rows, positions, self.numerics),
            lambda: sampling.draw_filtered(logits, filters, self.rows, positions),
        )
        return _drawn(tokens, filters), filters

    def processed(self, tokens: jax.Array, penalties: Penalties, masks: jax.Array | None) -> jax.Array:
        """The logits after all that the rows ask for, from which these tokens were drawn."""
        logits = self._penalised(draw_positions(self.before), penalties, masks)
        return sampling.as_drawn_from(logits, tokens, self.rows, self.numerics)

    def draw_and_score(
        self,
        needs: Needs,
        penalties: Penalties,
        named: jax.Array,
        scores: jax.Array,
        index: jax.Array,
        processed: bool = False,
    ) -> tuple[Drawn, jax.Array]:
        """Takes any rows that have no grammar. If one wants them, `scores[index]` becomes the words of `Scores`."""
        count = (scores.shape[-1] - Scores.words(0)) // 2

        def with_options() -> tuple[Drawn, jax.Array]:
            drawn, filters = self.draw_with_options(needs, penalties, None)

            def scored() -> jax.Array:
                if processed:
                    words = score(self.processed(drawn.tokens, penalties, None), drawn.tokens, named, count)
                    return lax.dynamic_update_index_in_dim(scores, words, index, 0)
                shortlists = filters.largest, filters.ids
                top = lax.cond(
                    needs.penalties, lambda: sampling.largest(self.logits, sampling.SHORTLIST), lambda: shortlists
                )
                return lax.dynamic_update_index_in_dim(
                    scores, score(self.logits, drawn.tokens, named, count, top), index, 0
                )

            return drawn, lax.cond(needs.logprobs, scored, lambda: scores)

        return lax.cond(needs.any_option, with_options, lambda: (self.draw(), scores))

    def _penalised(self, positions: jax.Array, penalties: Penalties, masks: jax.Array | None) -> jax.Array:
        return sampling.penalise(self.logits, self.rows, positions, drafts_before(self.before), penalties, masks)


def _drawn(tokens: jax.Array, filters: Filters) -> Drawn:
    return Drawn(tokens, jnp.isneginf(filters.largest[:, 0, 0]))
