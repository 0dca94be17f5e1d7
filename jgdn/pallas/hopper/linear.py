"""The dense products: which kernel and tiling each op takes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jgdn.pallas.activation import Activation
from jgdn.pallas.grouped import Grouped
from jgdn.pallas.hopper import tilings
from jgdn.pallas.hopper.groups import Ref, activation_needs, load_groups, map_groups, sigmoid, with_fp8
from jgdn.pallas.hopper.matmul import ROWS, Operands
from jgdn.pallas.hopper.mosaic import pl
from jgdn.pallas.hopper.products import float32_product, gated_product, product
from jgdn.pallas.portable import matmul as portable
from jgdn.pallas.sizes import GROUP
from jgdn.pallas.weights import BlockFP8, Dense, Weight


def product_needs(a: Activation, w: Weight, *_: Any, parts: int = 1) -> dict[str, bool]:
    needs = activation_needs(a) | {f"whole tiles of {GROUP} weight rows": w.shape[0] % (parts * GROUP) == 0}
    if isinstance(w, Grouped):
        return needs | {f"more than {portable.FEW} tokens for grouped weights": a.shape[0] > portable.FEW}
    return needs | {f"at most {tilings.FEW} tokens for dense weights": w.takes_fp8 or a.shape[0] <= tilings.FEW}


def swiglu_needs(a: Activation, gate_up: Weight, *, fp8: bool) -> dict[str, bool]:
    return product_needs(a, gate_up, parts=2)


def operands(a: Activation, w: Weight) -> Operands:
    if isinstance(w, Dense):
        return Operands(w.w, a.dense())
    if isinstance(w, Grouped):
        return Operands(w, w.in_stored_order(a.dense()))
    assert isinstance(w, BlockFP8)
    a = with_fp8(a)
    return Operands(w.w, a.fp8, w.scale, a.scale)


def linear(a: Activation, w: Weight) -> jax.Array:
    source = operands(a, w)
    return product(source, tilings.for_product(source))[0]


def output_projection(a: Activation, w: Weight) -> jax.Array:
    source = operands(a, w)
    return product(source, tilings.for_product(source, may_split=True))


def delta_projection(a: Activation, qkvz: Weight, ba: Dense) -> tuple[jax.Array, jax.Array]:
    """Both products share a launch if there is room."""
    source, side = operands(a, qkvz), operands(a, ba)
    tiling = tilings.for_product(source)
    side_tiling = tilings.for_side(side, tiling)
    if side_tiling is None or ba.shape[0] % (16 if ba.shape[0] < ROWS else 8):
        return product(source, tiling)[0], a.dense() @ ba.w.T
    main, small = product(source, tiling, side, side_tiling)
    return main[0], small[0]


def head_logits_needs(hidden: jax.Array, head: Weight) -> dict[str, bool]:
    return product_needs(Activation(hidden), head) | {"grouped weights": isinstance(head, Grouped)}


def head_logits(hidden: jax.Array, head: Weight) -> jax.Array:
    source = operands(Activation(hidden), head)
    return float32_product(source, tilings.for_product(source))


def _gate(gate_up: jax.Array, fp8: bool) -> Activation:
    """From partial sums [shares, T, 2 N]."""
    shares, count, width = *gate_up.shape[:2], gate_up.shape[2] // 2

    def compute(tokens: Any, group: jax.Array, both: Ref) -> jax.Array:
        gate, up = (
            functools.reduce(jnp.add, (load_groups(both.at[share, tokens, columns]) for share in range(shares)))
            for columns in (pl.ds(start + group * GROUP, GROUP) for start in (0, width))
        )
        return gate * sigmoid(gate) * up

    return map_groups(compute, gate_up, shape=(count, width), fp8=fp8, name="gate")


def swiglu(a: Activation, gate_up: Weight, *, fp8: bool) -> Activation:
    source = operands(a, gate_up)
    if tiling := tilings.for_gate_apart(source):
        return _gate(product(source, tiling), fp8)
    return gated_product(source, tilings.for_gated_product(source, fp8), fp8)
