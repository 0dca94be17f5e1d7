"""Elementwise kernels that write an activation, quantised to FP8 by token and group if its matmul takes that.

Grid: (tiles of 8 to 32 tokens, groups of 128 columns). One warpgroup, with no shared memory and no barriers.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jgdn.common.sizes import BLOCK, FP8_MAX, GROUP
from jgdn.pallas.activation import SCALE_RUN, Activation
from jgdn.pallas.cards import is_portable
from jgdn.pallas.common import launching
from jgdn.pallas.common.launching import compiler_params
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import spread
from jgdn.pallas.weights import FP8

Ref = Any


def activation_needs(x: Any) -> dict[str, bool]:
    return {
        "bfloat16": x.dtype == jnp.bfloat16,
        f"a multiple of 8 tokens and of {GROUP} columns": x.shape[0] % 8 == 0 and x.shape[1] % GROUP == 0,
    }


def activation_type(tokens: int, width: int, *, values: bool, fp8: int) -> Activation:
    return Activation(
        jax.ShapeDtypeStruct((tokens, width), jnp.bfloat16) if values else None,
        jax.ShapeDtypeStruct((tokens, width), FP8) if fp8 else None,
        jax.ShapeDtypeStruct((width // GROUP, tokens + SCALE_RUN), jnp.float32) if fp8 else None,
    )


def group_layout(rows: int) -> Any:
    """For [rows, GROUP]: each row lies within one warp, so reducing it takes only shuffles."""
    if rows % 8 == 0:
        return token_layout(GROUP)
    warps = math.gcd(rows, 4)
    warp_dims = {1: (plgpu.Replicated(4),), 2: (plgpu.Replicated(2), -3), 4: (-3,)}[warps]
    return plgpu.Layout.TILED(plgpu.Tiling(((warps, GROUP), (4,))), warp_dims, (-2,), -1)


def token_layout(columns: int) -> Any:
    """For [8, columns]: half a warp has one token."""
    each = math.gcd(columns // 16, 8)
    return plgpu.Layout.TILED(plgpu.Tiling(((8, 16 * each), (2, 16 * each), (each,))), (-5,), (-3, -2), -1)


def load_groups(ref: Ref) -> jax.Array:
    return plgpu.load(ref, layout=group_layout(ref.shape[0]), optimized=False).astype(jnp.float32)


def sigmoid(x: jax.Array) -> jax.Array:
    """By the hardware's tanh: one instruction where a division takes ten."""
    return 0.5 * jnp.tanh(0.5 * x) + 0.5


def times_gate(x: jax.Array, z: jax.Array, gate: str) -> jax.Array:
    """x · gate(z), where `gate` is "silu" or "sigmoid"."""
    return (x * z if gate == "silu" else x) * sigmoid(z)


def round_rows(x: jax.Array, layout: Any) -> tuple[jax.Array, jax.Array]:
    """f32[rows, GROUP] -> FP8 values and a scale for each row."""
    peak = jnp.maximum(jnp.abs(x).max(axis=1), 1e-30)
    return (x * spread(FP8_MAX / peak, x.shape, 0, layout)).astype(FP8), peak * (1 / FP8_MAX)


def round_groups(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    return round_rows(x, group_layout(len(x)))


def store_group(x: jax.Array, out: Activation, tokens: Any, group: jax.Array) -> None:
    """Writes one group of columns of some tokens, in each form that `out` has a reference for."""
    columns = pl.ds(group * GROUP, GROUP)
    if out.values is not None:
        out.values[tokens, columns] = x.astype(jnp.bfloat16)
    if out.fp8 is not None:
        out.fp8[tokens, columns], out.scale[group, tokens] = round_groups(x)


def token_tile(shape: tuple[int, ...]) -> int:
    """The tokens that one block takes, for an activation of this shape."""
    return math.gcd(shape[0], 32) if shape[0] > 128 and shape[1] > 8 * GROUP else 8


def _over_groups(visit: Callable[..., None], shape: tuple[int, ...], name: str, out_type: Any = ()) -> Any:
    """A kernel that calls `visit(tokens, group, *refs)` for each piece of an activation of this shape."""
    tile = token_tile(shape)
    return launching.kernel(
        lambda *refs: visit(pl.ds(jax.lax.axis_index("tokens") * tile, tile), jax.lax.axis_index("group"), *refs),
        brief=True,
        out_type=out_type,
        grid=(shape[0] // tile, shape[1] // GROUP),
        grid_names=("tokens", "group"),
        compiler_params=compiler_params(unsafe_no_auto_barriers=True),
        kernel_name=name,
    )


def map_groups(
    compute: Callable[..., jax.Array], *operands: jax.Array, shape: tuple[int, ...], fp8: int, name: str
) -> Activation:
    """Makes an activation from `compute(tokens, group, *refs) -> f32[tokens, GROUP]`."""

    def visit(tokens: Any, group: jax.Array, inputs: Any, out: Activation) -> None:
        store_group(compute(tokens, group, *inputs), out, tokens, group)

    fp8 = not is_portable() and fp8  # no portable matmul takes it
    return _over_groups(visit, shape, name, activation_type(*shape, values=fp8 is not True, fp8=fp8))(operands)


def map_owned_groups(
    compute: Callable[..., jax.Array], *operands: jax.Array, owner: jax.Array, out: Activation, name: str
) -> Activation:
    """The same in place, for the blocks that a prefill row owns."""

    def visit(tokens: Any, group: jax.Array, inputs: Any, owner: Ref, out: Activation) -> None:
        owned = owner[jax.lax.div(tokens.start, BLOCK)] >= 0
        pl.when(owned)(lambda: store_group(compute(tokens, group, *inputs), out, tokens, group))

    refs = jax.tree.map(jax.new_ref, out)
    _over_groups(visit, out.shape, name)(operands, owner, refs)
    return jax.tree.map(jax.freeze, refs)


def map_last_groups(
    compute: Callable[..., jax.Array], *operands: jax.Array, width: int, out: Activation, name: str
) -> Activation:
    """The same in place, for the last `width` columns. `compute` counts its groups from the first of those."""
    first = (out.shape[1] - width) // GROUP

    def visit(tokens: Any, group: jax.Array, inputs: Any, out: Activation) -> None:
        store_group(compute(tokens, group, *inputs), out, tokens, first + group)

    refs = jax.tree.map(jax.new_ref, out)
    _over_groups(visit, (out.shape[0], width), name)(operands, refs)
    return jax.tree.map(jax.freeze, refs)


@jax.jit
def _round(values: jax.Array) -> Activation:
    def compute(tokens: Any, group: jax.Array, x: Ref) -> jax.Array:
        return load_groups(x.at[tokens, pl.ds(group * GROUP, GROUP)])

    return map_groups(compute, values, shape=values.shape, fp8=True, name="round_to_fp8")


def with_fp8(a: Activation) -> Activation:
    return a if a.fp8 is not None else _round(a.values).replace(values=a.values)
