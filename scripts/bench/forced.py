"""An engine whose random weights accept drafts. Its answers mean nothing, but it does all of a real one's work."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jgdn.checkpoint.locate import DEMO
from jgdn.device.mtp_drafter import MTPDrafter
from jgdn.device.packing import Rows
from jgdn.device.sampling import MAX_VOCAB, gumbel
from jgdn.engine.engine import Engine
from jgdn.text.tokenizer import Tokenizer

ACCEPTANCE = 0.8  # the chance that a draft is accepted, if those before it were


def tokens_per_step(drafts: int) -> float:
    return sum(ACCEPTANCE**n for n in range(drafts + 1))


class ForcedDrafter(MTPDrafter):
    def matches(self, rows: Rows, positions: jax.Array, drawn: jax.Array, drafts: jax.Array) -> jax.Array:
        """By a coin that the seed and the position fix, so that a request takes the same steps every time."""
        coin = gumbel(rows.seed, positions, jnp.array([MAX_VOCAB - 1]))[..., 0]
        return coin < -math.log(-math.log(ACCEPTANCE))


class Numerals(Tokenizer):
    """Gives every token some text, for the detokeniser and the server to work on."""

    def token_bytes(self, id: int) -> bytes:
        return b" %d" % id


class ForcedEngine(Engine):
    def __init__(self, shape: str, **options: Any) -> None:
        super().__init__(
            shape, drafter=ForcedDrafter(options.get("draft_vocab_size")), **options | {"load_format": "dummy"}
        )
        self._connect(replace(self.builder, tokenizer=Numerals(self.tokenizer.folder or DEMO)))  # for its chat template
        self._loop.scheduler.message_start = self.tokenizer.message_start
