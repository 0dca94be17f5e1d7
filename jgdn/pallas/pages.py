"""The KV cache: the pages of every attention layer in one array, and which layer is meant."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from jgdn.common.sizes import BLOCK, FP8_MAX
from jgdn.pallas.noise import Noise
from jgdn.pallas.weights import FP8


def movable(x: jax.Array) -> jax.Array:
    """The same bits, in a type that XLA moves unchanged.

    On a CPU it moves bfloat16 as float32 and rewrites every NaN. A state that is kept in the pages has values whose
    lower half reads as one.
    """
    is_widened = x.dtype == jnp.bfloat16 and jax.default_backend() == "cpu"
    return lax.bitcast_convert_type(x, jnp.uint16) if is_widened else x


def with_rows(data: jax.Array, index: jax.Array, rows: jax.Array, unique: bool = False) -> jax.Array:
    """Sets rows of `data`, seen as a matrix of their width: the one scatter that XLA does in place everywhere.

    On a GPU it is six times as quick if the indices are known to be `unique`.
    """
    if jax.__version_info__ < (0, 11, 2):  # it would widen the rows that stay, too
        rows = movable(rows)
    matrix = data.view(rows.dtype).reshape(-1, rows.shape[1])
    updated = matrix.at[index].set(rows, mode="drop", unique_indices=unique).reshape(data.shape)
    if jax.default_backend() == "cpu":  # XLA would move an axis of size one, and copy all of it to move that back
        updated = with_layout_constraint(updated, Layout(tuple(range(data.ndim))))
    return updated.view(data.dtype)


class Pages(struct.PyTreeNode):
    """A row's page table lists its pages in order. Its later entries are valid ids, and those pages, like the tail of
    its last one, may hold anything."""

    data: Any  # [L, P, 2, H, BLOCK, head width]  keys, then values. FP8 is uint8, which no backend widens to move
    layer: Any = None  # i32[1]  data and not a constant, so that all layers share one kernel

    @property
    def heads(self) -> int:
        return self.data.shape[3]

    @property
    def page_size(self) -> int:
        return self.data.shape[4]

    @property
    def head_dim(self) -> int:
        return self.data.shape[5]

    @property
    def is_fp8(self) -> bool:
        return self.data.dtype == jnp.uint8

    @property
    def pools(self) -> tuple[Any, ...]:
        """Every array [L, P, ...] that holds a part of each page. They are copied and offloaded together."""
        return (self.data,)

    def with_pools(self, *pools: Any) -> "Pages":
        return self.replace(data=pools[0])

    def stored(self, x: jax.Array) -> jax.Array:
        """Keys or values as the pages hold them. FP8 is e4m3 with no scale."""
        if not self.is_fp8:
            return x.astype(self.data.dtype)
        return lax.bitcast_convert_type(jnp.clip(x, -FP8_MAX, FP8_MAX).astype(FP8), jnp.uint8)

    def values(self, stored: jax.Array) -> jax.Array:
        """In float32."""
        return (lax.bitcast_convert_type(stored, FP8) if self.is_fp8 else stored).astype(jnp.float32)

    def with_rows(self, index: jax.Array, rows: jax.Array) -> "Pages":
        return self.replace(data=with_rows(self.data, index, rows))

    def example(self, noise: Noise, lengths: tuple[int, ...]) -> tuple["Pages", jax.Array]:
        """A small pool of this kind and the page tables of rows so long, with NaN past each row's end."""
        per_row = -(-max(lengths) // self.page_size)
        tables = np.random.default_rng(0).permutation(len(lengths) * per_row).reshape(-1, per_row)
        written = np.zeros((2, tables.size, 1, 1, self.page_size, 1), bool)
        for table, length in zip(tables, lengths, strict=True):
            written[1, table[np.arange(length) // self.page_size], 0, 0, np.arange(length) % self.page_size] = True
        data = self.stored(jnp.where(written, noise((2, tables.size, *self.data.shape[2:]), jnp.float32), jnp.nan))
        return Pages(data, jnp.ones(1, jnp.int32)), jnp.asarray(tables, jnp.int32)


class IndexedPages(Pages):
    """KV pages with the index's keys in them, and for each slot what its unfinished group needs."""

    index: Any = None  # [L, P, groups in a page, index width]  a group's key is written when it is complete
    recent: Any = None  # a ring f32[L, S, N, C] of `index_inputs`

    @property
    def group_size(self) -> int:
        return BLOCK // self.index.shape[2]

    @property
    def pools(self) -> tuple[Any, ...]:
        return self.data, self.index

    def with_pools(self, *pools: Any) -> "IndexedPages":
        return self.replace(data=pools[0], index=pools[1])
