"""Everything that the device keeps between steps. It is passed to each program, donated and returned."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import PartitionSpec as P

from jgdn.model.architectures import layer_kinds
from jgdn.model.config import ATTENTION, ModelConfig
from jgdn.model.mixer import CacheSizes, Mixer
from jgdn.model.numerics import FAST, Numerics
from jgdn.pallas.pages import Pages


class Progress(struct.PyTreeNode):
    """How far each slot's request has come. The host learns it a step late."""

    position: Any  # i32[S]  tokens cached
    pending: Any  # i32[S]  those of them that are not folded into the recurrent state yet
    count: Any  # i32[S]  tokens for the next step to verify; 0 once the request has ended
    tokens: Any  # i32[S, W]  the last token drawn, then the drafts
    ancestors: Any  # i32[S, W]  of each of those, as in `pallas/tree.py`

    def with_rows(self, slot: jax.Array, rows: "Progress") -> "Progress":
        """Sets these slots. The rows may be narrower than W, since nothing past a count is read."""

        def put(old: jax.Array, new: jax.Array) -> jax.Array:
            return old.at[(slot, *map(slice, new.shape[1:]))].set(new, mode="drop")

        return jax.tree.map(put, self, rows)


class Penalties(struct.PyTreeNode):
    seen: Any  # i32[S, vocab]  twice its count in the output, plus one if it is in the prompt
    bias: Any  # f32[S, vocab]


class Cache(struct.PyTreeNode):
    layers: dict[str, Any]  # each layer kind's own cache, by layer type
    progress: Progress
    penalties: Penalties
    image_rows: Any = None  # [N, D]  the embeddings of the next step's image tokens, if there is a tower
    history: Any = None  # i32[S, N]  each request's tokens, for `lookup.py`, if any bucket has a tree
    adapter_columns: Any = None  # [S, W]  each request's row of `Updates.columns`, if there is room for adapters

    @property
    def pages(self) -> Pages:
        return self.layers[ATTENTION]

    def with_pages(self, pages: Pages) -> "Cache":
        return self.replace(layers=self.layers | {ATTENTION: pages})


@dataclass(frozen=True)
class CacheLayout:
    """All that the cache's shapes depend on."""

    config: ModelConfig  # of the whole model
    sizes: CacheSizes
    devices: int = 1
    draft_layers: int = 0  # the drafter's attention layers, whose pages follow the model's
    numerics: Numerics = FAST
    image_rows: int = 0
    history: int = 0  # tokens for each slot
    adapter_columns: int = 0

    @property
    def kinds(self) -> dict[str, type[Mixer]]:
        return layer_kinds(self.config, self.numerics)

    @property
    def specs(self) -> Cache:
        layers = {name: kind.CACHE_SPECS for name, kind in self.kinds.items()}
        optional = (P() if size else None for size in (self.image_rows, self.history, self.adapter_columns))
        return Cache(layers, Progress(P(), P(), P(), P(), P()), Penalties(P(), P()), *optional)

    def empty(self) -> Cache:
        """One device's shard."""
        config, sizes = self.config, self.sizes
        layers = {name: config.layer_types.count(name) for name in self.kinds}
        layers[ATTENTION] = max(1, layers[ATTENTION] + self.draft_layers)

        def by_slot(*shape: int, dtype: Any = jnp.int32) -> jax.Array:
            return jnp.zeros((sizes.slots, *shape), dtype)

        return Cache(
            {
                name: kind.empty_cache(config.shard(self.devices), layers[name], sizes)
                for name, kind in self.kinds.items()
            },
            Progress(by_slot(), by_slot(), by_slot(), by_slot(sizes.width), by_slot(sizes.width)),
            Penalties(by_slot(config.vocab_size), by_slot(config.vocab_size, dtype=jnp.float32)),
            jnp.zeros((self.image_rows, config.hidden_size), sizes.dtype) if self.image_rows else None,
            by_slot(self.history) if self.history else None,
            by_slot(self.adapter_columns, dtype=sizes.dtype) if self.adapter_columns else None,
        )


def load_history(cache: Cache, slot: jax.Array, history: jax.Array) -> Cache:
    return cache.replace(history=cache.history.at[slot].set(history))


def load_penalties(cache: Cache, slot: jax.Array, seen: jax.Array, bias: jax.Array) -> Cache:
    old = cache.penalties
    return cache.replace(penalties=Penalties(old.seen.at[slot].set(seen), old.bias.at[slot].set(bias)))
