"""The end of attention over `fixed_splits.py`: adds a query's last NEAR keys to its far ones, without tensor cores.

The keys are gathered by index, so a node of a tree has them in the order that a prompt's token has.

Grid: (tokens, KV heads). One warpgroup. Shared memory: the queries, the keys and values, and the softmax. A barrier
parts the four phases: gather, score, weigh and add.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.sizes import BLOCK, round_up
from jgdn.pallas.common import fixed_splits, flash, launching
from jgdn.pallas.common.dequantise import fp8_bytes
from jgdn.pallas.common.fixed_splits import NEAR, FixedSchedule, Merged, Tally
from jgdn.pallas.common.flash import HEAD, PAGE, SCORE_SCALE
from jgdn.pallas.common.mma import synchronise
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import column_layout, f32, iota, load, spread
from jgdn.pallas.common.rounding import fma
from jgdn.pallas.pages import Pages
from jgdn.pallas.rows import DecodeRows, PrefillRows
from jgdn.pallas.tree import chain, depths, predecessors

BATCH = 4  # parts whose loads are in flight at once


class NearKeys(NamedTuple):
    """For each token. Every layer of a step asks for the same, so XLA computes it once."""

    row: Any  # i32[T]
    position: Any  # i32[T]  -1 if it is dead
    places: Any  # i32[T, NEAR]  where its last keys are cached, its own last. One before the first key is 0

    @classmethod
    def of_decode(cls, rows: DecodeRows) -> "NearKeys":
        row, node = jnp.indices((len(rows.slot), rows.width))
        ancestors = rows.tree.ancestors if rows.tree else jnp.tile(chain(rows.width), (len(row), 1))
        nodes = jnp.stack([*predecessors(ancestors, NEAR - 1), node], axis=2)
        live = (rows.slot >= 0)[:, None] & (node < rows.count[:, None])
        position = jnp.where(live, rows.position[:, None] + jnp.minimum(depths(ancestors), NEAR - 1), -1)
        return cls(row.ravel(), position.ravel(), (rows.position[:, None, None] + nodes).clip(0).reshape(-1, NEAR))

    @classmethod
    def of_prefill(cls, rows: PrefillRows) -> "NearKeys":
        row = jnp.repeat(rows.owner, BLOCK)
        offset = jnp.arange(len(row)) - rows.start[row]
        position = jnp.where((row >= 0) & (offset < rows.length[row]), rows.position[row] + offset, -1)
        return cls(row, position, (position[:, None] + jnp.arange(1 - NEAR, 1)).clip(0))

    def pages(self, tables: jax.Array, page_size: int) -> jax.Array:
        return tables.at[self.row[:, None], self.places // page_size].get(mode="clip")


class _Shared(NamedTuple):
    q: Any  # bf16[G, HEAD]
    stored: Any  # [2, NEAR, HEAD]  keys and values as the pages hold them
    values: Any  # bf16[NEAR, HEAD]  if that is FP8
    scores: Any  # f32[G in eights, NEAR]  and then their weights
    tally: Any  # f32[2, G in eights]

    @classmethod
    def scratch(cls, group: int, pages: Pages) -> "_Shared":
        return cls(
            plgpu.SMEM((group, HEAD), jnp.bfloat16),
            plgpu.SMEM((2, NEAR, HEAD), pages.data.dtype),
            plgpu.SMEM((NEAR, HEAD), jnp.bfloat16) if pages.is_fp8 else None,
            plgpu.SMEM((round_up(group, 8), NEAR), jnp.float32),
            plgpu.SMEM((2, round_up(group, 8)), jnp.float32),
        )

    def score(self) -> None:
        """Eight lanes share a key."""
        layout = plgpu.Layout.TILED(plgpu.Tiling(((NEAR, 64), (4, 64), (8,))), (-5,), (-3, -2), -1)
        keys = load(self.stored.at[0], layout)
        if self.values is not None:
            keys, self.values[...] = fp8_bytes(keys, layout), fp8_bytes(load(self.stored.at[1], layout), layout)
        keys = f32(keys)
        for head in range(self.q.shape[0]):
            q = spread(f32(load(self.q.at[head], layout.reduce(0))), keys.shape, 1, layout)
            self.scores[head] = (keys * q).sum(axis=1) * SCORE_SCALE

    def weigh(self, position: jax.Array) -> None:
        """A thread has one score."""
        layout, shape = (
            plgpu.Layout.TILED(plgpu.Tiling(((8, NEAR), (2, NEAR), (1,))), (-5,), (-3, -2), -1),
            self.scores.shape,
        )
        scores = jnp.where(iota(shape, 1, layout) >= NEAR - 1 - position, load(self.scores, layout), -jnp.inf)
        peak = scores.max(axis=1)
        weights = jnp.exp2(scores - spread(peak, shape, 0, layout))
        self.scores[...], self.tally[0], self.tally[1] = weights, peak, weights.sum(axis=1)

    def part(self) -> tuple[Tally, jax.Array]:
        """A thread has two columns of every head."""
        layout, shape = column_layout(2), self.q.shape
        values = self.stored.at[1] if self.values is None else self.values
        weighted: Any = 0.0
        for key in range(NEAR):
            weight = spread(load(self.scores.at[: shape[0], key], layout.reduce(1)), shape, 0, layout)
            weighted = fma(
                weight, spread(f32(load(values.at[key], layout.reduce(0))), shape, 1, layout), weighted, layout
            )
        return Tally(*(load(self.tally.at[i, : shape[0]], layout.reduce(1)) for i in range(2))), weighted


def _no_far_keys(group: int) -> tuple[Tally, jax.Array]:
    layout = column_layout(2)
    return Tally.empty(group, layout), plgpu.layout_cast(jnp.zeros((group, HEAD), jnp.float32), layout)


def _finish(
    q: jax.Array, pages: Pages, tables: jax.Array, near: NearKeys, read_far: Callable[..., Any], far: Any, out: Any
) -> jax.Array:
    """Writes the live tokens, into `out` if there is one. `read_far(far, token, KV head, position)` merges splits."""
    group, (page_count, _, kv_heads) = flash.group_size(q, pages), pages.data.shape[1:4]
    by_head = jax.ShapeDtypeStruct((len(q), kv_heads, group, HEAD), q.dtype)

    def body(q: Any, pool: Any, layer: Any, lines: Any, positions: Any, far: Any, out: Any, shared: _Shared) -> None:
        token, head, layout = lax.axis_index("token"), lax.axis_index("head"), column_layout(2)
        position, first = positions[token], (layer[0] * page_count * 2 * kv_heads + head) * PAGE
        own = [first + lines[token, key] for key in range(NEAR)]

        @pl.when(position >= 0)
        def _() -> None:
            queries = load(q.at[token, head], layout)
            gathered = [[load(pool.at[pl.ds(x + i * kv_heads * PAGE, 1)], layout) for x in own] for i in range(2)]
            tally, weighted = read_far(far, token, head, position)
            shared.q[...], shared.stored[0], shared.stored[1] = queries, *(lax.concatenate(x, 0) for x in gathered)
            synchronise()
            shared.score()
            synchronise()
            shared.weigh(position)
            synchronise()
            part, values = shared.part()
            tally, add_values = tally.add(part, layout)
            o = add_values(weighted, values) * spread(1 / tally.total, values.shape, 0, layout)
            out[token, head] = o.astype(out.dtype)

    lines = near.pages(tables, PAGE) * (2 * kv_heads * PAGE) + near.places % PAGE
    operands = q.reshape(by_head.shape), pages.data.reshape(-1, HEAD), pages.layer, lines, near.position, far
    kernel = partial(
        launching.kernel,
        body,
        brief=True,
        scratch_types=(_Shared.scratch(group, pages),),
        grid=(len(lines), kv_heads),
        grid_names=("token", "head"),
        kernel_name="near_keys",
        compiler_params=launching.explicit_params(),
    )
    if out is None:
        return kernel(out_type=by_head)(*operands).reshape(q.shape)
    kernel()(*operands, result := jax.new_ref(out.reshape(by_head.shape)))
    return jax.freeze(result).reshape(q.shape)


def finish_prefill(
    q: jax.Array, pages: Pages, tables: jax.Array, rows: PrefillRows, merged: Merged, out: jax.Array
) -> jax.Array:
    group = flash.group_size(q, pages)

    def read_far(merged: Merged, token: Any, head: Any, position: Any) -> tuple[Tally, jax.Array]:
        layout, heads = column_layout(2), pl.ds(head * group, group)

        def stored() -> tuple[Tally, jax.Array]:
            tally = Tally(*(load(merged.tally.at[i, heads, token], layout.reduce(1)) for i in range(2)))
            return tally, load(merged.weighted.at[token, heads], layout)

        return lax.cond(position >= NEAR, stored, lambda: _no_far_keys(group))

    merged = merged._replace(weighted=merged.weighted.reshape(len(q), -1, HEAD))
    return _finish(q, pages, tables, NearKeys.of_prefill(rows), read_far, merged, out)


def attention_decode(
    attend_splits: Callable[..., Any], blocks: int, q: jax.Array, pages: Pages, tables: jax.Array, rows: DecodeRows
) -> jax.Array:
    """All of attention for decode rows, given a card's kernel for the splits and how many blocks of it fit."""
    how, width = fixed_splits.tiling(q, pages, tables, rows, blocks), rows.width
    schedule, tokens = fixed_splits.share_splits(rows, how), pl.cdiv(width, how.tiles)
    parts = attend_splits(q, pages, tables, schedule, fixed_splits.far_mask(rows, how), width, how)

    def read_far(far: Any, token: Any, head: Any, _: Any) -> tuple[Tally, jax.Array]:
        (values, masses), r, i, layout = far[0], lax.div(token, width), lax.rem(token, width), column_layout(2)
        own = head * how.tiles + lax.div(i, tokens), pl.ds(lax.rem(i, tokens) * how.group, how.group)
        count = FixedSchedule.of(far[1]).part_count[r]

        def add_batch(batch: Any, carry: tuple[Tally, jax.Array]) -> tuple[Tally, jax.Array]:
            (tally, weighted), splits = carry, [batch * BATCH + j for j in range(BATCH)]
            at = [(jnp.minimum(split, count - 1) * len(tables) + r, *own) for split in splits]
            loaded = [(load(masses.at[x], layout.reduce(1)), load(values.at[x], layout)) for x in at]
            for split, (mass, part) in zip(splits, loaded, strict=True):
                tally, add_values = tally.add(Tally(jnp.where(split < count, mass, -jnp.inf), 1.0), layout)
                weighted = add_values(weighted, part)
            return tally, weighted

        return lax.fori_loop(0, lax.div(count + BATCH - 1, BATCH), add_batch, _no_far_keys(how.group))

    return _finish(q, pages, tables, NearKeys.of_decode(rows), read_far, (parts, schedule), None)
