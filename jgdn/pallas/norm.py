"""The steps that end in a matrix product's input: the residual norm and the two mixers' output gates."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgdn.model.config import ModelConfig
from jgdn.pallas.activation import (
    Activation,
    Ref,
    activation_type,
    compiler_params,
    group_layout,
    load_groups,
    map_groups,
    round_groups,
    sigmoid,
)
from jgdn.pallas.mosaic import pl, plgpu
from jgdn.pallas.registers import lane_layout, spread
from jgdn.pallas.sizes import GROUP


def _normalize(x: jax.Array, eps: float) -> jax.Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)


def add_norm_reference(
    x: jax.Array, residual: jax.Array, weight: jax.Array, *, eps: float, quantize: bool
) -> tuple[Activation, jax.Array]:
    total = (x.reshape(-1, *residual.shape).sum(0, dtype=jnp.float32) + residual).astype(residual.dtype)
    return Activation((_normalize(total, eps) * (1 + weight)).astype(total.dtype)), total


def gated_norm_reference(o: jax.Array, qkvz: jax.Array, weight: jax.Array, *, eps: float, quantize: bool) -> Activation:
    z = qkvz[:, -o.shape[1] :].astype(jnp.float32)
    normed = _normalize(o.reshape(len(o), -1, len(weight)), eps) * weight
    return Activation((normed.reshape(o.shape) * jax.nn.silu(z)).astype(o.dtype))


def gated_output_reference(o: jax.Array, qkv: jax.Array, *, head_dim: int, quantize: bool) -> Activation:
    gate = qkv[:, : 2 * o.shape[1]].reshape(len(o), -1, 2, head_dim)[:, :, 1].reshape(o.shape)
    return Activation((o * jax.nn.sigmoid(gate.astype(jnp.float32))).astype(o.dtype))


@functools.partial(jax.jit, static_argnames=("eps", "quantize"))
def add_norm_kernel(
    x: jax.Array, residual: jax.Array, weight: jax.Array, *, eps: float, quantize: bool
) -> tuple[Activation, jax.Array]:
    """A block for each token, whose row it sees as [groups, GROUP]."""
    tokens, width = residual.shape
    out_type = activation_type(tokens, width, values=True, fp8=quantize)
    shape = (tokens, width // GROUP, GROUP)
    if width == GROUP:
        raise ValueError(f"add_norm needs more than {GROUP} columns")

    rows = math.gcd(width // GROUP, 8)
    if rows == 1 or width // GROUP > 5 * rows:
        rows = width // GROUP

    def body(x: Ref, residual: Ref, weight: Ref, out: Activation, total_out: Ref, squares: Ref, summed: Ref) -> None:
        token, mine = jax.lax.axis_index("token"), pl.ds(jax.lax.axis_index("warpgroup") * rows, rows)
        gain = load_groups(weight.at[mine])
        terms = [load_groups(x.at[share, token, mine]) for share in range(x.shape[0])]
        total = sum(terms, load_groups(residual.at[token, mine])).astype(jnp.bfloat16)
        wide = total.astype(jnp.float32)
        squares[mine] = (wide * wide).sum(axis=1)
        plgpu.barrier_arrive(summed)
        total_out[token, mine] = total
        plgpu.barrier_wait(summed)
        mean = plgpu.load(squares, layout=lane_layout(shape[1]), optimized=False).sum() * (1 / width)
        normed = wide * (1 + gain) * jax.lax.rsqrt(mean + eps)
        out.values[token, mine] = normed.astype(jnp.bfloat16)
        if quantize:
            out.fp8[token, mine], out.scale[mine, token] = round_groups(normed)

    grouped = out_type.replace(
        values=out_type.values.update(shape=shape), fp8=out_type.fp8 and out_type.fp8.update(shape=shape)
    )
    out, total = plgpu.kernel(
        body,
        out_type=(grouped, grouped.values),
        scratch_types=(plgpu.SMEM(shape[1:2], jnp.float32), plgpu.Barrier(num_arrivals=shape[1] // rows)),
        num_threads=shape[1] // rows,
        thread_name="warpgroup",
        grid=(tokens,),
        grid_names=("token",),
        compiler_params=compiler_params(unsafe_no_auto_barriers=True),
        kernel_name="add_norm",
    )(x.reshape(-1, *shape), residual.reshape(shape), weight.reshape(shape[1:]))
    return jax.tree.map(lambda array, kind: array.reshape(kind.shape), out, out_type), total.reshape(residual.shape)


@functools.partial(jax.jit, static_argnames=("eps", "quantize"))
def gated_norm_kernel(o: jax.Array, qkvz: jax.Array, weight: jax.Array, *, eps: float, quantize: bool) -> Activation:
    if len(weight) != GROUP:
        raise ValueError(f"gated_norm needs value heads of {GROUP}, not {len(weight)}")

    def compute(tokens: Any, head: jax.Array, o: Ref, qkvz: Ref, weight: Ref) -> jax.Array:
        x = load_groups(o.at[tokens, pl.ds(head * GROUP, GROUP)])
        z = load_groups(qkvz.at[tokens, pl.ds(qkvz.shape[1] - o.shape[1] + head * GROUP, GROUP)])
        layout = group_layout(len(x))
        gain = spread(plgpu.load(weight, layout=layout.reduce(0), optimized=False), x.shape, 1, layout)
        size = spread(jax.lax.rsqrt((x * x).sum(axis=1) * (1 / GROUP) + eps), x.shape, 0, layout)
        return x * size * gain * z * sigmoid(z)

    return map_groups(compute, o, qkvz, weight, shape=o.shape, quantize=quantize, name="gated_norm")


@functools.partial(jax.jit, static_argnames=("head_dim", "quantize"))
def gated_output_kernel(o: jax.Array, qkv: jax.Array, *, head_dim: int, quantize: bool) -> Activation:
    if head_dim % GROUP:
        raise ValueError(f"gated_output needs heads of a multiple of {GROUP}, not {head_dim}")

    def compute(tokens: Any, group: jax.Array, o: Ref, qkv: Ref) -> jax.Array:
        head = jax.lax.div(group, head_dim // GROUP)
        gate = load_groups(qkv.at[tokens, pl.ds(group * GROUP + (head + 1) * head_dim, GROUP)])
        return load_groups(o.at[tokens, pl.ds(group * GROUP, GROUP)]) * sigmoid(gate)

    return map_groups(compute, o, qkv, shape=o.shape, quantize=quantize, name="gated_output")


def _noise(*shapes: tuple[int, ...]) -> list[jax.Array]:
    random = np.random.default_rng(0)
    return [jnp.asarray(random.normal(size=shape), jnp.bfloat16 if len(shape) > 1 else jnp.float32) for shape in shapes]


def add_norm_check(config: ModelConfig, op: Callable[..., Any]) -> tuple[Any, Any]:
    inputs = _noise((2, 8, config.hidden_size), (8, config.hidden_size), (config.hidden_size,))
    got, got_total = op(*inputs, eps=config.rms_norm_eps, quantize=False)
    want, want_total = add_norm_reference(*inputs, eps=config.rms_norm_eps, quantize=False)
    return (got.values, got_total), (want.values, want_total)


def gated_norm_check(config: ModelConfig, op: Callable[..., Any]) -> tuple[Any, Any]:
    head = config.linear_value_head_dim
    inputs = _noise((8, 2 * head), (8, 6 * head), (head,))
    got, want = (f(*inputs, eps=config.rms_norm_eps, quantize=False).values for f in (op, gated_norm_reference))
    return got, want


def gated_output_check(config: ModelConfig, op: Callable[..., Any]) -> tuple[Any, Any]:
    inputs = _noise((8, 2 * config.head_dim), (8, 6 * config.head_dim))
    got, want = (f(*inputs, head_dim=config.head_dim, quantize=False).values for f in (op, gated_output_reference))
    return got, want
