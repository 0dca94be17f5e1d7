"""The hashed n-gram embedding: finding a token's rows in the tables, and gating their value into the streams.

A head that looks at the last n tokens t[0] (the newest) to t[n − 1] reads the row

    (t[0]·m[0] xor … xor t[n − 1]·m[n − 1]) mod the rows of its table

The products have 64 bits. They are computed as two halves, since JAX's 64-bit mode is off.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jgdn.jax_internals import computed_on_host
from jgdn.pallas.op import Op, on_xla
from jgdn.pallas.stream_state import Streams
from jgdn.pallas.streams import norm_each
from jgdn.pallas.weights import Dense, RowFP8


def _product(tokens: jax.Array, multiplier: int) -> tuple[jax.Array, jax.Array]:
    """The high and the low 32 bits of u32[...] times a constant of 64."""
    high, low = (np.uint32(half) for half in divmod(multiplier, 2**32))
    (a, b), (c, d) = (tokens >> 16, tokens & 0xFFFF), (low >> 16, low & 0xFFFF)
    middle = a * d + (b * d >> 16)
    carry = a * c + (middle >> 16) + (((middle & 0xFFFF) + b * c) >> 16)
    return tokens * high + carry, tokens * low


def hashed_rows(tokens: jax.Array, multipliers: Sequence[int], sizes: Sequence[int]) -> jax.Array:
    """i32[T, heads], for tokens i32[T, n]. The heads are those for pairs, then as many for triples, and so on."""
    halves = [jnp.stack(_product(tokens[:, i].astype(jnp.uint32), m)) for i, m in enumerate(multipliers)]
    for i in range(1, len(halves)):
        halves[i] ^= halves[i - 1]
    high, low = jnp.repeat(jnp.stack(halves[1:], axis=-1), len(sizes) // len(halves[1:]), axis=-1)
    # Long division, by as many bits at a time as fit beside a remainder.
    moduli, room = np.array(sizes, np.uint32), 32 - max(sizes).bit_length()
    remainder = high % moduli
    for done in range(0, 32, room):
        bits = min(room, 32 - done)
        remainder = (remainder << bits | low << done >> (32 - bits)) % moduli
    return remainder.astype(jnp.int32)


def ngram_lookup_reference(
    tokens: jax.Array, tables: Sequence[Dense | RowFP8], *, multipliers: tuple[int, ...], dtype: str
) -> jax.Array:
    """[T, heads, width]: a row of each head's table. The tables may be in the host's memory."""
    rows = hashed_rows(tokens, multipliers, [table.shape[0] for table in tables])
    if jax.typeof(tables[0].w).memory_space == jax.memory.Space.Host:
        found = _gather_on_host(tables, rows)
    else:
        found = [jax.tree.map(lambda x, i=i: jnp.asarray(x)[rows[:, i]], table) for i, table in enumerate(tables)]
    return jnp.stack([own.dense(dtype) for own in found], axis=1)


def _gather_on_host(tables: Sequence[Any], rows: jax.Array) -> list[Any]:
    """Only the row numbers and those rows cross the bus. They move as integers, which XLA never widens."""

    def take(array: jax.Array, own: jax.Array) -> jax.Array:
        bits, axes = lax.bitcast_convert_type(array, f"uint{8 * array.dtype.itemsize}"), ((1,), (0,), (0,))
        return lax.gather(bits, own, lax.GatherDimensionNumbers(*axes), (1, array.shape[1]), mode="promise_in_bounds")

    def gather(tables: Sequence[Any], rows: jax.Array) -> list[Any]:
        columns = lax.split(rows, [1] * len(tables), axis=1)
        return [jax.tree.map(partial(take, own=own), table) for table, own in zip(tables, columns, strict=True)]

    found = computed_on_host(gather)(tables, jax.device_put(rows, jax.memory.Space.Host))
    return jax.tree.map(lambda bits, array: lax.bitcast_convert_type(bits, array.dtype), found, list(tables))


def ngram_gate_reference(
    y: jax.Array,  # [splits, T, D]  the last block's output, which is not in the streams yet
    streams: Streams,
    keys: jax.Array,  # [T, S * D]
    value: jax.Array,  # [T, D]
    norms: tuple[jax.Array, jax.Array, jax.Array],  # each f32[S * D]: of the streams, the keys and the gated values
    *,
    eps: float,
) -> tuple[jax.Array, jax.Array]:
    """The streams' values with y and the gated values added, and the norm of those gated values. Both are [T, S * D].

    A stream's gate is sigmoid(sign(s) √|s|), where s is its normed product with its key, over √D.
    """
    values, count = streams.plus(y), streams.inject.shape[1]
    match = (norm_each(values, norms[0], count, eps) * norm_each(keys, norms[1], count, eps)).sum(-1, keepdims=True)
    match *= value.shape[1] ** -0.5
    gated = jax.nn.sigmoid(jnp.sign(match) * jnp.sqrt(jnp.maximum(jnp.abs(match), 1e-6))) * value[:, None]
    gated = gated.reshape(values.shape)
    normed = norm_each(gated, norms[2], count, eps).reshape(values.shape)
    return (values + gated).astype(values.dtype), normed.astype(values.dtype)


# They run in one layer only, so kernels would gain little.
ngram_lookup = Op("ngram_lookup", ngram_lookup_reference, on_xla(ngram_lookup_reference))
ngram_gate = Op("ngram_gate", ngram_gate_reference, on_xla(ngram_gate_reference))
