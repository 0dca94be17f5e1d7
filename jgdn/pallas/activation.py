"""A matrix product's input, and its rounding to FP8 with one scale for each token and group of 128 columns."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jgdn.pallas.mosaic import pl, plgpu
from jgdn.pallas.registers import spread
from jgdn.pallas.sizes import GROUP

FP8 = jnp.float8_e4m3fn
FP8_MAX = 448.0
SCALE_RUN = 32  # scales are copied in runs of this many tokens, so their array is longer by one run

Ref = Any


class Activation(struct.PyTreeNode):
    """The kernel that produces it also rounds it to FP8, if asked to, and may then leave `values` out."""

    values: Any  # [T, K]
    fp8: Any = None  # e4m3[T, K]
    scale: Any = None  # f32[K / GROUP, T + SCALE_RUN]


def activation_type(tokens: int, width: int, *, values: bool, fp8: bool) -> Activation:
    if tokens % 8 or width % GROUP:
        raise ValueError(f"the kernels need a multiple of 8 tokens and {GROUP} columns, not {tokens} and {width}")
    return Activation(
        jax.ShapeDtypeStruct((tokens, width), jnp.bfloat16) if values else None,
        jax.ShapeDtypeStruct((tokens, width), FP8) if fp8 else None,
        jax.ShapeDtypeStruct((width // GROUP, tokens + SCALE_RUN), jnp.float32) if fp8 else None,
    )


def compiler_params(**options: Any) -> Any:
    return plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane, approx_math=True, **options)


def group_layout(rows: int) -> Any:
    """For [rows, GROUP]: each row lies within one warp, so reducing it takes only shuffles."""
    if rows % 8 == 0:
        return plgpu.Layout.TILED(plgpu.Tiling(((8, GROUP), (2, GROUP), (8,))), (-5,), (-3, -2), -1)
    warps = math.gcd(rows, 4)
    warp_dims = {1: (plgpu.Replicated(4),), 2: (plgpu.Replicated(2), -3), 4: (-3,)}[warps]
    return plgpu.Layout.TILED(plgpu.Tiling(((warps, GROUP), (4,))), warp_dims, (-2,), -1)


def load_groups(ref: Ref) -> jax.Array:
    return plgpu.load(ref, layout=group_layout(ref.shape[0]), optimized=False).astype(jnp.float32)


def sigmoid(x: jax.Array) -> jax.Array:
    """By the hardware's tanh: one instruction where a division takes ten."""
    return 0.5 * jnp.tanh(0.5 * x) + 0.5


def round_groups(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """f32[rows, GROUP] in `group_layout` -> FP8 values and a scale for each row."""
    peak = jnp.maximum(jnp.abs(x).max(axis=1), 1e-30)
    return (x * spread(FP8_MAX / peak, x.shape, 0, group_layout(len(x)))).astype(FP8), peak * (1 / FP8_MAX)


def store_group(x: jax.Array, out: Activation, tokens: Any, group: jax.Array) -> None:
    """Writes one group of columns of some tokens, in each form that `out` has a reference for."""
    columns = pl.ds(group * GROUP, GROUP)
    if out.values is not None:
        out.values[tokens, columns] = x.astype(jnp.bfloat16)
    if out.fp8 is not None:
        out.fp8[tokens, columns], out.scale[group, tokens] = round_groups(x)


def map_groups(
    compute: Callable[..., jax.Array], *operands: jax.Array, shape: tuple[int, ...], quantize: bool, name: str
) -> Activation:
    """Runs `compute(tokens, group, *refs) -> f32[tokens, GROUP]` over an activation of this shape."""
    tokens, width = shape
    out_type = activation_type(tokens, width, values=not quantize, fp8=quantize)
    tile = math.gcd(tokens, 32) if tokens > 128 else 8

    def body(*refs: Ref) -> None:
        *inputs, out = refs
        rows, group = pl.ds(jax.lax.axis_index("tokens") * tile, tile), jax.lax.axis_index("group")
        store_group(compute(rows, group, *inputs), out, rows, group)

    return plgpu.kernel(
        body,
        out_type=out_type,
        grid=(tokens // tile, width // GROUP),
        grid_names=("tokens", "group"),
        compiler_params=compiler_params(unsafe_no_auto_barriers=True),
        kernel_name=name,
    )(*operands)


@jax.jit
def _round(values: jax.Array) -> Activation:
    def compute(tokens: Any, group: jax.Array, x: Ref) -> jax.Array:
        return load_groups(x.at[tokens, pl.ds(group * GROUP, GROUP)])

    return map_groups(compute, values, shape=values.shape, quantize=True, name="round_to_fp8")


def with_fp8(a: Activation) -> Activation:
    return a if a.fp8 is not None else _round(a.values).replace(values=a.values)


def widened(a: Activation) -> jax.Array:
    """f32[T, K]: what a product will see of it."""
    if a.fp8 is None:
        return a.values.astype(jnp.float32)
    return a.fp8.astype(jnp.float32) * jnp.repeat(a.scale[:, : len(a.fp8)].T, GROUP, axis=1)
