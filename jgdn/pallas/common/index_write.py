"""The index's fused norm and RoPE, and its writes: a group's key to its page, and each token's inputs to its ring.

Grid: (tokens, query heads and the key). One warpgroup, with no shared memory: a head lies across a warp's lanes. A long
chunk overwrites the lines of the ring that its first tokens read, so with a prefill a second launch writes the ring:
grid (tokens). Otherwise one more block of each token does.
"""

import functools
from typing import Any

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


def _vector(ref: Ref) -> jax.Array:
    return f32(load(ref, lane_layout(LANES)))


def _write_rotated(x: jax.Array, norm: Ref, cos: jax.Array, sin: jax.Array, out: Ref, eps: float) -> None:
    half, layout = len(cos), lane_layout(LANES)
    x = x * lax.rsqrt(lax.div((x * x).sum(), float(len(x))) + eps) * (1 + _vector(norm))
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

    def inputs_of(token: jax.Array, qk: Ref, cos: Ref, sin: Ref) -> jax.Array:
        return lax.concatenate([_vector(ref) for ref in (qk.at[token, heads], cos.at[token], sin.at[token])], 0)

    def rotate(
        inputs: Any, places: Places, layer: Ref, ring: Ref, norms: Any, destination: Ref, index: Ref, out: Ref
    ) -> None:
        token, head = lax.axis_index("token"), lax.axis_index("head")

        def query() -> None:
            qk, cos, sin = (ref.at[token] for ref in inputs)
            _write_rotated(_vector(qk.at[head]), norms[0], _vector(cos), _vector(sin), out.at[token, head], eps)

        def key() -> None:
            place, slot, position, before = (
                x[token] for x in (destination, places.slot, places.position, places.before)
            )
            own_layer = layer[0]

            def earlier(distance: int) -> jax.Array:
                stored = _vector(
                    ring.at[own_layer, slot, lax.rem(position - jnp.maximum(distance, before + 1) + length, length)]
                )
                return jnp.where(distance <= before, inputs_of(jnp.maximum(token - distance, 0), *inputs), stored)

            @pl.when((place >= 0) & (lax.rem(place, size) == size - 1))
            def _() -> None:
                group, number = [earlier(distance) for distance in reversed(range(size))], lax.div(place, size)
                mean = (functools.reduce(lax.add, [x[:width] for x in group]) * (1 / size)).astype(index.dtype)
                line = index.at[own_layer, lax.div(number, in_page), lax.rem(number, in_page)]
                _write_rotated(f32(mean), norms[1], group[0][width:-half], group[0][-half:], line, eps)

        roles: list[Any] = [query, key, functools.partial(remember, inputs, places, layer, ring)]
        lax.switch(jnp.maximum(head - heads + 1, 0), roles[: 2 + places.only_decodes])

    def remember(inputs: Any, places: Places, layer: Ref, ring: Ref) -> None:
        token = lax.axis_index("token")
        own, line = inputs_of(token, *inputs), (layer[0], lax.rem(places.position[token], length))
        for slot in (jnp.where(places.after[token] < length, places.slot[token], -1), places.snapshot[token]):
            pl.when(slot >= 0)(functools.partial(jax.ref.set, ring, (line[0], slot, line[1]), own))

    index, ring = jax.new_ref(pages.index), jax.new_ref(pages.recent)
    shared = (qk.reshape(tokens, heads + 1, width), cos, sin), places, pages.layer, ring
    out_type = jax.ShapeDtypeStruct((tokens, heads, width), qk.dtype)
    grid = {"token": tokens, "head": heads + 1 + places.only_decodes}
    queries = launching.launch("index_write", rotate, grid, out_type, brief=True)(*shared, norms, destination, index)
    if not places.only_decodes:
        launching.kernel(
            remember,
            brief=True,
            grid=(tokens,),
            grid_names=("token",),
            kernel_name="index_remember",
            compiler_params=launching.explicit_params(),
        )(*shared)
    return queries, pages.replace(index=jax.freeze(index), recent=jax.freeze(ring))
