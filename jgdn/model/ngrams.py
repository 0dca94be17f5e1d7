"""The hashed n-gram embedding, as a layer kind. Its cache is each slot's last token ids and convolution inputs."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax.nn.initializers import normal
from jax.sharding import PartitionSpec as P

from jgdn.common.table import VIDEO_MARK
from jgdn.model.batch import ForwardBatch, Sequences
from jgdn.model.config import ModelConfig, NGrams
from jgdn.model.mixer import CacheSizes, Mixer
from jgdn.model.parameter import COLUMNS, Kind, Parameter, Section
from jgdn.model.part import Members
from jgdn.pallas.activation import Activation
from jgdn.pallas.linear import linear
from jgdn.pallas.ngrams import ngram_gate, ngram_lookup
from jgdn.pallas.recent import earlier_in_document, empty_ring
from jgdn.pallas.stream_state import Streams
from jgdn.pallas.weights import Dense

NGRAMS = "ngrams"  # the key of its cache


class NGramState(struct.PyTreeNode):
    """Two rings, as in `pallas/recent.py`."""

    tokens: Any  # i32[L, S, N, 1]
    window: Any  # [L, S, N, streams * D]  the convolution's inputs
    layer: Any = None


class NGramEmbedding(Mixer):
    """It adds to the residual streams before a layer, and is not itself a layer's mixer."""

    index: int = 0  # of its hash in the config

    NAME, PREFIX = NGRAMS, "ple."
    CACHE_SPECS = NGramState(P(), P())

    @property
    def ngrams(self) -> NGrams:
        assert self.config.ngrams
        return self.config.ngrams

    @nn.nowrap
    def describe(self) -> Members:
        c, own, width = self.ngrams, self.ngrams.hashes[self.index], self.config.hidden_size
        wide, stored = self.config.hc_count * width, "ple_embedding.ngram_embedding"
        conv = (c.conv_kernel_size, wide), (Section("conv1d.weight", wide),)
        return {
            **{
                f"table_{head}": Parameter.of(Kind.TABLE, stored, rows, c.head_dim, split=COLUMNS, first_row=offset)
                for head, (rows, offset) in enumerate(zip(own.sizes, own.offsets, strict=True))
            },
            "key": Parameter.of(Kind.MATRIX, "key_proj", wide, c.embed_dim),
            "value": Parameter.of(Kind.MATRIX, "value_proj", width, c.embed_dim),
            **{f"{name}_norm": Parameter.norm(f"norm_{name}", wide) for name in ("query", "key", "conv")},
            "conv": Parameter(Kind.SMALL, *conv, init=normal(0.1)),
        }

    def __call__(  # type: ignore[override]
        self, y: jax.Array, streams: Streams, state: Any, batch: ForwardBatch | Sequences
    ) -> tuple[jax.Array, Any]:
        """The streams' values [T, streams * D], with the last block's output `y` and its own added."""
        c = self.ngrams
        tokens, state = _earlier(self._token_ids(batch)[:, None], range(c.size), batch, state, "tokens", c.end_token)
        embedded = Activation(self._embed(tokens[..., 0]))
        keys, value = (self.run(linear, embedded, Dense(weight)) for weight in (self.key, self.value))
        norms = self.query_norm, self.key_norm, self.conv_norm
        values, normed = self.run(ngram_gate, y, streams, keys, value, norms, eps=self.config.rms_norm_eps)
        window, state = _earlier(normed, range(c.conv_history, -1, -c.size), batch, state, "window", 0)
        convolved = sum(weight * window[:, tap] for tap, weight in enumerate(self.conv))
        return (values + jax.nn.silu(convolved)).astype(values.dtype), state

    def _token_ids(self, batch: ForwardBatch | Sequences) -> jax.Array:
        """An image's or a video's token is hashed as its placeholder."""
        assert batch.ids is not None
        ids, vision = batch.ids.astype(jnp.int32), self.config.vision
        if vision is None:
            return ids
        return jnp.where(ids >= 0, ids, jnp.where(ids < -VIDEO_MARK, vision.video_token_id, vision.image_token_id))

    def _embed(self, tokens: jax.Array) -> jax.Array:
        """[T, embed_dim]: every head's row, for each token and those before it, i32[T, n]."""
        end, own = self.ngrams.end_token, self.ngrams.hashes[self.index]
        has_ended = (tokens == end).at[:, 0].set(False).cumsum(axis=1) > 0
        tokens, tables = jnp.where(has_ended, end, tokens), [getattr(self, f"table_{i}") for i in range(len(own.sizes))]
        rows = self.run(ngram_lookup, tokens, tables, multipliers=own.multipliers, dtype=jnp.dtype(self.dtype).name)
        if self.is_split:
            rows = jax.lax.all_gather(rows, self.axis, axis=2, tiled=True)
        return rows.reshape(len(rows), -1)

    @staticmethod
    def empty_cache(config: ModelConfig, layers: int, sizes: CacheSizes) -> NGramState:
        c = config.ngrams
        assert c
        rings = len(c.hashes), sizes.slots, sizes.width, c.conv_history
        return NGramState(
            empty_ring(*rings, 1, jnp.int32), empty_ring(*rings, config.hc_count * config.hidden_size, sizes.dtype)
        )

    @staticmethod
    def snapshot(cache: NGramState, slot: jax.Array, position: jax.Array) -> tuple[jax.Array, ...]:
        return cache.tokens[:, slot], cache.window[:, slot]

    @staticmethod
    def restore(cache: NGramState, slot: jax.Array, position: jax.Array, snapshot: tuple[jax.Array, ...]) -> Any:
        return jax.tree.map(lambda ring, own: ring.at[:, slot].set(own), cache, NGramState(*snapshot))


def _earlier(
    x: jax.Array, distances: range, batch: ForwardBatch | Sequences, state: Any, ring: str, fill: int
) -> tuple[jax.Array, Any]:
    """`Places.earlier` on one of the state's rings, or the same for whole sequences."""
    if isinstance(batch, Sequences):
        return earlier_in_document(x, distances, batch.position, fill), state
    found, updated = batch.places.earlier(x, distances, getattr(state, ring), state.layer, fill)
    return found, state.replace(**{ring: updated})
