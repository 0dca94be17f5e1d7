"""The `deterministic` numerics, under which a token's bits depend on no other request and on no batch size.

Most of it is the ops' batch-invariant twins. The delta rule needs a layer kind of its own, in which decoding takes the
same arithmetic as prefill. It always works on the blocks that start at a multiple of BLOCK. A request's recurrent state
is kept at the last such position, with the inputs since, so each step replays that open block with the new tokens at
its end. No output depends on a later token of its block, so a token gets the bits that it would get in a prompt.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jgdn.common.sizes import BLOCK
from jgdn.model.batch import ForwardBatch
from jgdn.model.config import DELTA, ModelConfig
from jgdn.model.delta import BY_CHANNEL, BY_HEAD, GatedDeltaNet
from jgdn.model.mixer import CacheSizes
from jgdn.model.numerics import Numerics, order_free_sum
from jgdn.pallas.activation import Activation
from jgdn.pallas.conv_open import conv_open
from jgdn.pallas.conv_prefill import conv_prefill
from jgdn.pallas.delta_chunk import delta_chunk, delta_open
from jgdn.pallas.delta_state import HISTORY, DeltaWeights, OpenBlockState, open_capacity
from jgdn.pallas.deterministic import TWINS
from jgdn.pallas.norm import gated_heads
from jgdn.pallas.rows import OPEN_SPAN, DecodeRows, OpenRows


class ReplayedDeltaNet(GatedDeltaNet):
    CACHE_SPECS = OpenBlockState(BY_CHANNEL, BY_HEAD, BY_CHANNEL)  # type: ignore[assignment]
    VERIFIES_TREES = False

    def _step(self, qkvz: jax.Array, ba: jax.Array, state: Any, batch: ForwardBatch) -> tuple[Activation, Any]:
        o, state = delta_rule(self.run, qkvz, ba, self.small, state, batch)
        return self.run(gated_heads, o, qkvz, self.small.norm, fp8=self.out.takes_fp8, **self.gating), state

    @staticmethod
    def empty_cache(config: ModelConfig, layers: int, sizes: CacheSizes) -> OpenBlockState:
        slots, heads = (layers, sizes.slots + 1), config.linear_num_value_heads  # with the spare slot
        ring = *slots, HISTORY + open_capacity(sizes.width)
        return OpenBlockState(
            jnp.zeros((*ring, config.conv_channels), sizes.dtype),
            jnp.zeros((*slots, heads, config.linear_value_head_dim, config.linear_key_head_dim), jnp.float32),
            jnp.zeros((*ring, 2 * heads), sizes.dtype),
        )

    @staticmethod
    def workspace(config: ModelConfig, rows: int, dtype: Any) -> int:
        """Each row's open blocks, on their way through the delta rule."""
        return 4 * rows * OPEN_SPAN * config.conv_channels * jnp.dtype(dtype).itemsize

    @staticmethod
    def fold(cache: Any, rows: DecodeRows) -> tuple[jax.Array, jax.Array]:
        return rows.pending >= BLOCK, jnp.where(rows.slot >= 0, rows.pending, rows.position + 1) % BLOCK


def delta_rule(
    run: Callable[..., Any],
    qkvz: jax.Array,
    ba: jax.Array,
    weights: DeltaWeights,
    state: OpenBlockState,
    batch: ForwardBatch,
) -> tuple[jax.Array, OpenBlockState]:
    """The prompts' whole blocks go into the state, and then every row's open block is replayed. `run` runs an op."""
    whole: Any = 0
    if batch.prefill is not None:
        chunks = batch.prefill.shortened(batch.prefill.length // BLOCK * BLOCK)
        qkv, state = run(conv_prefill, qkvz, weights.conv, state, chunks)
        whole, state = run(delta_chunk, qkv, ba, weights, state, chunks)

    rows = _open_blocks(batch)
    qkv, gates, state = run(conv_open, qkvz, weights.conv, state, rows, ba)
    opened, state = run(delta_open, qkv, gates, weights, state, rows.chunks(spare=state.recurrent.shape[1] - 1))
    offset = batch.position - rows.position[batch.row]
    return jnp.where((batch.live & (offset >= 0))[:, None], opened[batch.row * OPEN_SPAN + offset], whole), state


def _open_blocks(batch: ForwardBatch) -> OpenRows:
    decode, prefill, decodes = batch.decode, batch.prefill, batch.decode.slot >= 0
    length, start = jnp.where(decodes, decode.pending + decode.count, 0), jnp.arange(len(decodes)) * decode.width
    rows = OpenRows(decode.slot, decode.position - decode.pending, decode.pending, length, start, decode.fold)
    if prefill is None:
        return rows
    whole, none = prefill.length // BLOCK * BLOCK, jnp.zeros_like(length)
    ends = OpenRows(prefill.slot, prefill.position + whole, none, prefill.length - whole, prefill.start + whole, none)
    return jax.tree.map(functools.partial(jnp.where, decodes), rows, ends)


def _all_reduce(partial_sums: jax.Array, axis: str) -> jax.Array:
    """In the devices' order. A real all-reduce chooses its order by the size of its array."""

    def add_in_order(terms: jax.Array) -> jax.Array:
        return functools.reduce(jnp.add, terms.astype(jnp.float32)).astype(terms.dtype)

    return add_in_order(jax.lax.all_gather(add_in_order(partial_sums), axis))[None]


DETERMINISTIC = Numerics(
    "deterministic",
    ops=TWINS,
    mixers={DELTA: ReplayedDeltaNet},
    all_reduce=_all_reduce,
    sum_probabilities=order_free_sum,
    prefill_unit=BLOCK,
    xla_options={"xla_allow_excess_precision": False},  # or only some programs would round to bfloat16
)
