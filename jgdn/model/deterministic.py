"""The `deterministic` numerics, under which a token's bits depend on no other request and on no batch size.

Most of it is the ops' batch-invariant twins. The delta rule needs a layer kind of its own, which takes prompts and
drafts alike token by token.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jgdn.common.sizes import pages_for
from jgdn.common.table import Bucket
from jgdn.model.batch import ForwardBatch
from jgdn.model.config import DELTA, ModelConfig
from jgdn.model.delta import BY_HEAD, GatedDeltaNet
from jgdn.model.mixer import CacheSizes
from jgdn.model.numerics import Numerics, order_free_sum
from jgdn.pallas.activation import Activation
from jgdn.pallas.common.fixed_splits import split_count
from jgdn.pallas.common.flash import TILE
from jgdn.pallas.conv_decode import conv_decode
from jgdn.pallas.conv_prefill import conv_prefill
from jgdn.pallas.delta_state import HALVES, DeltaState, DeltaWeights
from jgdn.pallas.deterministic import TWINS
from jgdn.pallas.norm import gated_heads
from jgdn.pallas.recurrence import recurrence_decode, recurrence_prefill


class RecurrentDeltaNet(GatedDeltaNet):
    CACHE_SPECS = GatedDeltaNet.CACHE_SPECS.replace(scale=BY_HEAD)

    def _step(self, qkvz: jax.Array, ba: jax.Array, state: Any, batch: ForwardBatch) -> tuple[Activation, Any]:
        o, state = delta_rule(self.run, qkvz, ba, self.small, state, batch)
        return self.run(gated_heads, o, qkvz, self.small.norm, fp8=self.out.takes_fp8, **self.gating), state

    @staticmethod
    def empty_cache(config: ModelConfig, layers: int, sizes: CacheSizes) -> DeltaState:
        """A kernel's block has half a head, and must not write what another reads. So a pending token's line has k
        and the first half of w, then k and the second; and each half has its own α and its own scale."""
        usual = GatedDeltaNet.empty_cache(config, layers, sizes)
        line = HALVES * config.linear_key_head_dim + config.linear_value_head_dim
        update, decay = jnp.zeros((*usual.decay.shape, line), sizes.dtype), jnp.repeat(usual.decay, HALVES, axis=2)
        return usual.replace(update=update, decay=decay, scale=jnp.ones(decay.shape[:3], jnp.float32))

    @staticmethod
    def snapshot(cache: Any, slot: jax.Array, position: jax.Array) -> tuple[jax.Array, ...]:
        return *GatedDeltaNet.snapshot(cache, slot, position), cache.scale[:, slot]

    @staticmethod
    def restore(cache: Any, slot: jax.Array, position: jax.Array, snapshot: tuple[jax.Array, ...]) -> Any:
        cache = GatedDeltaNet.restore(cache, slot, position, snapshot[:-1])
        return cache.replace(scale=cache.scale.at[:, slot].set(snapshot[-1]))


def delta_rule(
    run: Callable[..., Any], qkvz: jax.Array, ba: jax.Array, weights: DeltaWeights, state: Any, batch: ForwardBatch
) -> tuple[jax.Array, DeltaState]:
    """The convolution and the delta rule for all rows: their output [T, Hv V], before the gate. `run` runs an op."""
    qkv, state = run(conv_decode, qkvz, weights.conv, state, batch.decode)
    o, state = run(recurrence_decode, qkv, ba, weights, state, batch.decode)
    if batch.prefill is None:
        return o, state
    qkv, state = run(conv_prefill, qkvz, weights.conv, state, batch.prefill)
    return run(recurrence_prefill, qkv, ba, weights, state, batch.prefill, o)


def _workspace(config: ModelConfig, bucket: Bucket, context: int) -> int:
    """Attention's: a tile of output for each split of each decode row, and the prompts' merged splits."""
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    tiles = -(-bucket.width // max(TILE // (heads // kv_heads), 1))
    parts = bucket.rows * split_count(pages_for(context)) * kv_heads * tiles * TILE
    return (2 * parts + 4 * bucket.prefill * bucket.tokens * heads) * config.head_dim


def _all_reduce(partial_sums: jax.Array, axis: str) -> jax.Array:
    """In the devices' order. A real all-reduce chooses its order by the size of its array."""

    def add_in_order(terms: jax.Array) -> jax.Array:
        return functools.reduce(jnp.add, terms.astype(jnp.float32)).astype(terms.dtype)

    return add_in_order(jax.lax.all_gather(add_in_order(partial_sums), axis))[None]


DETERMINISTIC = Numerics(
    "deterministic",
    same_bits=True,
    ops=TWINS,
    mixers={DELTA: RecurrentDeltaNet},
    all_reduce=_all_reduce,
    sum_probabilities=order_free_sum,
    workspace=_workspace,
    xla_options={"xla_allow_excess_precision": False},  # or only some programs would round to bfloat16
)
