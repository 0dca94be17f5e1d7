"""The ops that make a matmul's input: residual add with RMSNorm, and the two mixers' output gates."""

from typing import Any

import jax
import jax.numpy as jnp

from jgdn.common.sizes import BLOCK
from jgdn.pallas.activation import Activation
from jgdn.pallas.common import norm as common
from jgdn.pallas.common.groups import token_tile
from jgdn.pallas.noise import Noise
from jgdn.pallas.op import ROUNDED, Example, Op, on_every_card, random_like

GATES = {"silu": jax.nn.silu, "sigmoid": jax.nn.sigmoid}  # of the delta rule's output


def normalize(x: jax.Array, eps: float) -> jax.Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)


def add_norm_reference(
    x: jax.Array, residual: jax.Array, weight: jax.Array, *, eps: float, fp8: bool, values: bool = True
) -> tuple[Activation, jax.Array]:
    """Without `values`, only FP8 matmuls will read the result, so a kernel that gives FP8 need give nothing else."""
    total = (x.reshape(-1, *residual.shape).sum(0, dtype=jnp.float32) + residual).astype(residual.dtype)
    return Activation((normalize(total, eps) * (1 + weight)).astype(total.dtype)), total


def gate_heads(o: jax.Array, qkvz: jax.Array, weight: jax.Array, eps: float, gate: str = "silu") -> jax.Array:
    """norm(o) * gate(z), the norm taken over each head."""
    z = qkvz[:, -o.shape[1] :].astype(jnp.float32)
    normed = normalize(o.reshape(len(o), -1, len(weight)), eps) * weight
    return (normed.reshape(o.shape) * GATES[gate](z)).astype(o.dtype)


def gated_norm_reference(
    o: jax.Array,
    qkvz: jax.Array,
    weight: jax.Array,
    owner: jax.Array,
    out: Activation,
    *,
    eps: float,
    gate: str = "silu",
) -> Activation:
    """`out`, with the gated heads in the blocks that a prefill row owns."""
    owned = jnp.repeat(owner >= 0, BLOCK)[: len(o), None]
    return Activation(jnp.where(owned, gate_heads(o, qkvz, weight, eps, gate), out.dense()))


def gated_heads_reference(
    o: jax.Array, qkvz: jax.Array, weight: jax.Array, *, eps: float, fp8: bool, gate: str = "silu"
) -> Activation:
    """The same for every token."""
    return Activation(gate_heads(o, qkvz, weight, eps, gate))


def gated_output_reference(o: jax.Array, qkv: jax.Array, *, head_dim: int, fp8: bool) -> Activation:
    gate = qkv[:, : 2 * o.shape[1]].reshape(len(o), -1, 2, head_dim)[:, :, 1].reshape(o.shape)
    return Activation((o * jax.nn.sigmoid(gate.astype(jnp.float32))).astype(o.dtype))


def _gated_norm_example(noise: Noise, o: Any, qkvz: Any, weight: Any, owner: Any, out: Activation) -> Example:
    owner = 1 - jnp.arange(owner.shape[0]) % 3
    return Example((*random_like(noise, o, qkvz, weight), owner, out.random(noise)))


def _gate_variant(o: Any, gates: Any, *_: Any) -> tuple[int, ...]:
    """The number of tokens changes only the tile and the grid."""
    return o.shape[1], gates.shape[1], token_tile(o.shape)


add_norm = Op(
    "add_norm",
    add_norm_reference,
    on_every_card(common.add_norm, common.add_norm_needs),
    ROUNDED,
    variant=lambda x, *_: (x.shape[::2], x.dtype),  # each token has a block of its own
)
gated_norm = Op(
    "gated_norm",
    gated_norm_reference,
    on_every_card(common.gated_norm, common.gated_norm_needs),
    ROUNDED,
    _gated_norm_example,
    _gate_variant,
)
gated_heads = Op(
    "gated_heads",
    gated_heads_reference,
    on_every_card(common.gated_heads, common.gated_norm_needs),
    ROUNDED,
    variant=_gate_variant,
)
gated_output = Op(
    "gated_output",
    gated_output_reference,
    on_every_card(common.gated_output, common.gated_output_needs),
    ROUNDED,
    variant=_gate_variant,
)
