"""Qwen4: Qwen3.5's mixers and MLPs between several residual streams, with sparse attention and n-gram embeddings.

A token's hidden state is what the output head reads, followed by the streams, which the MTP head reads.
"""

from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from jgdn.common.table import VIDEO_MARK
from jgdn.model.batch import ForwardBatch, Sequences
from jgdn.model.config import ATTENTION, ModelConfig
from jgdn.model.layer import Layer
from jgdn.model.mixer import Mixer
from jgdn.model.ngrams import NGRAMS, NGramEmbedding
from jgdn.model.numerics import Numerics
from jgdn.model.parameter import Kind, Parameter
from jgdn.model.part import Members, Part
from jgdn.model.sparse_attention import SparseAttention
from jgdn.model.transformer import Transformer, at_layer
from jgdn.pallas.activation import Activation
from jgdn.pallas.linear import linear, output_projection
from jgdn.pallas.norm import normalize
from jgdn.pallas.stream_state import MixWeights, Streams
from jgdn.pallas.streams import mix_streams
from jgdn.pallas.weights import Dense


class StreamMixer(Part):
    """Adds a block's output to the streams, and mixes them into the next block's input."""

    is_last: bool = False  # then no block follows whose output would be added

    @nn.nowrap
    def describe(self) -> Members:
        c, wide = self.config, self.config.hc_count * self.config.hidden_size
        members: Members = {
            "norm": Parameter.norm("hc_norm", wide),
            "down": Parameter.of(Kind.MATRIX, "input_mix_weight_down", c.hc_lowrank, wide),
            "up": Parameter.of(Kind.MATRIX, "input_mix_weight_up", wide, c.hc_lowrank),
        }
        if not self.is_last:
            members["inject"] = Parameter.of(Kind.MATRIX, "block_inject_weight", c.hc_count, wide)
        return members

    def __call__(self, y: jax.Array, streams: Streams, fp8: bool = False) -> tuple[Activation, Streams]:
        weights = MixWeights(self.norm, self.down, self.up, None if self.is_last else self.inject)
        return self.run(mix_streams, y, streams, weights, eps=self.config.rms_norm_eps, fp8=fp8)

    def hidden_states(self, y: jax.Array, streams: Streams) -> jax.Array:
        mixed, streams = self(y, streams)
        return jnp.concatenate([mixed.values, streams.values], axis=1)


class StreamLayer(Layer):
    """A decoder layer whose residual is `Streams`. Its cache is a pair: the mixer's, and the n-gram embedding's."""

    ngram_index: int | None = None  # of the n-gram embedding that comes before it

    MIXERS: ClassVar[dict[str, type[Mixer]]] = Layer.MIXERS | {ATTENTION: SparseAttention}

    @classmethod
    def kinds(cls, config: ModelConfig, numerics: Numerics) -> dict[str, type[Mixer]]:
        return super().kinds(config, numerics) | ({NGRAMS: NGramEmbedding} if config.ngrams else {})

    @nn.nowrap
    def describe(self) -> Members:
        members: Members = {}
        if self.ngram_index is not None:
            members[NGramEmbedding.NAME] = NGramEmbedding.PREFIX, self.child(NGramEmbedding, index=self.ngram_index)
        members["input_mixer"] = "attn_hyper_connection.", self.child(StreamMixer)
        members["post_mixer"] = "mlp_hyper_connection.", self.child(StreamMixer)
        return members | self.describe_blocks()

    def __call__(  # type: ignore[override]
        self,
        y: jax.Array,
        streams: Streams,
        caches: tuple[Any, Any],
        batch: ForwardBatch | Sequences,
        keep: jax.Array | None = None,
    ) -> tuple[jax.Array, Streams, tuple[Any, Any]]:
        (cache, ngram_state), (mixer, mlp) = caches, self.blocks
        if self.ngram_index is not None:
            values, ngram_state = self.ngrams(y, streams, ngram_state, batch)
            y, streams = jnp.zeros_like(y[:1]), streams._replace(values=values)
        x, streams = self.input_mixer(y, streams, getattr(mixer, mixer.INPUT).takes_fp8)
        y, streams, live, cache = self.run_mixer(x, streams, cache, batch, keep)
        x, streams = self.post_mixer(self.all_reduce(y), streams, mlp.gate_up.takes_fp8)
        return self.all_reduce(mlp(x, live)), streams, (cache, ngram_state)


class StreamMTPHead(Part):
    @nn.nowrap
    def describe(self) -> Members:
        width = self.config.hidden_size
        return {
            **{f"{name}_fc": Parameter.of(Kind.MATRIX, f"fc_{name}", width, width) for name in ("embedding", "hidden")},
            "embedding_norm": Parameter.norm("pre_fc_norm_embedding", width),
            "hidden_norm": Parameter.norm("pre_fc_norm_hidden", self.config.hc_count * width),
            "mixer": ("hyper_connection_mixer.", self.child(StreamMixer, is_last=True)),
            "layer": ("layers.0.", self.child(StreamLayer)),
        }

    def __call__(
        self,
        following: jax.Array,
        hidden: jax.Array,
        cache: Any,
        batch: ForwardBatch | Sequences,
        keep: jax.Array | None,
    ) -> tuple[jax.Array, Any]:
        """As `MTPHead`. Each stream is projected, and takes the whole of the embedding's projection."""
        c = self.config

        def normed(x: jax.Array, weight: jax.Array) -> Activation:
            """The streams have one norm over them all, as in vLLM. transformers norms each apart."""
            return Activation(
                (normalize(x, c.rms_norm_eps) * (1 + weight)).astype(self.dtype).reshape(-1, c.hidden_size)
            )

        y = self.run(output_projection, normed(following, self.embedding_norm), Dense(self.embedding_fc))
        values = self.run(linear, normed(hidden[:, c.hidden_size :], self.hidden_norm), Dense(self.hidden_fc))
        streams = Streams.of(values.reshape(len(hidden), -1), c.hc_count)
        y, streams, (cache, _) = self.layer.traced_once(y, streams, (cache, None), batch, keep)
        return self.mixer.hidden_states(y, streams), cache


class Qwen4(Transformer):
    LAYER, MTP_HEAD = StreamLayer, StreamMTPHead

    @nn.nowrap
    def describe(self) -> Members:
        members = super().describe()
        del members["norm"]
        for index, own in enumerate(self.config.ngrams.hashes if self.config.ngrams else ()):
            layer = self.child(StreamLayer, kind=self.config.layer_types[own.layer], ngram_index=index)
            members[f"layers_{own.layer}"] = f"layers.{own.layer}.", layer
        return members | {"mixer": ("hyper_connection_mixer.", self.child(StreamMixer, is_last=True))}

    def logits(self, hidden: jax.Array) -> jax.Array:
        return super().logits(hidden[..., : self.config.hidden_size])

    def embedded(self, ids: jax.Array, image_rows: jax.Array | None = None) -> jax.Array:
        """A video's tokens may be marked, for the n-gram embedding's sake."""
        return super().embedded(jnp.where(ids < -VIDEO_MARK, ids + VIDEO_MARK, ids), image_rows)

    def _through_layers(
        self, stream: jax.Array, caches: Any, batch: ForwardBatch | Sequences, layers: range
    ) -> tuple[jax.Array, Any]:
        """From the embeddings, or from the hidden states of the last segment, in which only the streams count."""
        c, types = self.config, self.config.layer_types
        first, rest = stream[:, : c.hidden_size], stream[:, c.hidden_size :]
        y, streams = (
            jnp.zeros_like(first)[None],
            Streams.of(rest if layers.start else jnp.tile(first, c.hc_count), c.hc_count),
        )
        for index in layers:
            layer, kind = getattr(self, f"layers_{index}"), types[index]
            if caches is None:
                y, streams, _ = layer.traced_once(y, streams, ((), None), batch)
                continue
            state = None if layer.ngram_index is None else at_layer(caches[NGRAMS], layer.ngram_index)
            own = at_layer(caches[kind], types[:index].count(kind)), state
            y, streams, own = layer.traced_once(y, streams, own, batch)
            caches = caches | {name: x.replace(layer=None) for name, x in zip((kind, NGRAMS), own, strict=True) if x}
        hidden = self.mixer.hidden_states(y, streams)
        if layers.stop < len(types):  # so that XLA need not mix them
            hidden = jnp.concatenate([jnp.zeros_like(first), hidden[:, c.hidden_size :]], axis=1)
        return hidden, caches
