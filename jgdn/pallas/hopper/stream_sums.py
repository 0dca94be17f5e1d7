"""Between the two GEMMs that mix the streams: adds up the first one's splits, and applies each stream's RMS.

Grid: (tiles of 8 tokens, runs of the rank and one more, which makes the tokens' factors). One warpgroup, with no shared
memory and no barriers.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.pallas.common.direct import TOKENS
from jgdn.pallas.common.groups import sigmoid, token_layout
from jgdn.pallas.common.launching import launch
from jgdn.pallas.common.mosaic import pl
from jgdn.pallas.common.registers import TILE, f32, load, spread
from jgdn.pallas.common.streams import STREAMS, mean


class Sums(NamedTuple):
    """Over each split of the columns, of streams that are not yet divided by their RMS. A split lies in one stream."""

    squares: Any  # f32[splits, T]
    low: Any  # bf16[splits, T, rank]
    inject: Any  # f32[splits, S * S, T]  for each of the next `inject`, as if the split lay in each stream


class Factors(NamedTuple):
    low: Any  # bf16[T, rank]  the input of `up`
    sizes: Any  # f32[S, T]  1 / RMS
    inject: Any  # f32[T, S]


def add_up(sums: Sums, width: int, eps: float) -> Factors:
    splits, tokens, rank = sums.low.shape
    span, parts = rank if splits <= 2 * STREAMS else math.gcd(rank, TILE), splits // STREAMS
    layout = token_layout(span)

    def by_stream(term: Callable[[int], jax.Array]) -> list[jax.Array]:
        return [functools.reduce(lax.add, map(term, range(first, first + parts))) for first in range(0, splits, parts)]

    def body(sums: Sums, out: Factors) -> None:
        mine, run = pl.ds(lax.axis_index("tokens") * TOKENS, TOKENS), lax.axis_index("run")
        squares = by_stream(lambda split: load(sums.squares.at[split, mine], layout.reduce(1)))
        sizes = [lax.rsqrt(each * (1 / width) + eps) for each in squares]

        def activate() -> None:
            columns = pl.ds(run * span, span)
            terms = by_stream(lambda split: f32(load(sums.low.at[split, mine, columns], layout)))
            low = mean([term * spread(size, term.shape, 0, layout) for term, size in zip(terms, sizes, strict=True)])
            out.low[mine, columns] = (low * sigmoid(low)).astype(jnp.bfloat16)

        def logit(j: int) -> jax.Array:
            terms = by_stream(
                lambda split: load(sums.inject.at[split, j * STREAMS + split // parts, mine], layout.reduce(1))
            )
            return mean([term * size for term, size in zip(terms, sizes, strict=True)])

        def store_factors() -> None:
            for j, each in enumerate([] if out.inject is None else [logit(j) for j in range(STREAMS)]):
                out.inject[mine, j] = 2 * sigmoid(each)
            for stream, size in enumerate(sizes):
                out.sizes[stream, mine] = size

        lax.cond(run < rank // span, activate, store_factors)

    array = jax.ShapeDtypeStruct
    inject = None if sums.inject is None else array((tokens, STREAMS), jnp.float32)
    out_type = Factors(array((tokens, rank), jnp.bfloat16), array((STREAMS, tokens), jnp.float32), inject)
    return launch("streams_sums", body, {"tokens": tokens // TOKENS, "run": rank // span + 1}, out_type, brief=True)(
        sums
    )
