"""The index's fused norm and RoPE, and its writes: a group's key to its page, and each token's inputs to its ring.

Grid: (tokens, roles): a block has the queries, the key or the ring. One warpgroup, with no shared memory: a head lies
across a warp's lanes. A long chunk overwrites the lines of the ring that its first tokens read, so with a prefill a
second launch writes the ring.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.pallas.common import launching
from jgdn.pallas.common.groups import Ref
from jgdn.pallas.common.mosaic import pl
from jgdn.pallas.common.registers import f32, lane_layout, load
from jgdn.pallas.common.rounding import fma
from jgdn.pallas.pages import IndexedPages
from jgdn.pallas.recent import Places

LANES = 32


def index_write_needs(qk: jax.Array, norms: Any, cos: jax.Array, *_: Any, **__: Any) -> dict[str, bool]:
    width, half = len(norms[0]), cos.shape[1]
    return {
        "heads of a multiple of 32, partly rotated in multiples of 64": width % LANES == half % LANES == 0
        and 2 * half < width
    }


class _Refs(NamedTuple):
    qk: Ref
    norms: tuple[Ref, Ref]
    cos: Ref
    sin: Ref
    destination: Ref
    places: Places
    layer: Ref
    queries: Ref
    index: Ref
    ring: Ref


def _vector(ref: Ref) -> jax.Array:
    return f32(load(ref, lane_layout(LANES)))


def _write_rotated(x: jax.Array, norm: jax.Array, cos: jax.Array, sin: jax.Array, out: Ref, eps: float) -> None:
    half, layout = len(cos), lane_layout(LANES)
    x = x * lax.rsqrt(lax.div((x * x).sum(), float(len(x))) + eps) * (1 + norm)
    a, b, rest = x[:half], x[half : 2 * half], x[2 * half :]
    out[...] = lax.concatenate([fma(a, cos, -b * sin, layout), fma(b, cos, a * sin, layout), rest], 0).astype(out.dtype)


def index_write(
    qk: jax.Array,
    norms: tuple[jax.Array, jax.Array],
    cos: jax.Array,
    sin: jax.Array,
    destination: jax.Array,
    places: Places,
    pages: IndexedPages,
    *,
    eps: float,
) -> tuple[jax.Array, IndexedPages]:
    (tokens, half), width, size, length = cos.shape, len(norms[0]), pages.group_size, pages.recent.shape[2]
    heads, in_page = qk.shape[1] // width - 1, pages.index.shape[2]

    def inputs_of(token: jax.Array, refs: _Refs) -> jax.Array:
        own = refs.qk.at[token, heads], refs.cos.at[token], refs.sin.at[token]
        return lax.concatenate([_vector(ref) for ref in own], 0)

    def write_queries(token: jax.Array, refs: _Refs) -> None:
        own = [_vector(refs.qk.at[token, head]) for head in range(heads)]
        norm, cos, sin = map(_vector, (refs.norms[0], refs.cos.at[token], refs.sin.at[token]))
        for head, x in enumerate(own):
            _write_rotated(x, norm, cos, sin, refs.queries.at[token, head], eps)

    def write_key(token: jax.Array, refs: _Refs) -> None:
        places, layer = refs.places, refs.layer[0]
        place, slot, position, before = (
            x[token] for x in (refs.destination, places.slot, places.position, places.before)
        )

        def earlier(distance: int) -> jax.Array:
            line = lax.rem(position - jnp.maximum(distance, before + 1) + length, length)  # none that this step writes
            stored = _vector(refs.ring.at[layer, slot, line])
            return jnp.where(distance <= before, inputs_of(jnp.maximum(token - distance, 0), refs), stored)

        @pl.when((place >= 0) & (lax.rem(place, size) == size - 1))
        def _() -> None:
            group, number = [earlier(distance) for distance in reversed(range(size))], lax.div(place, size)
            mean = (functools.reduce(lax.add, [x[:width] for x in group]) * (1 / size)).astype(refs.index.dtype)
            line = refs.index.at[layer, lax.div(number, in_page), lax.rem(number, in_page)]
            _write_rotated(f32(mean), _vector(refs.norms[1]), group[0][width:-half], group[0][-half:], line, eps)

    def write_ring(token: jax.Array, refs: _Refs) -> None:
        places, own, layer = refs.places, inputs_of(token, refs), refs.layer[0]
        line = lax.rem(places.position[token], length)
        for slot in (jnp.where(places.after[token] < length, places.slot[token], -1), places.snapshot[token]):
            pl.when(slot >= 0)(functools.partial(jax.ref.set, refs.ring, (layer, slot, line), own))

    def launch(name: str, *roles: Callable[[jax.Array, _Refs], None]) -> None:
        def body(refs: _Refs) -> None:
            token = lax.axis_index("token")
            lax.switch(lax.axis_index("role"), [functools.partial(role, token, refs) for role in roles])

        launching.kernel(
            body,
            brief=True,
            grid=(tokens, len(roles)),
            grid_names=("token", "role"),
            kernel_name=name,
            compiler_params=launching.explicit_params(),
        )(_Refs(by_head, norms, cos, sin, destination, places, pages.layer, *written))

    by_head = qk.reshape(tokens, heads + 1, width)
    written = [jax.new_ref(x) for x in (lax.empty((tokens, heads, width), qk.dtype), pages.index, pages.recent)]
    if places.only_decodes:
        launch("index_write", write_queries, write_key, write_ring)
    else:
        launch("index_write", write_queries, write_key)
        launch("index_remember", write_ring)
    queries, index, ring = map(jax.freeze, written)
    return queries, pages.replace(index=index, recent=ring)
