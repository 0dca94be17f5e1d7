"""The gated attention layer kind. Its cache is the KV pages."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jgdn.common.sizes import BLOCK
from jgdn.model.batch import ForwardBatch, Sequences
from jgdn.model.config import ModelConfig
from jgdn.model.mixer import CacheSizes, Mixer
from jgdn.model.parameter import COLUMNS, Kind, Parameter, Section
from jgdn.model.part import Members
from jgdn.model.sharding import AXIS
from jgdn.pallas.activation import Activation
from jgdn.pallas.attention import attention_decode, attention_prefill
from jgdn.pallas.attention_sequences import attention_sequences
from jgdn.pallas.kv_write import kv_write, rotated_heads
from jgdn.pallas.linear import linear, output_projection
from jgdn.pallas.move_lines import move_lines
from jgdn.pallas.norm import gated_output
from jgdn.pallas.pages import Pages
from jgdn.pallas.rows import DecodeRows

Passes = tuple[tuple[jax.Array, jax.Array], ...]  # keys and values [B, length, H, d] of each pass over the sequences


class GatedAttention(Mixer):
    NAME, PREFIX, INPUT = "attention", "self_attn.", "qkv"
    CACHE_SPECS = Pages(P(None, None, None, AXIS))  # by KV head
    VERIFIES_TREES = True

    @nn.nowrap
    def describe(self) -> Members:
        c, heads = self.config, self.config.num_attention_heads
        queries = Section("q_proj", heads, 2 * c.head_dim)  # each head's query, then its gate
        keys, values = (Section(name, c.num_key_value_heads, c.head_dim) for name in ("k_proj", "v_proj"))
        return {
            "qkv": Parameter.fused(Kind.LINEAR, [queries, keys, values], c.hidden_size),
            **{name: Parameter.norm(name, c.head_dim) for name in ("q_norm", "k_norm")},
            "out": Parameter.of(Kind.LINEAR, "o_proj", c.hidden_size, heads * c.head_dim, split=COLUMNS, gain=0.1),
        }

    @staticmethod
    def empty_cache(config: ModelConfig, layers: int, sizes: CacheSizes) -> Pages:
        shape = layers, sizes.pages, 2, config.num_key_value_heads, BLOCK, config.head_dim
        return Pages(jnp.zeros(shape, jnp.uint8 if sizes.fp8_pages else sizes.dtype))

    @staticmethod
    def keep_path(run: Callable[..., Any], cache: Any, batch: ForwardBatch, path: jax.Array) -> Any:
        row, depth = jnp.indices(path.shape)
        source, target = (batch.destination[row * batch.decode.width + node] for node in (path, depth))
        data = cache.data.reshape(*cache.data.shape[:2], -1, *cache.data.shape[4:])
        return cache.replace(
            data=run(move_lines, data, source, jnp.where(path < 0, -1, target)).reshape(cache.data.shape)
        )

    def __call__(self, x: Activation, cache: Any, batch: ForwardBatch | Sequences) -> tuple[jax.Array, Any]:
        qkv = self.run(linear, x, self.qkv)
        if isinstance(batch, Sequences):
            o, cache = self._forward(qkv, cache, batch)
        else:
            o, cache = self._step(qkv, cache, batch, self._attend)
        return self._output(o, qkv, x.length), cache

    def for_last_tokens(
        self, x: Activation, pages: Pages, batch: ForwardBatch, last: jax.Array, rows: DecodeRows
    ) -> tuple[jax.Array, Pages]:
        """Caches every token, but gives the output of only the `last`, which are also these `rows`."""

        def attend(q: jax.Array, pages: Pages, batch: ForwardBatch) -> jax.Array:
            return self.run(attention_decode, q[last], pages, batch.tables, rows)

        qkv = self.run(linear, x, self.qkv)
        o, pages = self._step(qkv, pages, batch, attend)
        return self._output(o, qkv[last]), pages

    def _output(self, o: jax.Array, qkv: jax.Array, length: jax.Array | None = None) -> jax.Array:
        gated = self.run(gated_output, o, qkv, head_dim=self.config.head_dim, fp8=self.out.takes_fp8)
        return self.run(output_projection, gated.replace(length=length), self.out)

    def _step(
        self, qkv: jax.Array, pages: Pages, batch: ForwardBatch, attend: Callable[..., jax.Array]
    ) -> tuple[jax.Array, Pages]:
        c, run, norms = self.config, self.run, (self.q_norm, self.k_norm)
        if scaled := pages.is_fp8 and c.kv_scales:
            # The kernels know no scales. Keys are divided through their norm's weight, and queries multiplied alike.
            k_scale, v_scale = jnp.array(c.kv_scales, jnp.float32)[pages.layer[0]]
            norms = (1 + self.q_norm) * k_scale - 1, (1 + self.k_norm) / k_scale - 1
            is_value = jnp.arange(qkv.shape[1]) >= qkv.shape[1] - pages.heads * c.head_dim
            qkv = jnp.where(is_value, qkv / v_scale, qkv).astype(qkv.dtype)
        q, pages = run(kv_write, qkv, *norms, batch.cos, batch.sin, batch.destination, pages, eps=c.rms_norm_eps)
        o = attend(q, pages, batch)
        return (o * v_scale).astype(o.dtype) if scaled else o, pages

    def _attend(self, q: jax.Array, pages: Pages, batch: ForwardBatch) -> jax.Array:
        o = self.run(attention_decode, q, pages, batch.tables, batch.decode)
        if batch.prefill is not None:
            o = self.run(attention_prefill, q, pages, batch.tables, batch.prefill, o)
        return o

    def _forward(
        self, qkv: jax.Array, earlier: Passes, batch: Sequences, chosen: jax.Array | None = None, **constants: Any
    ) -> tuple[jax.Array, Passes]:
        """Attention over whole sequences. The MTP head makes a pass for each draft, which sees the `earlier` ones."""
        c = self.config
        heads = rotated_heads(
            qkv, self.q_norm, self.k_norm, batch.cos, batch.sin, c.num_key_value_heads, c.rms_norm_eps
        )
        q, k, v = map(batch.unflatten, heads)
        passes = (*earlier, (k, v))
        o = self.run(
            attention_sequences, q.reshape(*k.shape[:3], -1, c.head_dim), passes, batch.position, chosen, **constants
        )
        return o.reshape(len(qkv), -1), passes
