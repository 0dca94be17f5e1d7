"""`Drafter`: what proposes the tokens that the next step verifies. It changes acceptance, never the answer."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jgdn.device.cache import Cache, Progress
from jgdn.device.packing import Packed, Rows
from jgdn.device.sharded import Params, ShardedModel


class Outcome(NamedTuple):
    """What a step has verified. Of a tree only the accepted path is left, laid out as a chain."""

    step: Packed
    hidden: jax.Array  # [T, D]  the model's final hidden states
    drawn: jax.Array  # i32[R, W]  the token drawn after each of a row's
    accepted: jax.Array  # i32[R]  how many of those are output: the accepted drafts, and one more
    progress: Progress  # by row, after the step. Its `tokens` are i32[R, 1]: the last one output


class Drafts(NamedTuple):
    """Node 0 is the last token output, and node i is the i-th draft. A narrower step verifies only the first ones."""

    tokens: jax.Array  # i32[R, W - 1]  a row that has fewer ends in -1s
    parents: jax.Array | None = None  # i32[R, W - 1]  the earlier node that each follows. Without them, a chain


@dataclass(frozen=True)
class Drafter:
    """The base of every drafter, which itself proposes nothing. Its fields and its source key the stored programs."""

    USES_MTP: ClassVar[bool] = False  # whether the checkpoint's MTP head is loaded for it
    ATTENTION_LAYERS: ClassVar[int] = 0  # its cache: layers of KV pages, after the model's own
    MAKES_TREES: ClassVar[bool] = False  # whether it may get a bucket that `is_tree`, and the cache a history

    def derive_weights(self, params: Params, devices: int) -> Any:
        """Its own weights, from the model's outside the layers. They are made again whenever those change."""
        return None

    def weight_specs(self, weights: Any) -> Any:
        return jax.tree.map(lambda _: P(), weights)

    def propose(self, model: ShardedModel, weights: Any, outcome: Outcome, cache: Cache) -> tuple[Drafts, Cache]:
        """The drafts for the next step."""
        return Drafts(jnp.full_like(outcome.drawn[:, 1:], -1)), cache

    def matches(self, rows: Rows, nodes: Progress, drawn: jax.Array) -> jax.Array:
        """bool[R, W]: which nodes the model drew after their parents. Only a benchmark overrides this, to force it."""
        return drawn == nodes.tokens
