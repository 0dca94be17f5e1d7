"""Fused residual add and RMSNorm, and the two mixers' output gates, which are elementwise kernels of `groups`.

The norm's grid: (tokens). Each warpgroup takes some groups of the token's columns and puts their sums of squares in
shared memory; after one barrier, all read the total.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jgdn.common.sizes import GROUP
from jgdn.pallas.activation import Activation
from jgdn.pallas.cards import is_portable
from jgdn.pallas.common import launching
from jgdn.pallas.common.groups import (
    Ref,
    activation_needs,
    activation_type,
    group_layout,
    load_groups,
    map_groups,
    map_owned_groups,
    round_groups,
    sigmoid,
    times_gate,
)
from jgdn.pallas.common.launching import compiler_params
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import lane_layout, spread
from jgdn.pallas.weights import FP8


def add_norm_needs(x: jax.Array, residual: jax.Array, weight: jax.Array, **_: Any) -> dict[str, bool]:
    return activation_needs(residual) | {f"more than {GROUP} columns": len(weight) > GROUP}


def add_norm(
    x: jax.Array, residual: jax.Array, weight: jax.Array, *, eps: float, fp8: bool, values: bool = True
) -> tuple[Activation, jax.Array]:
    """A block for each token, whose row it sees as [groups, GROUP]."""
    (tokens, width), fp8 = residual.shape, fp8 and not is_portable()
    out_type = activation_type(tokens, width, values=values or not fp8, fp8=fp8)
    shape = (tokens, width // GROUP, GROUP)
    rows = math.gcd(width // GROUP, 8)
    if rows == 1 or width // GROUP > 5 * rows:
        rows = width // GROUP

    def body(x: Ref, residual: Ref, weight: Ref, out: Activation, total_out: Ref, squares: Ref, summed: Ref) -> None:
        token, mine = jax.lax.axis_index("token"), pl.ds(jax.lax.axis_index("warpgroup") * rows, rows)
        gain = load_groups(weight.at[mine])
        launching.await_inputs()
        terms = [load_groups(x.at[k_split, token, mine]) for k_split in range(x.shape[0])]
        total = sum(terms, load_groups(residual.at[token, mine])).astype(jnp.bfloat16)
        wide = total.astype(jnp.float32)
        squares[mine] = (wide * wide).sum(axis=1)
        plgpu.barrier_arrive(summed)
        total_out[token, mine] = total
        plgpu.barrier_wait(summed)
        mean = plgpu.load(squares, layout=lane_layout(shape[1]), optimized=False).sum() * (1 / width)
        normed = wide * (1 + gain) * jax.lax.rsqrt(mean + eps)
        if out.values is not None:
            out.values[token, mine] = normed.astype(jnp.bfloat16)
        if fp8:
            out.fp8[token, mine], out.scale[mine, token] = round_groups(normed)

    total_type = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    grouped = out_type.replace(values=out_type.values and total_type, fp8=out_type.fp8 and total_type.update(dtype=FP8))
    out, total = launching.kernel(
        body,
        brief=True,
        starts_early=True,
        out_type=(grouped, total_type),
        scratch_types=(plgpu.SMEM(shape[1:2], jnp.float32), plgpu.Barrier(num_arrivals=shape[1] // rows)),
        num_threads=shape[1] // rows,
        thread_name="warpgroup",
        grid=(tokens,),
        grid_names=("token",),
        compiler_params=compiler_params(unsafe_no_auto_barriers=True),
        kernel_name="add_norm",
    )(x.reshape(-1, *shape), residual.reshape(shape), weight.reshape(shape[1:]))
    return jax.tree.map(lambda array, kind: array.reshape(kind.shape), out, out_type), total.reshape(residual.shape)


def gated_norm_needs(o: jax.Array, qkvz: jax.Array, weight: jax.Array, *_: Any, **__: Any) -> dict[str, bool]:
    return activation_needs(o) | {f"value heads of {GROUP}": len(weight) == GROUP}


def _gated_head(eps: float, gate: str, tokens: Any, head: jax.Array, o: Ref, qkvz: Ref, weight: Ref) -> jax.Array:
    x = load_groups(o.at[tokens, pl.ds(head * GROUP, GROUP)])
    z = load_groups(qkvz.at[tokens, pl.ds(qkvz.shape[1] - o.shape[1] + head * GROUP, GROUP)])
    layout = group_layout(len(x))
    gain = spread(plgpu.load(weight, layout=layout.reduce(0), optimized=False), x.shape, 1, layout)
    size = spread(jax.lax.rsqrt((x * x).sum(axis=1) * (1 / GROUP) + eps), x.shape, 0, layout)
    return times_gate(x * size * gain, z, gate)


def gated_norm(
    o: jax.Array,
    qkvz: jax.Array,
    weight: jax.Array,
    owner: jax.Array,
    out: Activation,
    *,
    eps: float,
    gate: str = "silu",
) -> Activation:
    return map_owned_groups(partial(_gated_head, eps, gate), o, qkvz, weight, owner=owner, out=out, name="gated_norm")


def gated_heads(
    o: jax.Array, qkvz: jax.Array, weight: jax.Array, *, eps: float, fp8: bool, gate: str = "silu"
) -> Activation:
    return map_groups(partial(_gated_head, eps, gate), o, qkvz, weight, shape=o.shape, fp8=fp8, name="gated_heads")


def gated_output_needs(o: jax.Array, qkv: jax.Array, *, head_dim: int, fp8: bool) -> dict[str, bool]:
    return activation_needs(o) | {f"heads of a multiple of {GROUP}": head_dim % GROUP == 0}


def gated_output(o: jax.Array, qkv: jax.Array, *, head_dim: int, fp8: bool) -> Activation:
    def compute(tokens: Any, group: jax.Array, o: Ref, qkv: Ref) -> jax.Array:
        head = jax.lax.div(group, head_dim // GROUP)
        gate = load_groups(qkv.at[tokens, pl.ds(group * GROUP + (head + 1) * head_dim, GROUP)])
        return load_groups(o.at[tokens, pl.ds(group * GROUP, GROUP)]) * sigmoid(gate)

    return map_groups(compute, o, qkv, shape=o.shape, fp8=fp8, name="gated_output")
