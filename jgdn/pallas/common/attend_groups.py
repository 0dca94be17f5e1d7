"""Gathered attention: each token's query heads over that token's own keys, with an online softmax.

Grid: (KV heads, tokens, splits of the keys). One warpgroup, which first looks up where all its keys are. It then takes
64 at a time. Keys go straight to the tensor cores, as the left operand, since a token has few heads. Every warp takes
the whole softmax and adds a quarter of the values' columns. Shared memory: the keys' lines, and a step's scores and
values, with a barrier before and after they are written.

With few tokens the keys are split to fill the card, and a second kernel merges the parts: grid (tokens, query heads).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.sizes import round_up
from jgdn.pallas.common import direct, flash, launching
from jgdn.pallas.common.dequantise import fp8_bytes
from jgdn.pallas.common.flash import HEAD, NO_SCORE, PAGE, SCORE_SCALE
from jgdn.pallas.common.indexed import gather
from jgdn.pallas.common.mma import synchronise
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import (
    THREADS,
    TILE,
    column_layout,
    f32,
    iota,
    load,
    spread,
    store_transposed,
    swizzled,
)
from jgdn.pallas.pages import Pages

KEYS = TILE  # in a step
HEADS = 16  # rows of the matmul with the values. Those past a KV head's query heads hold anything
BLOCKS = 528  # that the splits aim at: two waves of a large card
MOST_SPLITS = 33


def attend_groups_needs(q: jax.Array, pages: Pages, *_: Any, group_size: int) -> dict[str, bool]:
    return flash.attention_needs(q, pages) | {
        f"at most {HEADS} query heads on a KV head": flash.group_size(q, pages) <= HEADS,
        "groups of at most 8 tokens": group_size <= 8,
    }


def split_count(tokens: int, pages: Pages) -> int:
    return min(pl.cdiv(BLOCKS, tokens * pages.heads), MOST_SPLITS)


class _Shared(NamedTuple):
    lines: Any  # i32[keys of a split]  of the pool, seen as one matrix
    scores: Any  # f32[HEADS, KEYS], and spare columns that spread it over the banks
    values: Any  # bf16[KEYS, HEAD]
    output: Any  # bf16[HEADS, HEAD]

    @classmethod
    def scratch(cls, steps: int) -> "_Shared":
        return cls(
            plgpu.SMEM((round_up(steps * KEYS, THREADS),), jnp.int32),
            plgpu.SMEM((HEADS, KEYS + 8), jnp.float32),
            swizzled((KEYS, HEAD)),
            plgpu.SMEM((HEADS, HEAD), jnp.bfloat16),
        )

    def attend(self, q: jax.Array, pool: Any, to_values: int, count: jax.Array, steps: int) -> jax.Array:
        """To the first `count` of the lines, whose values lie `to_values` further on. It leaves the result in `output`,
        and returns the log2 of the softmax's denominator, f32[HEADS]."""
        by_key, right, by_column = (
            layout(jnp.bfloat16, m_warps=1)
            for layout in (plgpu.Layout.MMA_LHS, plgpu.Layout.MMA_RHS, plgpu.Layout.MMA_ACC)
        )

        def fetch(step: jax.Array, offset: int, layout: Any) -> jax.Array:
            stored = gather(pool, load(self.lines.at[pl.ds(step * KEYS, KEYS)], layout.reduce(1)) + offset, layout)
            return fp8_bytes(stored, layout) if pool.dtype == jnp.uint8 else stored

        def per_head(x: jax.Array) -> jax.Array:
            return spread(plgpu.layout_cast(x, by_column.reduce(1)), (HEADS, HEAD), 0, by_column)

        def add_keys(step: Any, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            (old_peak, total, weighted), shape = carry, (HEADS, KEYS)
            keys = fetch(step, 0, direct.left_layout())
            values = fetch(step, to_values, plgpu.Layout.SMEM_GMEM_COPY((KEYS, HEAD), jnp.bfloat16, swizzle=128))
            synchronise()
            store_transposed(self.scores.at[: len(q), :KEYS], direct.times_transposed(keys, q))
            self.values[...] = values
            synchronise()
            scores = load(self.scores.at[:, :KEYS], by_key) * SCORE_SCALE
            scores = jnp.where(iota(shape, 1, by_key) < count - step * KEYS, scores, -jnp.inf)
            peak = jnp.maximum(old_peak, scores.max(axis=1))
            fade, weights = jnp.exp2(old_peak - peak), jnp.exp2(scores - spread(peak, shape, 0, by_key))
            values = plgpu.load(self.values, layout=right)
            weighted = plgpu.mma(weighted * per_head(fade), weights.astype(jnp.bfloat16), values)
            return peak, total * fade + weights.sum(axis=1), weighted

        start = (
            plgpu.layout_cast(jnp.full(HEADS, NO_SCORE, jnp.float32), by_key.reduce(1)),
            plgpu.layout_cast(jnp.full(HEADS, 1e-30, jnp.float32), by_key.reduce(1)),  # so that no keys give 0
            plgpu.layout_cast(jnp.zeros((HEADS, HEAD), jnp.float32), by_column),
        )
        if steps == 1:  # without a loop, an SM's registers hold a third block
            peak, total, weighted = add_keys(0, start)
        else:
            peak, total, weighted = lax.fori_loop(0, lax.div(count + KEYS - 1, KEYS), add_keys, start)
        self.output[...] = (weighted * per_head(1 / total)).astype(jnp.bfloat16)
        synchronise()
        return peak + jnp.log2(total)


def attend_groups(
    q: jax.Array, pages: Pages, tables: jax.Array, row: jax.Array, position: jax.Array, *rest: Any, group_size: int
) -> jax.Array:
    """`position` may end before the tokens do."""
    return _attend(split_count(len(position), pages), group_size, q, pages, tables, row, position, *rest)


def attend_groups_unsplit(*arguments: Any, group_size: int) -> jax.Array:
    """A token's bits then depend on no other."""
    return _attend(1, group_size, *arguments)


def _attend(
    most_splits: int,
    size: int,
    q: jax.Array,
    pages: Pages,
    tables: jax.Array,
    row: jax.Array,
    position: jax.Array,
    chosen: jax.Array,
    out: jax.Array,
    *_rows: Any,
) -> jax.Array:
    group, kv_heads, budget = flash.group_size(q, pages), pages.heads, chosen.shape[1] * size
    steps = pl.cdiv(budget + size - 1, KEYS * most_splits)
    splits = pl.cdiv(budget + size - 1, KEYS * steps)

    def body(*refs: Any) -> None:
        q, pool, layer, tables, row, positions, chosen, (parts, mass), shared = refs
        head, token, split = map(lax.axis_index, ("head", "token", "split"))
        position, table, first = positions[token], row[token], split * steps * KEYS
        layout = column_layout().reduce(0)
        key = first + iota(shared.lines.shape, 0, layout)
        groups = gather(chosen.at[token], lax.div(jnp.minimum(key, budget - 1), size), layout)
        first_page = layer[0] * pages.data.shape[1]

        @pl.when(position >= 0)
        def _() -> None:
            heads = jnp.minimum(iota((round_up(group, direct.TOKENS),), 0, direct.right_layout().reduce(1)), group - 1)
            queries = gather(q, (token * kv_heads + head) * group + heads, direct.right_layout())

            # The unfinished group follows the chosen ones. Keys past its end are the token's own, and are masked.
            count = jnp.minimum(position + 1, budget + lax.rem(position + 1, size))
            skipped = position + 1 - count
            is_chosen = key < jnp.where(skipped > 0, budget, 0)
            place = jnp.where(is_chosen, groups * size + lax.rem(key, size), jnp.minimum(skipped + key, position))
            page = first_page + gather(tables.at[table], lax.div(place, PAGE), layout)
            shared.lines[...] = (page * 2 * kv_heads + head) * PAGE + lax.rem(place, PAGE)
            synchronise()

            masses = shared.attend(queries, pool, kv_heads * PAGE, jnp.minimum(count - first, steps * KEYS), steps)
            parts[token, split, head] = load(shared.output.at[:group], column_layout(2))
            if mass is not None:
                mass[token, split, head] = masses

    shape = len(position), splits, kv_heads
    parts_type = jax.ShapeDtypeStruct((*shape, group, HEAD), q.dtype)
    options = {
        "scratch_types": [_Shared.scratch(steps)],
        "grid": (kv_heads, len(position), splits),
        "grid_names": ("head", "token", "split"),
        "kernel_name": "attend_groups",
        "compiler_params": launching.explicit_params(),
    }
    operands = q.reshape(-1, HEAD), pages.data.reshape(-1, HEAD), pages.layer, tables, row, position, chosen
    result = jax.new_ref(out.reshape(len(q), 1, kv_heads, group, HEAD))
    if splits == 1:
        launching.kernel(body, **options)(*operands, (result, None))
    else:
        out_type = [(parts_type, jax.ShapeDtypeStruct((*shape, HEADS), jnp.float32))]
        ((parts, mass),) = launching.kernel(body, out_type=out_type, **options)(*operands)
        _merge(parts, mass, position, result)
    return jax.freeze(result).reshape(q.shape)


def _merge(parts: jax.Array, mass: jax.Array, position: jax.Array, out: Any) -> None:
    """Averages the parts [T, splits, Hkv, G, HEAD] by their softmax mass."""
    tokens, _, kv_heads, group, _ = parts.shape

    def body(parts: Any, mass: Any, position: Any, out: Any) -> None:
        token, kv_head, head = map(lax.axis_index, ("token", "kv_head", "head"))

        @pl.when(position[token] >= 0)
        def _() -> None:
            layout, own = column_layout(2), (token, slice(None), kv_head, head)
            values, masses = f32(load(parts.at[own], layout)), load(mass.at[own], layout.reduce(1))
            weights = jnp.exp2(masses - masses.max())
            merged = (values * spread(weights / weights.sum(), values.shape, 0, layout)).sum(axis=0)
            out[token, 0, kv_head, head] = merged.astype(out.dtype)

    launching.kernel(
        body,
        brief=True,
        grid=(tokens, kv_heads, group),
        grid_names=("token", "kv_head", "head"),
        kernel_name="attend_groups_merge",
        compiler_params=launching.explicit_params(),
    )(parts, mass, position, out)
