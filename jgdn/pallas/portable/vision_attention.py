"""Flash attention within one image. A block takes a tile of one head's queries past all of that head's keys.

The two kernels differ only in their products: `mma` runs on every card, and `wgmma` is Hopper's faster one.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.pallas.hopper.mosaic import pl, plgpu
from jgdn.pallas.hopper.registers import plus_product
from jgdn.pallas.sizes import round_up

QUERIES, KEYS, STAGES = 128, 64, 3

Product = Callable[[jax.Array, jax.Array, Any], jax.Array]  # start + a b, with b in shared memory


def needs(q: jax.Array, *_: Any) -> dict[str, bool]:
    return {
        "bfloat16": q.dtype == jnp.bfloat16,
        "heads of at most 80": q.shape[2] <= 80,
        f"a multiple of {QUERIES} patches": len(q) % QUERIES == 0,
    }


def vision_attention(q: jax.Array, k: jax.Array, v: jax.Array, length: jax.Array) -> jax.Array:
    def product(start: jax.Array, a: jax.Array, b: Any) -> jax.Array:
        from jax.experimental.mosaic.gpu import utils

        result = plgpu.mma(start, a, plgpu.load(b, layout=plgpu.Layout.MMA_RHS(jnp.bfloat16)))
        if utils._infer_arch() >= (9, 0):  # these loads come before the TMA copy that takes their place
            plgpu.commit_smem()
        return result

    return _attend(q, k, v, length, product, plgpu.Layout.MMA_LHS(jnp.bfloat16), plgpu.Layout.MMA_ACC(jnp.bfloat16))


def vision_attention_wgmma(q: jax.Array, k: jax.Array, v: jax.Array, length: jax.Array) -> jax.Array:
    return _attend(q, k, v, length, plus_product, plgpu.Layout.WGMMA, plgpu.Layout.WGMMA)


def _as_left(x: jax.Array, left: Any, result: Any) -> jax.Array:
    """A product's result as the next one's left side. Every value is already in the right thread and register."""

    def renamed(_: Any, x: Any) -> Any:
        layout = left.to_mgpu()
        registers = x.registers.reshape(layout.registers_shape(x.shape))
        return type(x)(_registers=registers, _layout=layout, _is_signed=None)

    renamed.meaning = lambda x: x  # type: ignore[attr-defined]
    returned = plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=left)
    return x if left is result else plgpu.inline_mgpu(arg_types=(result,), return_type=returned)(renamed)(x)


def _attend(
    q: jax.Array, k: jax.Array, v: jax.Array, length: jax.Array, product: Product, left: Any, result: Any
) -> jax.Array:
    """`left` and `result` are the layouts of the product's. Scores are in units of log2, as the hardware takes them."""
    patches, heads, d = q.shape
    width, scale = round_up(d, 16), d**-0.5 * math.log2(math.e)  # a product is 16 deep, so heads of 72 get 8 zeros
    row_bytes = math.gcd(2 * width, 128)

    def across(x: jax.Array, columns: int) -> jax.Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(x, (QUERIES, columns), [0]), result)

    def zeros(columns: int) -> jax.Array:
        return plgpu.layout_cast(jnp.zeros((QUERIES, columns), jnp.float32), result)

    def body(q: Any, k: Any, v: Any, length: Any, out: Any) -> None:
        head, first, real = lax.axis_index("head"), lax.axis_index("tile") * QUERIES, length[0]
        mine = pl.ds(first, QUERIES), pl.ds(head * width, width)
        queries = plgpu.load(q.at[mine], layout=left, optimized=False)

        def fold(step: Any, keys: Any, values: Any, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            (peak, total, weighted), rest = state, real - step[0] * KEYS

            def hide_padding(scores: jax.Array) -> jax.Array:
                key = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=result)
                return jnp.where(key < rest, scores, -jnp.inf)

            scores = lax.cond(rest < KEYS, hide_padding, lambda scores: scores, product(zeros(KEYS), queries, keys.T))
            new_peak = jnp.maximum(peak, scores.max(axis=1) * scale)  # finite: every step has a real key
            fade, weights = jnp.exp2(peak - new_peak), jnp.exp2(scores * scale - across(new_peak, KEYS))
            rounded = _as_left(weights.astype(jnp.bfloat16), left, result)
            return (
                new_peak,
                total * fade + weights.sum(axis=1),
                product(weighted * across(fade, width), rounded, values),
            )

        tiled = plgpu.TilingTransform((8, row_bytes // 2)), plgpu.SwizzleTransform(row_bytes)
        spec = plgpu.BlockSpec((KEYS, width), lambda step: (step, head), transforms=tiled)
        peak, total = (plgpu.layout_cast(jnp.full(QUERIES, x, jnp.float32), result.reduce(1)) for x in (-jnp.inf, 0))
        steps = jnp.where(first < real, lax.div(real + KEYS - 1, KEYS), 1)  # padding needs only a finite result
        _, total, weighted = plgpu.emit_pipeline(
            fold,
            grid=(steps,),
            in_specs=[spec, spec],
            max_concurrent_steps=STAGES,
            init_carry=(peak, total, zeros(width)),
        )(k, v)
        out[mine] = (weighted * across(1 / total, width)).astype(jnp.bfloat16)

    padded = (jnp.pad(x, ((0, 0), (0, 0), (0, width - d))).reshape(patches, -1) for x in (q, k, v))
    o = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((patches, heads * width), q.dtype),
        grid=(heads, patches // QUERIES),
        grid_names=("head", "tile"),
        kernel_name="vision_attention",
        compiler_params=plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(*padded, length)
    return o.reshape(patches, heads, width)[..., :d]
