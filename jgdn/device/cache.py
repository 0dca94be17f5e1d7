"""Everything that the device keeps between steps. It is passed to each program, donated and returned."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jgdn.model.config import ModelConfig
from jgdn.pallas.delta_recurrent import init_pending
from jgdn.pallas.sizes import BLOCK


class DeltaState(struct.PyTreeNode):
    window: jax.Array  # [S, 3 + W, C]  the convolution's history, then the last step's inputs
    memory: jax.Array  # f32[S, H, V, K]  float32, since rounding here compounds with every token
    pending: Any  # [S, H, ...]  the last step's inputs, which the next folds in as far as they were accepted


LayerCache = DeltaState | jax.Array  # an attention layer's is [P, 2, H, BLOCK, head width]: keys, then values


class Progress(struct.PyTreeNode):
    """Where each slot's request stands. The host learns it a step late."""

    position: jax.Array  # i32[S]  tokens cached
    accepted: jax.Array  # i32[S]  of the last step's tokens
    count: jax.Array  # i32[S]  tokens for the next step to read; 0 once it has ended
    tokens: jax.Array  # i32[S, W]  the last token drawn, then the drafts


class Penalties(struct.PyTreeNode):
    seen: jax.Array  # i32[S, vocab]  twice its count in the output, plus one if it is in the prompt
    bias: jax.Array  # f32[S, vocab]


class Carry(struct.PyTreeNode):
    """What sampling and drafting change."""

    progress: Progress
    penalties: Penalties
    mtp: jax.Array | None  # the MTP layer's pages


class Cache(struct.PyTreeNode):
    layers: tuple[LayerCache, ...]
    carry: Carry


def empty_cache(config: ModelConfig, slots: int, pages: int, width: int, dtype: Any) -> Cache:
    """One device's share, given that device's config."""

    def keys_and_values() -> jax.Array:
        return jnp.zeros((pages, 2, config.num_key_value_heads, BLOCK, config.head_dim), dtype)

    def state() -> DeltaState:
        heads = (config.linear_num_value_heads, config.linear_value_head_dim, config.linear_key_head_dim)
        return DeltaState(
            window=jnp.zeros((slots, config.linear_conv_kernel_dim - 1 + width, config.conv_channels), dtype),
            memory=jnp.zeros((slots, *heads), jnp.float32),
            pending=init_pending(config, slots, width, dtype),
        )

    def integers(*shape: int) -> jax.Array:
        return jnp.zeros((slots, *shape), jnp.int32)

    return Cache(
        layers=tuple(state() if kind == "linear_attention" else keys_and_values() for kind in config.layer_types),
        carry=Carry(
            Progress(integers(), integers(), integers(), integers(width)),
            Penalties(integers(config.vocab_size), jnp.zeros((slots, config.vocab_size), jnp.float32)),
            keys_and_values() if width > 1 else None,
        ),
    )


def copy_page(cache: Cache, source: jax.Array, target: jax.Array) -> Cache:
    def copy(layer: Any) -> Any:
        return layer if layer is None or isinstance(layer, DeltaState) else layer.at[target].set(layer[source])

    return Cache(tuple(map(copy, cache.layers)), cache.carry.replace(mtp=copy(cache.carry.mtp)))


def load_penalties(penalties: Penalties, slot: jax.Array, seen: jax.Array, bias: jax.Array) -> Penalties:
    return Penalties(penalties.seen.at[slot].set(seen), penalties.bias.at[slot].set(bias))
