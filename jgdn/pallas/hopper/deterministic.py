"""Batch-invariant matmuls, attention and experts. Only the size of a tile depends on the number of tokens."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jgdn.common.sizes import GROUP
from jgdn.pallas.activation import Activation
from jgdn.pallas.common import expert_routing, near_keys
from jgdn.pallas.common.groups import activation_needs
from jgdn.pallas.hopper import PROCESSORS, tilings
from jgdn.pallas.hopper.attention_decode import attend_splits
from jgdn.pallas.hopper.attention_prefill import far_prefill
from jgdn.pallas.hopper.experts import experts_needs as usual_experts_needs
from jgdn.pallas.hopper.experts import is_mixed, sorted_experts
from jgdn.pallas.hopper.linear import operands
from jgdn.pallas.hopper.matmul import float32_matmul, gated_matmul, matmul
from jgdn.pallas.hopper.router import partial_logits
from jgdn.pallas.pages import Pages
from jgdn.pallas.rows import DecodeRows, PrefillRows
from jgdn.pallas.weights import BlockFP8, Dense, Experts, Weight


def matmul_needs(a: Activation, w: Weight, *_: Any, parts: int = 1, **__: Any) -> dict[str, bool]:
    return activation_needs(a) | {
        f"whole tiles of {GROUP} weight rows": w.shape[0] % (parts * GROUP) == 0,
        "block FP8 or dense weights": isinstance(w, BlockFP8 | Dense),
    }


def output_projection(a: Activation, w: Weight) -> jax.Array:
    source = operands(a, w)
    return matmul(source, tilings.with_fixed_split(source))


def delta_projection(a: Activation, qkvz: Weight, ba: Dense) -> tuple[jax.Array, jax.Array]:
    rows = ba.shape[0]
    if missing := -rows % 16:
        ba = Dense(jnp.pad(ba.w, ((0, missing), (0, 0))))
    source, side = operands(a, qkvz), operands(a, ba)
    tiling, padded = tilings.for_matmul(source), partial(replace, computed_weights=missing > 0)
    if side_tiling := tilings.for_side(side, tiling):
        main, small = matmul(source, tiling, side, padded(side_tiling))
    else:
        main, small = matmul(source, tiling), matmul(side, padded(tilings.for_small(side)))
    return main[0], small[0, :, :rows]


def swiglu(a: Activation, gate_up: Weight, *, fp8: bool) -> Activation:
    source = operands(a, gate_up)
    return gated_matmul(source, tilings.gated_with_fixed_split(source, fp8 is True), fp8)


def head_logits_needs(hidden: jax.Array, head: Weight) -> dict[str, bool]:
    return matmul_needs(Activation(hidden), head) | {"dense weights": isinstance(head, Dense)}


def head_logits(hidden: jax.Array, head: Weight) -> jax.Array:
    source = operands(Activation(hidden), head)
    return float32_matmul(source, tilings.for_float32(source))


def attention_decode(q: jax.Array, pages: Pages, tables: jax.Array, rows: DecodeRows) -> jax.Array:
    return near_keys.attention_decode(attend_splits, PROCESSORS, q, pages, tables, rows)


def attention_prefill(q: jax.Array, pages: Pages, tables: jax.Array, rows: PrefillRows, out: jax.Array) -> jax.Array:
    return near_keys.finish_prefill(q, pages, tables, rows, far_prefill(q, pages, tables, rows), out)


def experts_needs(a: Activation, moe: Experts, live: jax.Array, *, top_k: int) -> dict[str, bool]:
    return usual_experts_needs(a, moe, live, top_k=top_k) | {"a shared expert of the others' format": not is_mixed(moe)}


def experts(a: Activation, moe: Experts, live: jax.Array, *, top_k: int) -> jax.Array:
    x = a.dense()
    logits = partial_logits(x, moe.router)
    return sorted_experts(a, moe, expert_routing.choose(logits, x, moe.shared_gate, live, top_k), top_k)
