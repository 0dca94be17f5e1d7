"""A step on the device: `forward` verifies, `finish` draws, accepts and drafts. The host reads nothing between them.

Two programs and not one, so that the optional ones (penalties, grammars, filters) fit in between, and so that a
grammar's masks can be computed while `forward` runs.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jgdn.device import sampling
from jgdn.device.cache import Carry, LayerCache, Progress
from jgdn.device.draft_head import DraftHead
from jgdn.device.sampling import Rows
from jgdn.device.table import DEAD, DECODE, PREFILL, ROW, Bucket, Table
from jgdn.model.batch import Batch
from jgdn.model.config import ModelConfig
from jgdn.model.sharding import AXIS, cache_specs, parameter_specs
from jgdn.model.transformer import MTPHead, Transformer
from jgdn.pallas.backend import Kernels
from jgdn.pallas.rows import DecodeRows, PrefillRows
from jgdn.pallas.sizes import round_up

Params = dict[str, Any]


class Verified(NamedTuple):
    hidden: Any  # [T, D]
    logits: Any  # f32[R, W, vocab]
    words: Any  # i32[R, words in a row]  the table's rows, for the sampler


def read_rows(words: jax.Array) -> Rows:
    """The fields of `plan.ROW`, from i32[R, words in a row]."""
    rows = SimpleNamespace()
    for name, (kind, offset, *_) in dict(ROW.fields or {}).items():
        field = words[:, offset // 4 : (offset + kind.itemsize) // 4].reshape(-1, *kind.shape)
        setattr(rows, name, lax.bitcast_convert_type(field, kind.base))
    return rows


def output_head(params: Params) -> jax.Array:
    return params["head" if "head" in params else "embed"]


def project(params: Params, hidden: jax.Array) -> jax.Array:
    """Logits f32[T, vocab]. One row is padded, or XLA would widen the whole head for a matrix-vector product."""
    padded = jnp.pad(hidden, ((0, max(0, 8 - len(hidden))), (0, 0)))
    return jnp.einsum("td,vd->tv", padded, output_head(params), preferred_element_type=jnp.float32)[: len(hidden)]


@dataclass(frozen=True)
class Step:
    config: ModelConfig  # one device's share
    kernels: Kernels
    mesh: Mesh
    width: int  # γ + 1

    def forward(
        self, bucket: Bucket, params: Params, layers: tuple[LayerCache, ...], progress: Progress, table: Any, pages: Any
    ) -> tuple[tuple[LayerCache, ...], Verified]:
        words, prompt, _, batch = self.unpack(bucket, progress, table, pages)
        rows = read_rows(words)
        tokens = self._pack(bucket, rows, progress.tokens[rows.slot], prompt)
        weights = {name: value for name, value in params.items() if name not in ("embed", "head", "mtp")}
        hidden, layers = self._on_shares(Transformer, params, weights, layers)(
            weights, (params["embed"][tokens],), layers, (batch,)
        )
        scored = hidden[self._places(rows).reshape(-1)] if bucket.prefill else hidden[: bucket.rows * self.width]
        return layers, Verified(hidden, project(params, scored).reshape(bucket.rows, self.width, -1), words)

    def finish(
        self,
        bucket: Bucket,
        params: Params,
        head: DraftHead | None,
        carry: Carry,
        table: jax.Array,
        pages: jax.Array,
        hidden: jax.Array,
        logits: jax.Array,
        floor: jax.Array,
    ) -> tuple[Carry, jax.Array]:
        """Gives the host i32[R, 1 + 2W - 1]: how many tokens stand, the W drawn, and the next step's drafts."""
        progress, index = carry.progress, jnp.arange(self.width)
        words, _, following, batch = self.unpack(bucket, progress, table, pages)
        rows = read_rows(words)
        positions = self.positions(rows, progress)
        allowed = jnp.where(logits >= floor[..., None], logits, -jnp.inf)
        drawn = sampling.draw(allowed, rows, positions, jnp.arange(logits.shape[-1]))

        # A run goes on for as long as the draws equal the drafts, and ends with the first draw that does not, or stops.
        stops = (drawn[..., None] == rows.stop[:, None]).any(axis=-1)
        ends = jnp.pad(~self.agree(rows, positions, drawn, progress.tokens[rows.slot, 1:]), ((0, 0), (0, 1)))
        run = jnp.where(ends | stops, index + 1, self.width).min(axis=1)
        run = jnp.minimum(run, jnp.where(rows.kind == DECODE, batch.decode.count, rows.samples))
        waits = (rows.kind == DECODE) & jnp.isneginf(logits[:, 0]).all(axis=-1)
        run = jnp.where(waits, 0, run)
        last = jnp.maximum(run - 1, 0)[:, None]
        position = positions[:, 0] - 1 + run
        ended = (run == 0) | jnp.take_along_axis(stops, last, axis=1)[:, 0]
        count = jnp.where(ended, 0, jnp.clip(rows.limit - 1 - position, 0, self.width))

        tokens, mtp = jnp.take_along_axis(drawn, last, axis=1), carry.mtp
        if head is not None and mtp is not None:
            if bucket.prefill:
                place = jnp.where((rows.kind == PREFILL) & (run > 0), rows.start + rows.length - 1, bucket.tokens)
                following = following.at[place].set(drawn[:, 0], mode="drop")
            keep = jnp.take_along_axis(self._places(rows), last, axis=1)[:, 0]
            first = self._pack(bucket, rows, drawn, following), hidden, batch, keep
            drafts, mtp, _ = self.draft(params, head, mtp, rows, position, count, *first)
            tokens = jnp.concatenate([tokens, drafts], axis=1)

        count = jnp.where(waits, progress.count[rows.slot], count)
        tokens = jnp.where(waits[:, None], progress.tokens[rows.slot], tokens)
        slot = jnp.where(rows.kind == DEAD, len(progress.count), rows.slot)
        moved = Progress(position, jnp.where(rows.kind == DECODE, run, 0), count, tokens)
        progress = jax.tree.map(lambda old, new: old.at[slot].set(new, mode="drop"), progress, moved)
        seen = carry.penalties.seen.at[slot[:, None], drawn].add(2 * (index < run[:, None]), mode="drop")
        result = jnp.concatenate([run[:, None], drawn, tokens[:, 1:]], axis=1)
        return Carry(progress, carry.penalties.replace(seen=seen), mtp), result

    def agree(self, rows: Rows, positions: jax.Array, drawn: jax.Array, drafts: jax.Array) -> jax.Array:
        """bool[R, γ]: which drafts the model drew too."""
        return drawn[:, :-1] == drafts

    def draft(
        self,
        params: Params,
        head: DraftHead,
        cache: jax.Array,
        rows: Rows,
        position: jax.Array,
        count: jax.Array,
        following: jax.Array,
        hidden: jax.Array,
        batch: Batch,
        keep: jax.Array,
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Gives drafts i32[R, γ], the MTP layer's cache, and the hidden states that they were drawn from.

        The first pass reads all of the step's tokens with the model's own hidden states, which overwrites what the
        last step's drafts cached. `keep` picks each row's last token that stands. Each later pass reads one draft.
        """
        size = len(position)
        spare = round_up(size, 8) - size
        mtp = self._on_shares(MTPHead, params, params["mtp"], cache)
        logits_of = jax.shard_map(
            self.kernels.draft_logits,
            mesh=self.mesh,
            in_specs=(P(), P(AXIS), P(AXIS)),
            out_specs=P(None, AXIS),
            check_vma=False,
        )

        def choose(hidden: jax.Array, ahead: jax.Array | int) -> jax.Array:
            # With the noise that the model will draw this position with, so that drafts also stand when sampling.
            logits = logits_of(hidden, head.w, head.scale)[:size, None]
            return head.ids[sampling.draw(logits, rows, (position + ahead)[:, None], head.ids)[:, 0]]

        def next_draft(state: Any, made: jax.Array) -> tuple[Any, Any]:
            token, hidden, cache = state
            wanted = made + 1 < count
            one = DecodeRows(jnp.where(wanted, rows.slot, -1), position + made - 1, wanted.astype(jnp.int32), count, 1)
            small = Batch.of(self.config, len(hidden), one, None, batch.pages)
            embedded = params["embed"][jnp.pad(token, (0, spare))]
            hidden, cache = mtp(params["mtp"], (embedded, hidden), cache, (small, None))
            token = choose(hidden, made + 1)
            return (token, hidden, cache), (token, hidden)

        inputs = params["embed"][following], hidden
        hidden, cache = mtp(params["mtp"], inputs, cache, (batch, jnp.pad(keep, (0, spare))))
        token = choose(hidden, 1)
        on_gpu = self.kernels.backend != "xla"  # where a loop would break the CUDA graph in pieces
        state: Any = token, hidden, cache
        (*_, cache), (tokens, states) = lax.scan(next_draft, state, jnp.arange(1, self.width - 1), unroll=on_gpu)
        return jnp.concatenate([token[None], tokens]).T, cache, jnp.concatenate([hidden[None], states])

    def score(self, bucket: Bucket, params: Params, hidden: jax.Array, table: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`sampling.logprobs` of the token after each prompt token, in pieces: all logits at once are gigabytes."""
        following = jnp.split(table, Table.cuts(bucket))[2]
        piece = math.gcd(bucket.tokens, 256)
        pieces = hidden.reshape(-1, piece, hidden.shape[1]), following.reshape(-1, piece)
        scores = lax.map(lambda x: sampling.logprobs(project(params, x[0]), x[1]), pieces)
        return jax.tree.map(lambda x: x.reshape(bucket.tokens, -1), scores)

    def positions(self, rows: Rows, progress: Progress) -> jax.Array:
        """i32[R, W]: where in its request each token drawn would stand."""
        first = jnp.where(rows.kind == DECODE, progress.position[rows.slot] + 1, rows.position + rows.length)
        return first[:, None] + jnp.arange(self.width)

    def unpack(
        self, bucket: Bucket, progress: Progress, table: jax.Array, pages: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array, Batch]:
        words, tokens, following, owner, snapshot = jnp.split(table, Table.cuts(bucket))
        words = words.reshape(bucket.rows, -1)
        rows = read_rows(words)

        def if_decoding(values: jax.Array) -> jax.Array:
            return jnp.where(rows.kind == DECODE, values[rows.slot], 0)

        slot = jnp.where(rows.kind == DECODE, rows.slot, -1)
        position, count, accepted = map(if_decoding, (progress.position, progress.count, progress.accepted))
        decode = DecodeRows(slot, position, count, accepted, self.width)
        prefill = PrefillRows(rows.start, rows.length, rows.position, rows.source, rows.slot, owner, snapshot)
        batch = Batch.of(self.config, bucket.tokens, decode, prefill if bucket.prefill else None, pages)
        return words, tokens, following, batch

    def _pack(self, bucket: Bucket, rows: Rows, decoded: jax.Array, prompt: jax.Array) -> jax.Array:
        """The buffer i32[T], from decode rows' tokens i32[R, W] and prompt tokens already in their places."""

        def spread(values: jax.Array) -> jax.Array:
            return jnp.pad(values.reshape(-1), (0, bucket.tokens - values.size))

        decoding = spread(jnp.repeat(rows.kind == DECODE, self.width))
        return jnp.where(decoding, spread(decoded), prompt if bucket.prefill else 0)

    def _places(self, rows: Rows) -> jax.Array:
        """i32[R, W]: the tokens of the buffer that each row draws after. For a prefill row, its last."""
        places = jnp.arange(len(rows.kind) * self.width).reshape(-1, self.width)
        return jnp.where((rows.kind == PREFILL)[:, None], (rows.start + rows.length - 1)[:, None], places)

    def _on_shares(self, module: type, params: Params, weights: Params, cache: Any) -> Callable[..., Any]:
        """Runs `module(*before, cache, *after)` on each device with its share of the weights and of the cache."""
        specs = parameter_specs(params)
        specs = specs["mtp"] if module is MTPHead else {name: specs[name] for name in weights}

        def apply(weights: Params, before: Any, cache: Any, after: Any) -> Any:
            return module(self.config, self.kernels).apply({"params": weights}, *before, cache, *after)

        shares = cache_specs(cache)
        return jax.shard_map(
            apply, mesh=self.mesh, in_specs=(specs, P(), shares, P()), out_specs=(P(), shares), check_vma=False
        )
