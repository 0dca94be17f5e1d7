"""An engine whose random weights accept drafts. Its answers mean nothing, but it does all of a real one's work."""

import time
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgdn.checkpoint.locate import DEMO
from jgdn.device.cache import Progress
from jgdn.device.mtp_drafter import MTPDrafter
from jgdn.device.packing import Rows
from jgdn.device.sampling import MAX_VOCAB, gumbel
from jgdn.engine.drafts import RIGHT
from jgdn.engine.engine import Engine
from jgdn.pallas import tree
from jgdn.text.tokenizer import Tokenizer


class ForcedDrafter(MTPDrafter):
    """Its choices are right as often as `RIGHT` says, and lookup finds nothing. Greedy requests are not forced.

    Each override still reads the real result, so that XLA cannot leave out the work.
    """

    def sample(self, *arguments: Any) -> tuple[jax.Array, jax.Array]:
        tokens, chances = super().sample(*arguments)
        return tokens, jnp.where(chances > 2, 0, jnp.array(RIGHT[: chances.shape[1]]))

    def look_up(self, history: jax.Array, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        tokens, chances = super().look_up(history, position)
        return jnp.where(tokens >= MAX_VOCAB, tokens, -1), chances

    def matches(self, rows: Rows, nodes: Progress, drawn: jax.Array) -> jax.Array:
        """One die for each position says which sibling is right. The seed fixes it, so a request's steps repeat."""
        parents, node = tree.parents_of(nodes.ancestors), jnp.arange(drawn.shape[1])
        rank = ((parents[..., None] == parents[:, None]) & (node > 0) & (node < node[:, None])).sum(axis=2)
        noise = gumbel(rows.seed, nodes.position[:, None] + tree.depths(nodes.ancestors), jnp.array([MAX_VOCAB - 1]))
        right_rank = (jnp.exp(-jnp.exp(-noise)) >= np.cumsum(RIGHT)).sum(axis=2)
        return jnp.where(rows.temperature[:, None] > 0, rank == right_rank, super().matches(rows, nodes, drawn))


class Numerals(Tokenizer):
    """Gives every token some text, for the detokeniser and the server to work on."""

    def token_bytes(self, id: int) -> bytes:
        return b" %d" % id


class ForcedEngine(Engine):
    def __init__(self, shape: str, **options: Any) -> None:
        super().__init__(
            shape, drafter=ForcedDrafter(options.get("draft_vocab_size")), **options | {"load_format": "dummy"}
        )
        self.ready_at = time.time()  # what follows is no part of a real start
        self._connect(replace(self.builder, tokenizer=Numerals(self.tokenizer.folder or DEMO)))  # for its chat template
        self._loop.scheduler.message_start = self.tokenizer.message_start
