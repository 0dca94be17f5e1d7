"""The linear layers: which matmul kernel and tiling each op takes."""

from typing import Any

import jax

from jgdn.common.sizes import GROUP
from jgdn.pallas.activation import Activation
from jgdn.pallas.common.groups import activation_needs, with_fp8
from jgdn.pallas.common.tilings import MEMORY_BOUND
from jgdn.pallas.grouped import Grouped
from jgdn.pallas.hopper import tilings
from jgdn.pallas.hopper.matmul import float32_matmul, gate, gated_matmul, matmul, matmuls
from jgdn.pallas.hopper.pipeline import ROWS, Operands
from jgdn.pallas.weights import BlockFP8, Dense, Weight


def matmul_needs(a: Activation, w: Weight, *_: Any, parts: int = 1) -> dict[str, bool]:
    needs = activation_needs(a) | {f"whole tiles of {GROUP} weight rows": w.shape[0] % (parts * GROUP) == 0}
    if isinstance(w, Grouped):
        is_quicker = a.shape[0] > MEMORY_BOUND or tilings.scales_sums(w, a.shape[0])
        return needs | {f"more than {MEMORY_BOUND} tokens for these grouped weights": is_quicker}
    return needs | {f"at most {tilings.FEW} tokens for dense weights": w.takes_fp8 or a.shape[0] <= tilings.FEW}


def swiglu_needs(a: Activation, gate_up: Weight, *, fp8: bool) -> dict[str, bool]:
    return matmul_needs(a, gate_up, parts=2)


def operands(a: Activation, w: Weight) -> Operands:
    if isinstance(w, Dense):
        return Operands(w.w, a.dense(), length=a.length)
    if isinstance(w, Grouped):
        return Operands(w, w.in_stored_order(a.dense()), length=a.length)
    assert isinstance(w, BlockFP8)
    rounded = with_fp8(a)
    return Operands(w.w, rounded.fp8, w.scale, rounded.scale, length=a.length)


def linear(a: Activation, w: Weight) -> jax.Array:
    source = operands(a, w)
    return matmul(source, tilings.for_matmul(source))[0]


def output_projection(a: Activation, w: Weight) -> jax.Array:
    source = operands(a, w)
    return matmul(source, tilings.for_matmul(source, may_split=True))


def delta_projection(a: Activation, qkvz: Weight, ba: Dense) -> tuple[jax.Array, jax.Array]:
    """Both matmuls share a launch if there is room."""
    source, side = operands(a, qkvz), operands(a, ba)
    tiling = tilings.for_matmul(source)
    side_tiling = tilings.for_side(side, tiling)
    if side_tiling is None or ba.shape[0] % (16 if ba.shape[0] < ROWS else 8):
        return matmul(source, tiling)[0], a.dense() @ ba.w.T
    main, small = matmul(source, tiling, side, side_tiling)
    return main[0], small[0]


def shrink_needs(a: Activation, bases: Any, factors: Any, *, split: bool) -> dict[str, bool]:
    needs = matmul_needs(a, bases[0])
    needs["small weights of whole tiles"] = all(w.shape[0] % (16 if w.shape[0] < ROWS else 8) == 0 for w in bases[1:])
    if not all(needs.values()):
        return needs
    x = jax.ShapeDtypeStruct(a.shape, a.dtype)

    def shapes(weights: Any) -> list[Operands]:
        return [Operands(w if isinstance(w, Grouped) else w.w, x, getattr(w, "scale", None)) for w in weights]

    return {"room beside the large matmul": tilings.with_factors(shapes(bases), shapes(factors), split) is not None}


def lora_shrink(a: Activation, bases: tuple[Weight, ...], factors: tuple[Dense, ...], *, split: bool) -> Any:
    """The A matrices are further blocks of the base's launch."""
    sources = tuple(operands(a, w) for w in (*bases, *factors))
    outputs = matmuls(sources, tilings.with_factors(sources[: len(bases)], sources[len(bases) :], split))
    return tuple(outputs[: len(bases)]), tuple(outputs[len(bases) :])


def head_logits_needs(hidden: jax.Array, head: Weight) -> dict[str, bool]:
    return matmul_needs(Activation(hidden), head) | {"grouped weights": isinstance(head, Grouped)}


def head_logits(hidden: jax.Array, head: Weight) -> jax.Array:
    source = operands(Activation(hidden), head)
    return float32_matmul(source, tilings.for_matmul(source))


def swiglu(a: Activation, gate_up: Weight, *, fp8: bool) -> Activation:
    source = operands(a, gate_up)
    if tiling := tilings.for_gate_apart(source):
        return gate(matmul(source, tiling), fp8)
    return gated_matmul(source, tilings.for_gated_matmul(source, fp8 is True, may_split=True), fp8)
