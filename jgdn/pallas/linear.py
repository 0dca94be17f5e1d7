"""Matrix products y = x Wᵀ, with W in a float type or in FP8 with one scale for each 128 × 128 block."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgdn.model.config import ModelConfig
from jgdn.pallas import tilings
from jgdn.pallas.activation import FP8, Activation, widened, with_fp8
from jgdn.pallas.matmul import ROWS, Operands
from jgdn.pallas.products import gated_product, product
from jgdn.pallas.sizes import GROUP

Linear = dict[str, jax.Array]  # w [N, K]; if it is FP8, also scale f32[N / GROUP, K / GROUP]


def dequantize(weight: Linear, dtype: jax.typing.DTypeLike) -> jax.Array:
    w = weight["w"]
    if "scale" not in weight:
        return w.astype(dtype)
    scale = jnp.repeat(jnp.repeat(weight["scale"], GROUP, axis=-2), GROUP, axis=-1)
    return (w.astype(jnp.float32) * scale[..., : w.shape[-2], : w.shape[-1]]).astype(dtype)


def _product(x: jax.Array, w: jax.Array, dtype: jax.typing.DTypeLike) -> jax.Array:
    precision = "highest" if x.dtype == jnp.float32 else None
    return jnp.einsum("tk,nk->tn", x, w, precision=precision, preferred_element_type=dtype)


def linear_reference(a: Activation, w: Linear) -> jax.Array:
    return _product(a.values, dequantize(w, a.values.dtype), a.values.dtype)


def output_projection_reference(a: Activation, w: Linear) -> jax.Array:
    """Partial sums [S, T, N] of the product, for `add_norm` to finish."""
    return linear_reference(a, w)[None]


def delta_projection_reference(a: Activation, qkvz: Linear, ba: jax.Array) -> tuple[jax.Array, jax.Array]:
    return linear_reference(a, qkvz), linear_reference(a, {"w": ba})


def swiglu_reference(a: Activation, gate_up: Linear, *, quantize: bool) -> Activation:
    gate, up = jnp.split(linear_reference(a, gate_up).astype(jnp.float32), 2, axis=-1)
    return Activation((jax.nn.silu(gate) * up).astype(a.values.dtype))


def _is_for_xla(a: Activation, w: Linear, parts: int = 1) -> bool:
    """cuBLAS is the better at bf16 with many tokens, and takes any shape."""
    rows, width = w["w"].shape
    ragged = rows % (parts * GROUP) or width % GROUP
    if "scale" in w and ragged:
        raise ValueError(f"FP8 weights must come in whole blocks of {GROUP} × {GROUP}, not {rows // parts} × {width}")
    return "scale" not in w and bool(ragged or len(a.values) > tilings.FEW)


def _operands(a: Activation, w: Linear) -> Operands:
    if "scale" not in w:
        return Operands(w["w"], a.values)
    a = with_fp8(a)
    return Operands(w["w"], a.fp8, w["scale"], a.scale)


def linear_kernel(a: Activation, w: Linear) -> jax.Array:
    if _is_for_xla(a, w):
        return linear_reference(a, w)
    source = _operands(a, w)
    return product(source, tilings.for_product(source))[0]


def output_projection_kernel(a: Activation, w: Linear) -> jax.Array:
    if _is_for_xla(a, w):
        return output_projection_reference(a, w)
    source = _operands(a, w)
    return product(source, tilings.for_product(source, may_split=True))


def delta_projection_kernel(a: Activation, qkvz: Linear, ba: jax.Array) -> tuple[jax.Array, jax.Array]:
    """With few tokens both products share a launch."""
    if _is_for_xla(a, qkvz) or len(a.values) > tilings.FEW or len(ba) < ROWS or len(ba) % 8:
        return linear_kernel(a, qkvz), linear_reference(a, {"w": ba})
    source, side = _operands(a, qkvz), Operands(ba, a.values)
    main, small = product(source, tilings.for_product(source), side, tilings.for_side(side))
    return main[0], small[0]


def swiglu_kernel(a: Activation, gate_up: Linear, *, quantize: bool) -> Activation:
    if _is_for_xla(a, gate_up, parts=2):
        return swiglu_reference(a, gate_up, quantize=quantize)
    source = _operands(a, gate_up)
    return gated_product(source, tilings.for_gated_product(source, quantize), quantize)


def _case(config: ModelConfig) -> tuple[Activation, Linear]:
    random, width = np.random.default_rng(0), min(config.hidden_size, 4 * GROUP)
    w = jnp.asarray(random.normal(size=(2 * GROUP, width)).astype(FP8))
    scale = jnp.asarray(random.uniform(0.02, 0.08, size=(2, -(-width // GROUP))), jnp.float32)
    return Activation(jnp.asarray(random.normal(size=(16, width)), jnp.bfloat16)), {"w": w, "scale": scale}


def linear_check(config: ModelConfig, op: Callable[..., Any]) -> tuple[Any, Any]:
    return op(*_case(config)), linear_reference(*_case(config))


def output_projection_check(config: ModelConfig, op: Callable[..., Any]) -> tuple[Any, Any]:
    return op(*_case(config)).sum(0), linear_reference(*_case(config))


def delta_projection_check(config: ModelConfig, op: Callable[..., Any]) -> tuple[Any, Any]:
    a, w = _case(config)
    ba = dequantize(w, jnp.bfloat16)[: 2 * config.linear_num_value_heads]
    return op(a, w, ba), delta_projection_reference(a, w, ba)


def swiglu_check(config: ModelConfig, op: Callable[..., Any]) -> tuple[Any, Any]:
    got, want = (widened(f(*_case(config), quantize=True)) for f in (op, swiglu_reference))
    return got, want
