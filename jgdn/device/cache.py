"""Everything that the device keeps between steps. It is passed to each program, donated and returned."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import PartitionSpec as P

from jgdn.common.sizes import BLOCK
from jgdn.model.config import ATTENTION, DELTA, ModelConfig
from jgdn.model.sharding import AXIS
from jgdn.pallas.delta_state import HISTORY, DeltaState, OpenBlockState, State, open_capacity, pending_capacity
from jgdn.pallas.pages import Pages


class Progress(struct.PyTreeNode):
    """Where each slot's request stands. The host learns it a step late."""

    position: Any  # i32[S]  tokens cached
    pending: Any  # i32[S]  those of them that are not in the delta rule's memory yet
    count: Any  # i32[S]  tokens for the next step to read; 0 once it has ended
    tokens: Any  # i32[S, W]  the last token drawn, then the drafts


class Penalties(struct.PyTreeNode):
    seen: Any  # i32[S, vocab]  twice its count in the output, plus one if it is in the prompt
    bias: Any  # f32[S, vocab]


class Cache(struct.PyTreeNode):
    state: State
    pages: Pages
    progress: Progress
    penalties: Penalties
    image_rows: Any = None  # [N, D]  the embeddings of the next step's image tokens, if there is a tower


# States and pages lie with their heads.
SPECS = Cache(
    DeltaState(P(None, None, None, AXIS), *[P(None, None, AXIS)] * 3),
    Pages(P(None, None, None, AXIS)),
    Progress(P(), P(), P(), P()),
    Penalties(P(), P()),
)


def state_specs(deterministic: bool) -> State:
    by_channel = SPECS.state.window
    return OpenBlockState(by_channel, SPECS.state.memory, by_channel) if deterministic else SPECS.state


def _empty_state(config: ModelConfig, slots: int, width: int, dtype: Any, deterministic: bool) -> State:
    each, heads = (config.layer_types.count(DELTA), slots + deterministic), config.linear_num_value_heads
    keys, values, capacity = config.linear_key_head_dim, config.linear_value_head_dim, pending_capacity(width)
    ring = HISTORY + (open_capacity(width) if deterministic else width)
    window = jnp.zeros((*each, ring, config.conv_channels), dtype)
    memory = jnp.zeros((*each, heads, values, keys), jnp.float32)
    if deterministic:
        return OpenBlockState(window, memory, jnp.zeros((*each, ring, 2 * heads), dtype))
    update = jnp.zeros((*each, heads, capacity, keys + values), dtype)
    return DeltaState(window, memory, update, jnp.zeros((*each, heads, capacity), jnp.float32))


def empty_cache(
    config: ModelConfig,
    vocab: int,
    slots: int,
    pages: int,
    width: int,
    dtype: Any,
    *,
    drafts: bool,
    fp8: bool = False,
    deterministic: bool = False,
) -> Cache:
    """One device's share, given that device's config and the whole vocabulary."""
    layers = max(1, config.layer_types.count(ATTENTION) + drafts)  # pages also hold the prefix cache's states

    def integers(*shape: int) -> jax.Array:
        return jnp.zeros((slots, *shape), jnp.int32)

    return Cache(
        _empty_state(config, slots, width, dtype, deterministic),
        Pages(
            jnp.zeros(
                (layers, pages, 2, config.num_key_value_heads, BLOCK, config.head_dim), jnp.uint8 if fp8 else dtype
            )
        ),
        Progress(integers(), integers(), integers(), integers(width)),
        Penalties(integers(vocab), jnp.zeros((slots, vocab), jnp.float32)),
    )


def load_penalties(penalties: Penalties, slot: jax.Array, seen: jax.Array, bias: jax.Array) -> Penalties:
    return Penalties(penalties.seen.at[slot].set(seen), penalties.bias.at[slot].set(bias))
