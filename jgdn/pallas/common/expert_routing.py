"""Top-k routing with softmax weights: which experts each token goes to.

Grid: (runs of 4 tokens). One warpgroup, in which a warp has a token. No shared memory and no barriers.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jgdn.jax_internals import from_registers
from jgdn.pallas.common.launching import await_inputs, launch
from jgdn.pallas.common.mosaic import inline, llvm, mgpu, pl, plgpu
from jgdn.pallas.common.prefetch import Prefetch, with_readers
from jgdn.pallas.common.registers import WARPS, f32, iota, load, spread, warp_rows
from jgdn.pallas.float_order import flip_negative

CHOICES = 32  # columns of the routing table, one for each lane of a warp


class Routes(NamedTuple):
    """A token's top k, and then the shared expert, whose number is E."""

    expert: Any  # i32[T, CHOICES]  -1 past those, and for a dead token
    weight: Any  # f32[T, CHOICES]  the weight of that expert's output
    rank: Any = None  # i32[T, CHOICES]  the token's place among that expert's, which are in no particular order
    load: Any = None  # i32[E + 1]  how many tokens each expert has
    signals: Any = None  # i32[T, CHOICES]  zeros, for the matmuls to count in. Only where there is no rank


class Tokens(NamedTuple):
    """The input of the experts' matmuls."""

    values: Any  # [T, K]
    scale: Any = None  # if they are FP8, f32[groups, T or more]


def _take_places(counters: Any, which: jax.Array) -> jax.Array:
    """Adds one to each counter that is named, atomically, and gives what it held. -1 names none."""

    def take(_: Any, counters: Any, which: Any) -> Any:
        (vector,), word = which.registers.flat, which.mlir_dtype
        code = (
            "{ .reg .pred p; .reg .b64 a; setp.ge.s32 p, $2, 0; mad.wide.s32 a, $2, 4, $1; mov.b32 $0, 0;"
            " @p atom.relaxed.gpu.add.s32 $0, [a], 1; }"
        )
        operands = [mgpu.utils.memref_ptr(counters), mgpu.utils.bitcast(vector, word)]
        held = llvm.inline_asm(word, operands, code, "=&r,l,r", has_side_effects=True)
        registers = np.full(which.registers.shape, mgpu.utils.bitcast(held, vector.type))
        return from_registers(registers, which.layout, is_signed=True)

    @jax.named_scope("atomic")
    def meaning(counters: Any, which: jax.Array) -> jax.Array:
        hits = jax.nn.one_hot(which.ravel(), counters.shape[0], dtype=jnp.int32)
        held = ((counters[...] + hits.cumsum(0) - 1) * hits).sum(1)
        counters[...] += hits.sum(0)
        return held.reshape(which.shape)

    layout = warp_rows(1)
    result = plgpu.ShapeDtypeStruct(which.shape, which.dtype, layout=layout)
    return inline(take, meaning, plgpu.RefType(), layout, result=result)(counters, which)


def choose(
    logits: jax.Array,
    x: jax.Array,
    shared_gate: jax.Array | None,
    live: jax.Array,
    top_k: int,
    prefetch: Prefetch | None = None,
    *,
    ranked: bool = True,
) -> Routes:
    """From partial logits f32[splits, T, E]. A warp takes the largest of one token's, k times over.

    Routes that are `ranked` have what `expert_sort` needs to sort the tokens.
    """
    (splits, tokens, count), shape = logits.shape, (WARPS, CHOICES)
    layout, wide = warp_rows(1), warp_rows(math.gcd(x.shape[1] // 32, 8))
    by_expert = warp_rows(math.gcd(count // 32, 4))

    def body(logits: Any, x: Any, shared_gate: Any, live: Any, counters: Any, out: Routes) -> None:
        mine = pl.ds(lax.axis_index("tokens") * WARPS, WARPS)
        gate: Any = None if shared_gate is None else load(shared_gate.at[0], wide.reduce(0))
        await_inputs()
        left = functools.reduce(lax.add, [load(logits.at[i, mine], by_expert) for i in range(splits)])
        alive = spread(load(live.at[mine], layout.reduce(1)), shape, 0, layout) != 0
        if shared_gate is not None:
            gate = spread(gate, (WARPS, x.shape[1]), 1, wide)
            gate = plgpu.layout_cast((f32(gate) * f32(load(x.at[mine], wide))).sum(1), layout.reduce(1))

        # Integers that sort as the logits do: a warp finds their maximum in one instruction.
        keys = flip_negative(lax.bitcast_convert_type(left, jnp.int32))
        number, place, lowest = iota((WARPS, count), 1, by_expert), iota(shape, 1, layout), jnp.iinfo(jnp.int32).min

        def pick(j: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            keys, experts, best = carry
            top = keys.max(1)
            expert = -jnp.where(keys == spread(top, keys.shape, 0, by_expert), -number, -count).max(1)
            return (
                jnp.where(number != spread(expert, keys.shape, 0, by_expert), keys, lowest),
                jnp.where(place == j, spread(plgpu.layout_cast(expert, layout.reduce(1)), shape, 0, layout), experts),
                jnp.where(place == j, spread(plgpu.layout_cast(top, layout.reduce(1)), shape, 0, layout), best),
            )

        _, experts, best = lax.fori_loop(0, top_k, pick, (keys, jnp.where(place != top_k, 0 * place - 1, count), place))
        best = jnp.where(place < top_k, lax.bitcast_convert_type(flip_negative(best), jnp.float32), -jnp.inf)
        odds = lax.exp(best - spread(best.max(1), shape, 0, layout))
        shared = 0 * odds if shared_gate is None else spread(1 / (1 + lax.exp(-gate)), shape, 0, layout)
        out.expert[mine] = experts = jnp.where(alive, experts, -1)
        out.weight[mine] = jnp.where(place == top_k, shared, odds / spread(odds.sum(1), shape, 0, layout))
        if ranked:
            out.rank[mine] = _take_places(counters, experts)
        else:
            out.signals[mine] = 0 * place

    numbers, weights = (jax.ShapeDtypeStruct((tokens, CHOICES), dtype) for dtype in (jnp.int32, jnp.float32))
    out_type = Routes(numbers, weights, rank=numbers) if ranked else Routes(numbers, weights, signals=numbers)
    blocks = with_readers(body, {"tokens": tokens // WARPS}, prefetch)
    kernel = launch("expert_choice", *blocks, out_type, brief=True, starts_early=True)
    counters = jax.new_ref(jnp.zeros(count + 1, jnp.int32)) if ranked else None
    routes = kernel(prefetch, logits, x, shared_gate, live.astype(jnp.int32), counters)
    return routes._replace(load=None if counters is None else jax.freeze(counters))
