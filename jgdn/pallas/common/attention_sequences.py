"""FlashAttention-2 over packed documents, forward and backward. Token t sees the keys from `first[t]` to t.

Grid: (tiles of 64 tokens, query heads), the longest first. One warpgroup holds a tile, and streams the tokens that it
is paired with, so a document costs only its own square. Shared memory: one or two held tiles, and one stage of each
of two streams, with a barrier for each.

A head of 256 leaves registers for one accumulator, so each gradient is a launch that computes the weights P again:

    dS = P ∘ (dO Vᵀ − rowsum(dO ∘ O))        dQ = dS K        dK = dSᵀ Q        dV = Pᵀ dO

Nothing is added atomically, so the gradients are the same in every run.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgdn.pallas.common import launching, mma
from jgdn.pallas.common.flash import HEAD, SCORE_SCALE, TILE, Softmax
from jgdn.pallas.common.instructions import Instructions, Stream, in_turns
from jgdn.pallas.common.launching import compiler_params
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import iota, load, per_row, spread, swizzled

FORWARD_STEP, BACKWARD_STEP = 64, 32  # tokens of a stream at a time. Either pass then takes 96 KiB


class Tokens(NamedTuple):
    q: Any  # bf16[T, Hkv * G * HEAD]
    k: Any  # bf16[T, Hkv * HEAD]
    v: Any
    first: Any  # i32[T]  never falls


class Upstream(NamedTuple):
    d_out: Any  # like q
    mass: Any  # f32[Hkv * G, T]  the log2 of each softmax's denominator
    along: Any  # f32[Hkv * G, T]  rowsum(dO ∘ O)


def _lines(ref: Any, start: Any, count: int, heads: int) -> Any:
    """So many tokens of this block's query head, or of its KV head."""
    head = lax.div(lax.axis_index("head"), heads * HEAD // ref.shape[1])
    return ref.at[pl.ds(start, count), pl.ds(head * HEAD, HEAD)]


class _Shared(NamedTuple):
    held: Sequence[Any]
    streamed: Sequence[Any]
    loaded: Any
    arrived: Sequence[Any]

    @classmethod
    def scratch(cls, held: int, step: int) -> "_Shared":
        """`wgmma` sums over whole rows of a swizzle, so those are as long as a step."""
        tile, lines = (swizzled((tokens, HEAD), row_bytes=2 * step) for tokens in (TILE, step))
        return cls([tile] * held, [lines] * 2, plgpu.Barrier(num_arrivals=held), [plgpu.Barrier(num_barriers=1)] * 2)

    def walk(
        self, use: Instructions, heads: int, start: Any, held: Sequence[Any], streamed: Sequence[Any],
        span: tuple[Any, Any], visit: Callable[[Any, Callable[[], None], Any], Any], carry: Any,
    ) -> Any:  # fmt: skip
        """Holds the tiles at `start`, and folds `visit(token, turn, carry)` over the steps that cover the span."""
        size = self.streamed[0].shape[0]
        first, end = lax.div(span[0], size), lax.div(span[1] + size - 1, size)
        for source, target in zip(held, self.held, strict=True):
            use.fetch(_lines(source, start, TILE, heads), target, self.loaded)

        def stream(i: int) -> Stream:
            def copies(step: Any, _: Any) -> list[Any]:
                return [(_lines(streamed[i], (first + step) * size, size, heads), self.streamed[i])]

            return Stream(copies, self.arrived[i])

        def one(step: Array, _: Any, turn: Callable[[], None], carry: Any) -> Any:
            return visit((first + step) * size, turn, carry)

        use.wait(self.loaded)
        return in_turns(use, end - first, (stream(0), stream(1)), one, carry)


def _launch(name: str, body: Callable[..., None], q: Array, out_type: Any, shared: _Shared) -> Callable[..., Any]:
    return launching.kernel(
        body,
        out_type=out_type,
        scratch_types=(shared,),
        grid=(len(q) // TILE, q.shape[1] // HEAD),
        grid_names=("tile", "head"),
        kernel_name=name,
        compiler_params=compiler_params(reduction_scratch_bytes=0),
    )


def attend(tokens: Tokens, use: Instructions) -> tuple[Array, Array]:
    """The output, like q, and the `mass`."""
    length, heads = len(tokens.q), tokens.q.shape[1] // HEAD

    def body(tokens: Tokens, out: Any, mass: Any, shared: _Shared) -> None:
        start, result = length - (lax.axis_index("tile") + 1) * TILE, plgpu.Layout.WGMMA
        (q,), (k, v) = shared.held, shared.streamed
        first = load(tokens.first.at[pl.ds(start, TILE)], result.reduce(1))

        def add_keys(at: Array, turn: Callable[[], None], state: Softmax) -> Softmax:
            scores = use.times(q, k, b_transposed=True)
            turn()
            scores = jnp.where(iota(scores.shape, 1, result) >= per_row(first - at, FORWARD_STEP), scores, -jnp.inf)
            state, weights = state.weigh(scores, start - at, 1)
            return state._replace(weighted=use.plus(state.weighted, weights, v))

        span = tokens.first[start], start + TILE
        state = shared.walk(use, heads, start, [tokens.q], [tokens.k, tokens.v], span, add_keys, Softmax.empty())
        _lines(out, start, TILE, heads)[...] = state.output()
        mass[lax.axis_index("head"), pl.ds(start, TILE)] = state.mass()

    out_type = jax.ShapeDtypeStruct(tokens.q.shape, tokens.q.dtype), jax.ShapeDtypeStruct((heads, length), jnp.float32)
    return _launch("attention_sequences", body, tokens.q, out_type, _Shared.scratch(1, FORWARD_STEP))(tokens)


def gradient(of: str, tokens: Tokens, upstream: Upstream, use: Instructions) -> Array:
    """That of "q", "k" or "v". It is like q: each query head gives its own part of its KV head's."""
    length, heads, shape = len(tokens.q), tokens.q.shape[1] // HEAD, (TILE, BACKWARD_STEP)
    query_axis = int(of != "q")  # of the scores, whose rows are the held tokens

    def body(tokens: Tokens, upstream: Upstream, ends: Any, out: Any, shared: _Shared) -> None:
        tile, head, result = lax.axis_index("tile"), lax.axis_index("head"), plgpu.Layout.WGMMA
        start = length - (tile + 1) * TILE if of == "q" else tile * TILE

        def of_queries(at: Array) -> list[Array]:
            vectors = tokens.first, upstream.mass.at[head], upstream.along.at[head]
            return [load(x.at[pl.ds(at, shape[query_axis])], result.reduce(1 - query_axis)) for x in vectors]

        def add(at: Array, turn: Callable[[], None], total: Array) -> Array:
            queries = own or of_queries(at)
            products = use.times(shared.held[-1], shared.streamed[0], b_transposed=True)
            turn()
            scores = products if of == "v" else use.times(shared.held[0], shared.streamed[1], b_transposed=True)
            first, mass, along = (spread(x, shape, query_axis, result) for x in queries)
            row, column = iota(shape, 0, result) + start, iota(shape, 1, result) + at
            query, key = (row, column) if of == "q" else (column, row)
            weights = jnp.exp2(scores * SCORE_SCALE - mass)
            if of != "v":
                weights *= (products - along) * HEAD**-0.5
            weights = jnp.where((first <= key) & (key <= query), weights, 0.0)
            return use.plus(total, weights.astype(jnp.bfloat16), shared.streamed[1])

        (q, k, v, _), d_out = tokens, upstream.d_out
        held, streamed = {"q": ([q, d_out], [v, k]), "k": ([k, v], [d_out, q]), "v": ([k], [q, d_out])}[of]
        own, span = (of_queries(start), (tokens.first[start], start + TILE)) if of == "q" else ([], (start, ends[tile]))
        total = shared.walk(use, heads, start, held, streamed, span, add, mma.zeros(TILE, HEAD))
        _lines(out, start, TILE, heads)[...] = total.astype(out.dtype)

    # Where the queries that see each tile of keys end.
    ends = (tokens.first[::BACKWARD_STEP] < jnp.arange(TILE, length + 1, TILE)[:, None]).sum(axis=1) * BACKWARD_STEP
    out_type, shared = jax.ShapeDtypeStruct(tokens.q.shape, tokens.q.dtype), _Shared.scratch(1 + (of != "v"), shape[1])
    return _launch(f"attention_gradient_{of}", body, tokens.q, out_type, shared)(tokens, upstream, ends)
