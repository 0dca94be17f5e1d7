"""The sparse attention layer kind: gated attention in which an index chooses the groups of tokens that a query sees.

A query that has no more groups than the budget sees them all, so it is left to the dense ops, unless a step has so
few tokens that their launches would cost more than gathering.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jgdn.common.sizes import BLOCK
from jgdn.model.attention import GatedAttention
from jgdn.model.batch import ForwardBatch, Sequences
from jgdn.model.config import Indexer, ModelConfig
from jgdn.model.mixer import CacheSizes
from jgdn.model.parameter import Kind, Parameter
from jgdn.model.part import Members
from jgdn.pallas.activation import Activation
from jgdn.pallas.common.choose_groups import SCORE_BYTES
from jgdn.pallas.index import (
    PAGES_PER_PASS,
    choose_groups,
    choose_sequences,
    first_sparse_position,
    index_write,
)
from jgdn.pallas.linear import delta_projection
from jgdn.pallas.pages import IndexedPages, Pages
from jgdn.pallas.recent import empty_ring
from jgdn.pallas.rows import DecodeRows
from jgdn.pallas.sparse_attention import TILE, attend_groups
from jgdn.pallas.weights import typed

FEW_TOKENS = 16


class SparseAttention(GatedAttention):
    CACHE_SPECS = IndexedPages(GatedAttention.CACHE_SPECS.data, index=P(), recent=P())  # every device has the index
    READS_BFLOAT16 = True  # for the index
    VERIFIES_TREES = False

    @property
    def indexer(self) -> Indexer:
        assert self.config.indexer
        return self.config.indexer

    @nn.nowrap
    def describe(self) -> Members:
        heads, width = self.indexer.heads, self.indexer.head_dim
        return super().describe() | {
            "index_qk": Parameter.of(
                Kind.MATRIX, "indexer.index_qk_proj", (heads + 1) * width, self.config.hidden_size
            ),
            **{f"index_{name}_norm": Parameter.norm(f"indexer.{name}_layernorm", width) for name in "qk"},
        }

    def __call__(self, x: Activation, cache: Any, batch: ForwardBatch | Sequences) -> tuple[jax.Array, Any]:
        (qkv, index_qk), count, size = self._project(x), self.indexer.groups, self.indexer.group_size
        if isinstance(batch, ForwardBatch):
            o, cache = self._sparse_step(qkv, index_qk, cache, batch, batch, slice(None))
            return self._output(o, qkv, x.length), cache
        # Over whole sequences, the MTP head's later drafts keep the choice of its first.
        passes, chosen = cache or ((), None)
        if chosen is None and batch.position.shape[1] > first_sparse_position(count, size):
            constants = {"count": count, "group_size": size, "eps": self.config.rms_norm_eps}
            chosen = self.run(choose_sequences, *self._index_inputs(index_qk, batch), batch.position, **constants)
        o, passes = self._forward(qkv, passes, batch, chosen=chosen, group_size=size)
        return self._output(o, qkv), (passes, chosen)

    def for_last_tokens(
        self, x: Activation, pages: Pages, batch: ForwardBatch, last: jax.Array, rows: DecodeRows
    ) -> tuple[jax.Array, Pages]:
        own = {"live": batch.alone(last)[1], "row": batch.row[last], "position": batch.position[last]}
        (qkv, index_qk), asking = self._project(x), batch.replace(decode=rows, prefill=None, **own)
        o, pages = self._sparse_step(qkv, index_qk, pages, batch, asking, last)
        return self._output(o, qkv[last]), pages

    def _project(self, x: Activation) -> tuple[jax.Array, jax.Array]:
        return self.run(delta_projection, x, self.qkv, typed(self.index_qk))

    def _index_inputs(self, index_qk: jax.Array, batch: ForwardBatch | Sequences) -> tuple[Any, ...]:
        return index_qk, (self.index_q_norm, self.index_k_norm), batch.cos, batch.sin

    def _sparse_step(
        self, qkv: jax.Array, index_qk: jax.Array, cache: Any, batch: ForwardBatch, asking: ForwardBatch, tokens: Any
    ) -> tuple[jax.Array, Any]:
        """Caches all of the batch, and attends from these of its `tokens`, which make up the batch `asking`."""
        inputs, eps, count = self._index_inputs(index_qk, batch), self.config.rms_norm_eps, self.indexer.groups
        queries, cache = self.run(index_write, *inputs, batch.destination, batch.places, cache, eps=eps)
        rows = asking.tables, asking.decode, asking.prefill
        chosen = self.run(choose_groups, queries[tokens], cache, *rows, count=count)

        def attend(q: jax.Array, pages: Pages, _: ForwardBatch) -> jax.Array:
            return self._attend_to(chosen, q[tokens], pages, asking)

        o, pages = self._step(qkv, Pages(cache.data, cache.layer), batch, attend)
        return o, cache.replace(data=pages.data)

    def _attend_to(self, chosen: jax.Array, q: jax.Array, pages: Pages, batch: ForwardBatch) -> jax.Array:
        size = self.indexer.group_size
        if len(q) <= FEW_TOKENS and not self.numerics.same_bits:  # in a prompt, the dense kernel takes these
            first, dense = 0, lax.empty(q.shape, q.dtype)
        else:
            first = first_sparse_position(self.indexer.groups, size)
            dense = self._attend(q, pages, _before(first, batch))
        position = jnp.where(batch.live & (batch.position >= first), batch.position, -1)
        arguments = q, pages, batch.tables, batch.row, position, chosen, dense, batch.decode, batch.prefill
        return self.run(attend_groups, *arguments, group_size=size)

    @staticmethod
    def empty_cache(config: ModelConfig, layers: int, sizes: CacheSizes) -> IndexedPages:
        c = config.indexer
        assert c
        inputs = c.head_dim + config.rotary_dim
        return IndexedPages(
            GatedAttention.empty_cache(config, layers, sizes).data,
            index=jnp.zeros((layers, sizes.pages, BLOCK // c.group_size, c.head_dim), sizes.dtype),
            recent=empty_ring(layers, sizes.slots, sizes.width, c.group_size - 1, inputs, jnp.float32),
        )

    @staticmethod
    def workspace(config: ModelConfig, rows: int, dtype: Any) -> int:
        """The kernels' scores. Or, on XLA, a few copies of a tile's gathered keys and values and of a pass's scores."""
        c = config.indexer
        assert c
        gathered = TILE * (c.budget + c.group_size) * 2 * config.num_key_value_heads * config.head_dim
        on_xla = 12 * (gathered + BLOCK * c.heads * PAGES_PER_PASS * BLOCK // c.group_size)
        return max(on_xla, SCORE_BYTES)

    @staticmethod
    def snapshot(cache: IndexedPages, slot: jax.Array, position: jax.Array) -> tuple[jax.Array, ...]:
        return (cache.recent[:, slot],)

    @staticmethod
    def restore(cache: IndexedPages, slot: jax.Array, position: jax.Array, snapshot: tuple[jax.Array, ...]) -> Any:
        return cache.replace(recent=lax.dynamic_update_index_in_dim(cache.recent, snapshot[0], slot, 1))


def _before(end: int, batch: ForwardBatch) -> ForwardBatch:
    """The batch with every row cut off at a position."""
    decode, prefill = batch.decode, batch.prefill
    count = jnp.clip(end - decode.position, 0, decode.count)
    decode = decode.replace(slot=jnp.where(count > 0, decode.slot, -1), count=count)
    if prefill is not None:
        prefill = prefill.shortened(jnp.clip(end - prefill.position, 0, prefill.length))
    return batch.replace(decode=decode, prefill=prefill)
