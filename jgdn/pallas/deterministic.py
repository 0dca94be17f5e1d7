"""Batch-invariant ops: a twin for each op whose order of summation could depend on the size of the step.

In a twin, a token's bits depend on no other token. Kernels choose split-K by the weight's shape alone, and leave
nothing to cuBLAS. XLA chooses its order by the shapes, so references run on tiles of one size.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jgdn.common.sizes import round_up
from jgdn.pallas import attention, conv_prefill, experts, index, kv_write, linear, lora, ngrams, norm, portable, streams
from jgdn.pallas.activation import Activation
from jgdn.pallas.common import flash
from jgdn.pallas.common.attend_groups import attend_groups_needs, attend_groups_unsplit
from jgdn.pallas.common.choose_groups import choose_groups, choose_groups_needs
from jgdn.pallas.common.conv_prefill import conv_prefill_needs, exact_conv_prefill
from jgdn.pallas.common.fixed_splits import NEAR
from jgdn.pallas.common.near_keys import NearKeys
from jgdn.pallas.common.streams import mix_streams_in_tiles, mix_streams_needs
from jgdn.pallas.conv_decode import convolve_taps
from jgdn.pallas.delta_state import HISTORY
from jgdn.pallas.hopper import CARDS
from jgdn.pallas.hopper import deterministic as hopper
from jgdn.pallas.hopper import linear as hopper_linear
from jgdn.pallas.index import index_heads, index_write
from jgdn.pallas.isolation import TILE, in_tiles
from jgdn.pallas.op import Candidate, Op, on_every_card, on_xla
from jgdn.pallas.pages import Pages
from jgdn.pallas.portable import deterministic as any_card
from jgdn.pallas.portable import linear as portable_linear
from jgdn.pallas.portable.experts import experts_needs as portable_experts_needs
from jgdn.pallas.rows import DecodeRows, PrefillRows
from jgdn.pallas.sparse_attention import attend_groups
from jgdn.pallas.stream_state import Streams
from jgdn.pallas.weights import Dense, Experts, Mlp, Shrunk, Updates, Weight


def _matmul(reference: Callable[..., Any], out_axis: int = 0) -> Callable[..., Any]:
    def tiled(a: Activation, *weights: Weight, **constants: Any) -> Any:
        wide = [Dense(w.dense(a.dtype)) for w in weights]
        return in_tiles(lambda x: reference(Activation(x), *wide, **constants), a.dense(), out_axis=out_axis)

    return tiled


def _head_logits(hidden: jax.Array, head: Weight) -> jax.Array:
    return in_tiles(partial(linear.head_logits_reference, head=Dense(head.dense(hidden.dtype))), hidden)


def _experts(a: Activation, moe: Experts, live: jax.Array, *, top_k: int) -> jax.Array:
    def tile(x: jax.Array, live: jax.Array) -> jax.Array:
        return experts.experts_reference(Activation(x), moe, live, top_k=top_k)

    return in_tiles(tile, a.dense(), live, out_axis=1)


def _lora_expand(op: Op) -> Op:
    def one(whole: Shrunk, **constants: Any) -> Any:
        def tile(y: jax.Array, h: jax.Array, columns: jax.Array) -> Any:
            return op.reference(Shrunk(y, h, whole.updates.replace(columns=columns)), **constants)

        return in_tiles(tile, whole.y, whole.h, whole.updates.columns, axes=(1, 1))

    def tiled(*matmuls: Shrunk, **constants: Any) -> Any:
        return [one(each)[0] for each in matmuls] if op is lora.lora_expand else one(*matmuls, **constants)

    return dataclasses.replace(op, reference=tiled)


def _lora_logits(x: jax.Array, w: jax.Array, updates: Updates | None) -> jax.Array:
    def tile(x: jax.Array, columns: Any = None) -> jax.Array:
        return lora.lora_logits_reference(x, w, updates and updates.replace(columns=columns))

    return in_tiles(tile, x, *([updates.columns] if updates else []))


def _lora_experts(a: Activation, logits: jax.Array, routed: Mlp, live: jax.Array, *, top_k: int) -> jax.Array:
    def tile(x: jax.Array, logits: jax.Array, live: jax.Array, token: jax.Array) -> jax.Array:
        own = Mlp(*(lora.of_tokens(w, token) for w in routed))
        return lora.lora_experts_reference(Activation(x), logits, own, live, top_k=top_k)

    return in_tiles(tile, a.dense(), logits, live, jnp.arange(len(live)), out_axis=1)


def _add_norm(x: jax.Array, residual: jax.Array, weight: jax.Array, **constants: Any) -> Any:
    tile = partial(norm.add_norm_reference, weight=weight, **constants)
    return in_tiles(tile, x.reshape(-1, *residual.shape), residual, axes=(1,))


def _gated_heads(o: jax.Array, qkvz: jax.Array, weight: jax.Array, *, fp8: bool, **constants: Any) -> Activation:
    return Activation(in_tiles(partial(norm.gate_heads, weight=weight, **constants), o, qkvz))


def _kv_write(
    qkv: jax.Array, q_norm: Any, k_norm: Any, cos: Any, sin: Any, destination: Any, pages: Pages, *, eps: float
) -> tuple[jax.Array, Pages]:
    def tile(qkv: jax.Array, cos: jax.Array, sin: jax.Array) -> Any:
        return kv_write.rotated_heads(qkv, q_norm, k_norm, cos, sin, pages.heads, eps)

    return kv_write.write_heads(in_tiles(tile, qkv, cos, sin), destination, pages)


def _mix_streams(y: jax.Array, old: Streams, weights: Any, **constants: Any) -> Any:
    def tile(y: jax.Array, *own: jax.Array) -> Any:
        return streams.mix_streams_reference(y, Streams(*own), weights, **constants)

    return in_tiles(tile, y, *old, axes=(1,))


def _ngram_gate(y: jax.Array, old: Streams, keys: Any, value: Any, norms: Any, *, eps: float) -> Any:
    def tile(y: jax.Array, keys: jax.Array, value: jax.Array, *own: jax.Array) -> Any:
        return ngrams.ngram_gate_reference(y, Streams(*own), keys, value, norms, eps=eps)

    return in_tiles(tile, y, keys, value, *old, axes=(1,))


def _index_heads(qk: jax.Array, cos: Any, sin: Any, group: Any, norms: Any, eps: float) -> Any:
    return in_tiles(partial(index_heads, norms=norms, eps=eps), qk, cos, sin, group)


def _convolve(x: jax.Array, weight: jax.Array) -> jax.Array:
    return convolve_taps([x[:, tap : x.shape[1] - HISTORY + tap] for tap in range(HISTORY + 1)], weight)


def _attend(q: jax.Array, pages: Pages, tables: jax.Array, near: NearKeys) -> jax.Array:
    """A query's near keys, gathered by index, and then its far ones. The tokens of a tile are of one row."""

    def tile(q: jax.Array, row: jax.Array, position: jax.Array, ids: jax.Array, places: jax.Array) -> jax.Array:
        heads, exists = attention.scaled_heads(q, position >= 0, pages), jnp.arange(1 - NEAR, 1) >= -position[:, None]
        kv = pages.values(pages.data[pages.layer[0], ids, :, :, places % pages.page_size])
        k, v = jnp.where(exists[..., None, None, None], kv, 0).transpose(2, 3, 0, 1, 4)
        scores = jnp.where(exists, jnp.einsum("hgqd,hqkd->hgqk", heads, k, precision="highest"), flash.NO_SCORE)
        peak = scores.max(-1, keepdims=True)
        weights = jnp.exp(scores - peak)
        start = peak, weights.sum(-1, keepdims=True), jnp.einsum("hgqk,hqkd->hgqd", weights, v, precision="highest")
        far = position[:, None] + 1 - NEAR
        _, total, weighted = attention.add_pages(
            start, heads, pages, tables[row[0]], far.max(), lambda at: at < far, 256
        )
        return (weighted / total).transpose(2, 0, 1, 3).reshape(q.shape).astype(q.dtype)

    return in_tiles(tile, q, near.row, near.position, near.pages(tables, pages.page_size), near.places)


def _attention_decode(q: jax.Array, pages: Pages, tables: jax.Array, rows: DecodeRows) -> jax.Array:
    """Each row has whole tiles to itself."""
    count, width = len(tables), rows.width
    row, node = jnp.divmod(jnp.arange(count * round_up(width, TILE)), round_up(width, TILE))
    token = row * width + jnp.minimum(node, width - 1)
    o = _attend(q[token], pages, tables, jax.tree.map(lambda x: x[token], NearKeys.of_decode(rows)))
    o = o.reshape(count, -1, q.shape[1])[:, :width].reshape(count * width, -1)
    return jnp.pad(o, ((0, len(q) - len(o)), (0, 0)))


def _attention_prefill(q: jax.Array, pages: Pages, tables: jax.Array, rows: PrefillRows, out: jax.Array) -> jax.Array:
    near = NearKeys.of_prefill(rows)
    return jnp.where(near.position[:, None] >= 0, _attend(q, pages, tables, near), out)


def _matmul_twin(op: Op, on_hopper: Any, on_any: Any, *, parts: int = 1, out_axis: int = 0) -> Op:
    candidates = (
        Candidate(on_hopper, CARDS, partial(hopper.matmul_needs, parts=parts)),
        Candidate(on_any, portable.CARDS, partial(any_card.matmul_needs, parts=parts)),
    )
    return dataclasses.replace(op, reference=_matmul(op.reference, out_axis), candidates=candidates)


_twin = dataclasses.replace
TWINS = {
    op.name: op
    for op in (
        _matmul_twin(linear.linear, hopper_linear.linear, portable_linear.linear),
        _matmul_twin(linear.output_projection, hopper.output_projection, any_card.output_projection, out_axis=1),
        _matmul_twin(linear.delta_projection, hopper.delta_projection, any_card.delta_projection),
        _matmul_twin(linear.swiglu, hopper.swiglu, portable_linear.swiglu, parts=2),
        _twin(
            linear.head_logits,
            reference=_head_logits,
            candidates=(
                Candidate(hopper.head_logits, CARDS, hopper.head_logits_needs),
                Candidate(portable_linear.head_logits, portable.CARDS, any_card.matmul_needs),
            ),
        ),
        _twin(
            attention.attention_decode,
            reference=_attention_decode,
            candidates=(
                Candidate(hopper.attention_decode, CARDS, flash.attention_needs),
                Candidate(any_card.attention_decode, portable.CARDS, flash.attention_needs),
            ),
        ),
        _twin(
            attention.attention_prefill,
            reference=_attention_prefill,
            candidates=(
                Candidate(hopper.attention_prefill, CARDS, flash.attention_needs),
                Candidate(any_card.attention_prefill, portable.CARDS, flash.attention_needs),
            ),
        ),
        _twin(
            experts.experts,
            reference=_experts,
            candidates=(
                Candidate(hopper.experts, CARDS, hopper.experts_needs),
                Candidate(any_card.experts, portable.CARDS, portable_experts_needs),
            ),
        ),
        _twin(
            streams.mix_streams,
            reference=_mix_streams,
            candidates=on_every_card(mix_streams_in_tiles, mix_streams_needs),
        ),
        _twin(index.choose_groups, candidates=on_every_card(choose_groups, choose_groups_needs)),
        _twin(attend_groups, candidates=on_every_card(attend_groups_unsplit, attend_groups_needs)),
        _twin(ngrams.ngram_gate, reference=_ngram_gate, candidates=on_xla(_ngram_gate)),
        _twin(index_write, reference=partial(index_write.reference, heads=_index_heads)),
        _twin(
            conv_prefill.conv_prefill,
            reference=partial(conv_prefill.conv_prefill_reference, convolve=_convolve),
            candidates=on_every_card(exact_conv_prefill, conv_prefill_needs),
        ),
        _twin(lora.lora_shrink, candidates=()),  # so that the base's matmul and A's each run as their own twins
        _twin(lora.lora_logits, reference=_lora_logits, candidates=(lora.on_xla(_lora_logits),)),
        # These ops' kernels already take each token on its own.
        _lora_expand(lora.lora_expand),
        _lora_expand(lora.lora_swiglu),
        _twin(lora.lora_experts, reference=_lora_experts),
        _twin(norm.add_norm, reference=_add_norm),
        _twin(norm.gated_heads, reference=_gated_heads),
        _twin(kv_write.kv_write, reference=_kv_write),
    )
}
