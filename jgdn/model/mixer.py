"""`Mixer`: the base of every layer kind. A kind owns its parameters and its cache."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax

from jgdn.model.batch import ForwardBatch, Sequences
from jgdn.model.config import ModelConfig
from jgdn.model.part import Part
from jgdn.pallas.activation import Activation
from jgdn.pallas.rows import DecodeRows


class CacheSizes(NamedTuple):
    slots: int
    pages: int
    width: int  # the most tokens in a decode row
    dtype: Any
    fp8_pages: bool = False


class Mixer(Part):
    """The part of a layer that mixes tokens.

    All layers of a kind share one cache: a pytree whose arrays have a leading layer axis, with a `layer` field that the
    caller sets. The static methods see one device's shard of it. Their defaults suit a cache that is indexed by
    position, as KV pages are: rejected drafts are simply overwritten, and the prefix cache shares the pages themselves.
    """

    NAME: ClassVar[str]  # in the parameter tree
    PREFIX: ClassVar[str]  # of its names in a checkpoint
    INPUT: ClassVar[str]  # the key of its input projection
    CACHE_SPECS: ClassVar[Any]  # the cache's PartitionSpecs
    READS_BFLOAT16: ClassVar[bool] = False  # whether it needs its input unquantised, even if that projection is FP8
    VERIFIES_TREES: ClassVar[bool] = False  # whether it takes `DecodeRows.tree`, and has `keep_path`

    def __call__(self, x: Activation, cache: Any, batch: ForwardBatch | Sequences) -> tuple[jax.Array, Any]:
        """Its output as split-K partials [splits, T, D], and the updated cache."""
        raise NotImplementedError

    @staticmethod
    def empty_cache(config: ModelConfig, layers: int, sizes: CacheSizes) -> Any:
        raise NotImplementedError

    @staticmethod
    def workspace(config: ModelConfig, rows: int, dtype: Any) -> int:
        """Bytes that a step of so many rows needs, beyond the usual activations."""
        return 0

    @staticmethod
    def fold(cache: Any, rows: DecodeRows) -> tuple[jax.Array, jax.Array] | None:
        """For a kind that rolls back by keeping recent tokens pending: whether each row folds them into its recurrent
        state in this step, and how many stay pending. A prefill row has the slot -1, and its last token's position."""
        return None

    @staticmethod
    def keep_path(run: Callable[..., Any], cache: Any, batch: ForwardBatch, path: jax.Array) -> Any:
        """Moves what the accepted nodes of each row's tree left in the cache to where a chain would have left it.

        `path` i32[R, P] has the node at each depth that must move, and otherwise -1. `run` runs an op.
        """
        raise NotImplementedError

    @staticmethod
    def snapshot(cache: Any, slot: jax.Array, position: jax.Array) -> tuple[jax.Array, ...]:
        """What the prefix cache must copy out of a slot to resume after `position` tokens."""
        return ()

    @staticmethod
    def restore(cache: Any, slot: jax.Array, position: jax.Array, snapshot: tuple[jax.Array, ...]) -> Any:
        return cache
