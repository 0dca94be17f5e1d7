"""Prompt lookup: drafts that continue an earlier occurrence of a request's last tokens.

Edits and tool calls mostly copy from the context, and a copy can be drafted much further than a model would dare.
"""

import jax
import jax.numpy as jnp
import numpy as np

LONGEST_MATCH = 32  # a longer one is hardly more telling
# The length of a match, and the chance of its next token. In recorded sessions of coding agents the three shortest are
# right 20, 45 and 69% of the time. They count for less, since the MTP head offers most of those tokens anyway.
MATCHED, FOLLOWED = (1, 2.5, 5.5, 16, LONGEST_MATCH), (0.1, 0.3, 0.6, 0.89, 0.97)


def continuation(history: jax.Array, position: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The tokens i32[R, count] after the latest longest match, or -1s, and the chance of each given those before it.

    `history` i32[R, N] has a request's tokens up to `position`, then -1s, and at its end any predicted output.
    """
    index, ahead, here = jnp.arange(history.shape[1]), jnp.arange(count), position[:, None]
    suffix = _at(history, here - jnp.arange(LONGEST_MATCH), missing=-2)
    padded = jnp.pad(history, ((0, 0), (LONGEST_MATCH, 1)), constant_values=-1)

    def shifted(back: int) -> jax.Array:
        return padded[:, LONGEST_MATCH - back :][:, : len(index)]

    matching, length = (index != here) & (shifted(-1) >= 0), jnp.zeros_like(history)
    for back in range(LONGEST_MATCH):
        matching &= shifted(back) == suffix[:, back, None]
        length += matching
    length, end = jnp.divmod((length * len(index) + index).max(axis=1, keepdims=True), len(index))

    period = jnp.where(end < here, here - end, count)  # a match that runs into the present goes on repeating
    tokens = jnp.where(length > 0, _at(history, end + 1 + ahead % period, missing=-1), -1)
    chances = np.interp(np.arange(LONGEST_MATCH + count), MATCHED, FOLLOWED)  # jnp.interp would be a loop
    return tokens, jnp.float32(chances).at[length + ahead].get(mode="promise_in_bounds")


def _at(history: jax.Array, index: jax.Array, missing: int) -> jax.Array:
    found = history.at[jnp.arange(len(history))[:, None], index]
    return found.get(mode="fill", fill_value=missing, wrap_negative_indices=False)
