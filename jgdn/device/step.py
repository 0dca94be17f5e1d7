"""A step on the device: `forward` verifies, and `finish` speculates. The host reads nothing between them.

The sampler's programs run between the two, so that a grammar's masks can be computed while `forward` runs. Where no row
has a grammar, `multi_step` takes several whole steps in one program.

The host takes several milliseconds to launch all the layers, and a prefill may find the device idle. So its first
layers are programs of their own, the segments, which the device runs while the host launches the rest.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jgdn.common.table import Bucket, StepResult
from jgdn.device import adapters, sampling
from jgdn.device.cache import Cache, CacheLayout
from jgdn.device.drafter import Drafter
from jgdn.device.packing import Packed, Verified
from jgdn.device.sampler import Drawn, Needs, Sampler
from jgdn.device.sharded import ShardedModel
from jgdn.device.speculate import speculate

MAX_MULTI_STEP = 8


@dataclass(frozen=True)
class Step:
    """Each method is the body of a program. `table` is the host's `Table`, and `tables` the rows' page tables."""

    bucket: Bucket
    layout: CacheLayout
    model: ShardedModel
    drafter: Drafter
    draft_weights: Any
    processed_logprobs: bool = False

    def segment(
        self, cache: Cache, table: jax.Array, tables: jax.Array, stream: Any, layers: range
    ) -> tuple[Cache, jax.Array]:
        """Runs some of the layers on the residual `stream`. From the first layer on, it takes the tokens instead."""
        step, specs = Packed.of(self.layout, self.bucket, cache, table, tables), self.layout.specs.layers
        model = self.model
        if cache.adapter_columns is not None:
            columns = cache.adapter_columns[step.rows.slot[step.batch.row]]
            model = replace(model, params=adapters.with_columns(model.params, columns))
        run = model.method("step", (P(), specs, P()), (P(), specs), layers=layers)
        batch = step.batch.replace(ids=step.tokens) if self.layout.config.ngrams else step.batch
        stream, caches = run(stream if layers.start else step.tokens, cache.layers, batch)
        return cache.replace(layers=caches), stream

    def forward(
        self, cache: Cache, table: jax.Array, tables: jax.Array, spent: Verified | None = None, first: int = 0
    ) -> tuple[Cache, Verified]:
        """The layers from `first` on, and the output head. `spent` has the segments' stream, and lends its memory."""
        step = Packed.of(self.layout, self.bucket, cache, table, tables)
        layers = range(first, self.layout.config.num_hidden_layers)
        cache, hidden = self.segment(cache, table, tables, spent and spent.hidden, layers)
        scored = hidden[step.places.ravel()] if self.bucket.prefill else hidden[: step.places.size]
        logits = self.model.logits(scored).reshape(*step.places.shape, -1)
        return cache, Verified(hidden, logits, jnp.isfinite(logits).all(axis=-1), step.words)

    def finish(
        self, cache: Cache, table: jax.Array, tables: jax.Array, verified: Verified, drawn: Drawn
    ) -> tuple[Cache, jax.Array]:
        step = Packed.of(self.layout, self.bucket, cache, table, tables)
        return speculate(self.model, self.drafter, self.draft_weights, step, cache, verified, drawn)

    def multi_step(
        self, cache: Cache, table: jax.Array, tables: jax.Array, steps: jax.Array, named: jax.Array, scores: jax.Array
    ) -> tuple[Cache, jax.Array, jax.Array]:
        """So many whole steps of a decode bucket, with `finish`'s result for each: i32[MAX_MULTI_STEP, R, words].
        If a row wants log-probabilities, each step's are written into `scores`."""
        needs = Needs.of(Packed.of(self.layout, self.bucket, cache, table, tables).rows)

        def one(index: jax.Array, carry: tuple[Cache, jax.Array, jax.Array]) -> tuple[Cache, jax.Array, jax.Array]:
            cache, results, scores = carry
            cache, verified = self.forward(cache, table, tables)
            step = Packed.of(self.layout, self.bucket, cache, table, tables)
            sampler = Sampler(verified.logits, step.rows, step.before, self.layout.numerics)
            drawn, scores = sampler.draw_and_score(
                needs, cache.penalties, named, scores, index, self.processed_logprobs
            )
            cache, result = self.finish(cache, table, tables, verified, drawn)
            return cache, results.at[index].set(result), scores

        results = jnp.zeros((MAX_MULTI_STEP, self.bucket.rows, StepResult.words(self.bucket.width)), jnp.int32)
        return lax.fori_loop(0, steps, one, (cache, results, scores))

    def score(self, hidden: jax.Array, following: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        """`sampling.logprobs` of the token after each prompt token, in pieces: all logits at once are gigabytes."""
        piece = self.bucket.scored_at_once
        pieces = hidden.reshape(-1, piece, hidden.shape[1]), following.reshape(-1, piece)
        scores = lax.map(lambda x: sampling.logprobs(self.model.logits(x[0]), x[1], count), pieces)
        return jax.tree.map(lambda x: x.reshape(self.bucket.tokens, -1), scores)
