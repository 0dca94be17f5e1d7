"""A step on the device: `forward` verifies, and `finish` speculates. The host reads nothing between them.

They are two programs so that the optional ones (penalties, grammars, filters) fit in between, and so that a grammar's
masks can be computed while `forward` runs. Where no row needs any of that, `burst` takes several whole steps in one.

The host takes several milliseconds to launch all the layers, and a prompt may find the device idle. So its first layers
are programs of their own, the leads, which the device runs while the host launches the rest.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jgdn.common.table import DEAD, Bucket, Table
from jgdn.device import draft_head, sampling
from jgdn.device.cache import SPECS, Cache, state_specs
from jgdn.device.draft_head import DraftHead, finalists
from jgdn.device.packing import Packed, Rows, in_eights, read_rows
from jgdn.device.speculate import speculate
from jgdn.model.batch import ForwardBatch
from jgdn.model.sharding import AXIS, parameter_specs
from jgdn.model.transformer import Transformer
from jgdn.pallas.draft_head import rough_logits
from jgdn.pallas.pages import Pages

Params = dict[str, Any]
MAX_MULTI_STEP = 8


class Verified(NamedTuple):
    hidden: Any  # [T, D]
    logits: Any  # f32[R, W, vocab]
    words: Any  # i32[R, words in a row]  the table's rows, for the sampler


@dataclass(frozen=True)
class Step:
    """Made while a program is traced. `params` need hold only what that program reads."""

    model: Transformer  # one device's share
    mesh: Mesh
    params: Params
    head: DraftHead | None = None

    def lead(
        self, bucket: Bucket, cache: Cache, table: jax.Array, tables: jax.Array, stream: Any, layers: range
    ) -> tuple[Cache, jax.Array]:
        """Some of the layers, as `Transformer.step` takes them. From the first on, `stream` is not read."""
        step = Packed.of(self.model.config, bucket, cache, table, tables)
        caches, run = (state_specs(self.model.is_deterministic), SPECS.pages), partial(Transformer.step, layers=layers)
        stream, state, pages = self._on_shares(run, (P(), *caches, P()), (P(), *caches))(
            stream if layers.start else step.tokens, cache.state, cache.pages, step.batch
        )
        return cache.replace(state=state, pages=pages), stream

    def forward(
        self, bucket: Bucket, cache: Cache, table: jax.Array, tables: jax.Array, stream: Any = None, first: int = 0
    ) -> tuple[Cache, Verified]:
        """The layers that no `lead` has run, and the output head."""
        step = Packed.of(self.model.config, bucket, cache, table, tables)
        layers = range(first, self.model.config.num_hidden_layers)
        cache, hidden = self.lead(bucket, cache, table, tables, stream, layers)
        scored = hidden[step.places.ravel()] if bucket.prefill else hidden[: step.places.size]
        logits = self.logits(scored).reshape(*step.places.shape, -1)
        return cache, Verified(hidden, logits, step.words)

    def finish(
        self,
        bucket: Bucket,
        cache: Cache,
        table: jax.Array,
        tables: jax.Array,
        hidden: jax.Array,
        logits: jax.Array,
        filters: sampling.Filters,
    ) -> tuple[Cache, jax.Array]:
        """Gives the host i32[R, 2W]: how many tokens stand, the W drawn, and the next step's drafts."""
        step = Packed.of(self.model.config, bucket, cache, table, tables)
        drawn, run, after, pages = speculate(self, step, cache.pages if self.head else None, hidden, logits, filters)

        slot, width = jnp.where(step.rows.kind == DEAD, len(cache.progress.count), step.rows.slot), bucket.width
        wide = after.replace(tokens=jnp.pad(after.tokens, ((0, 0), (0, cache.progress.tokens.shape[1] - width))))
        progress = jax.tree.map(lambda old, new: old.at[slot].set(new, mode="drop"), cache.progress, wide)
        seen = cache.penalties.seen.at[slot[:, None], drawn].add(2 * (jnp.arange(width) < run[:, None]), mode="drop")
        cache = cache.replace(
            pages=pages or cache.pages, progress=progress, penalties=cache.penalties.replace(seen=seen)
        )
        return cache, jnp.concatenate([run[:, None], drawn, after.tokens[:, 1:]], axis=1)

    def burst(
        self, bucket: Bucket, cache: Cache, table: jax.Array, tables: jax.Array, steps: jax.Array
    ) -> tuple[Cache, jax.Array]:
        """So many whole steps of a decode bucket, with `finish`'s result for each: i32[MAX_MULTI_STEP, R, 2W]."""

        def one(index: jax.Array, carry: tuple[Cache, jax.Array]) -> tuple[Cache, jax.Array]:
            cache, (hidden, logits, words) = self.forward(bucket, carry[0], table, tables)
            filters = sampling.short_floor(logits, read_rows(words))
            cache, result = self.finish(bucket, cache, table, tables, hidden, logits, filters)
            return cache, carry[1].at[index].set(result)

        return lax.fori_loop(
            0, steps, one, (cache, jnp.zeros((MAX_MULTI_STEP, bucket.rows, 2 * bucket.width), jnp.int32))
        )

    def score(self, bucket: Bucket, hidden: jax.Array, table: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`sampling.logprobs` of the token after each prompt token, in pieces: all logits at once are gigabytes."""
        following = jnp.split(table, Table.cuts(bucket))[2]
        if vision := self.model.config.vision:
            following = jnp.where(following < 0, vision.image_token_id, following)
        piece = bucket.scored_at_once
        pieces = hidden.reshape(-1, piece, hidden.shape[1]), following.reshape(-1, piece)
        scores = lax.map(lambda x: sampling.logprobs(self.logits(x[0]), x[1]), pieces)
        return jax.tree.map(lambda x: x.reshape(bucket.tokens, -1), scores)

    def logits(self, hidden: jax.Array) -> jax.Array:
        """f32[T, vocab]. One row is padded, or XLA would widen the whole head for a matrix-vector product."""
        return self._on_shares(Transformer.logits, (P(),), P(None, AXIS))(in_eights(hidden))[: len(hidden)]

    # What `speculate` asks of its drafter.

    @property
    def unrolled(self) -> bool:
        return self.model.kernels.card is not None

    def agree(self, rows: Rows, positions: jax.Array, drawn: jax.Array, drafts: jax.Array) -> jax.Array:
        return drawn[:, :-1] == drafts

    def read(
        self, following: jax.Array, hidden: jax.Array, pages: Pages, batch: ForwardBatch, keep: jax.Array | None
    ) -> tuple[jax.Array, Pages]:
        draft = self._on_shares(Transformer.draft, (P(), P(), SPECS.pages, P(), P()), (P(), SPECS.pages))
        return draft(following, hidden, pages, batch, keep)

    def choose(self, hidden: jax.Array, rows: Rows, position: jax.Array) -> jax.Array:
        assert self.head is not None
        count, positions = len(position), position[:, None]
        rough = jax.shard_map(
            lambda hidden, head: self.model.kernels(rough_logits, hidden, head),
            mesh=self.mesh,
            in_specs=(P(), draft_head.SPECS.rough),
            out_specs=P(None, AXIS),
            check_vma=False,
        )(hidden, self.head.rough)
        ids = finalists(rough[:count] + sampling.noise(rows, positions, self.head.ids, rough=True)[:, 0], self.head.ids)
        logits = self._on_shares(Transformer.logits_of, (P(), P()), P())(hidden[:count], ids)
        return jnp.take_along_axis(ids, sampling.draw(logits[:, None], rows, positions, ids[:, None]), axis=1)[:, 0]

    def _on_shares(self, method: Callable[..., Any], inputs: tuple[Any, ...], outputs: Any) -> Callable[..., Any]:
        """Runs a method of the model on each device, with its share of the weights."""

        def apply(params: Params, *arguments: Any) -> Any:
            return self.model.apply({"params": params}, *arguments, method=method)

        specs = parameter_specs(self.params), *inputs
        shared = jax.shard_map(apply, mesh=self.mesh, in_specs=specs, out_specs=outputs, check_vma=False)
        return lambda *arguments: shared(self.params, *arguments)
