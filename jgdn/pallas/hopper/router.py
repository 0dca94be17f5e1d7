"""The router's logits, as a split-K GEMM.

Grid: (splits, tiles of 64 experts, tiles of tokens). One warpgroup loads a tile of each operand into shared memory by
TMA, waits at one barrier and multiplies them.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.pallas.common import launching
from jgdn.pallas.common.launching import launch
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.prefetch import Prefetch, with_readers
from jgdn.pallas.common.registers import TILE, store_transposed, swizzled
from jgdn.pallas.hopper.wgmma import times_transposed


def partial_logits(x: jax.Array, router: jax.Array, prefetch: Prefetch | None = None) -> jax.Array:
    """f32[splits, T, E]. The inner dimension is split so that, with few tokens too, many blocks read the router."""
    (tokens, width), span = x.shape, math.gcd(x.shape[1], 256)
    tile = tokens if tokens <= TILE else math.gcd(tokens, TILE)

    def body(x: Any, router: Any, out: Any, x_tile: Any, router_tile: Any, loaded: Any) -> None:
        split, rows = lax.axis_index("split"), pl.ds(lax.axis_index("rows") * TILE, TILE)
        mine = slice(None) if tile == tokens else pl.ds(lax.axis_index("tokens") * tile, tile)
        plgpu.copy_gmem_to_smem(router.at[rows, pl.ds(split * span, span)], router_tile, loaded)
        launching.await_inputs()
        plgpu.copy_gmem_to_smem(x.at[mine, pl.ds(split * span, span)], x_tile, loaded)
        plgpu.barrier_wait(loaded)
        store_transposed(out.at[split, mine, rows], times_transposed(router_tile, x_tile))

    grid = {"split": width // span, "rows": len(router) // TILE} | ({"tokens": tokens // tile} if tile < tokens else {})
    return launch(
        "expert_logits",
        *with_readers(body, grid, prefetch),
        jax.ShapeDtypeStruct((width // span, tokens, len(router)), jnp.float32),
        [swizzled((tile, span), x.dtype), swizzled((TILE, span), x.dtype), plgpu.Barrier(num_arrivals=2)],
        brief=True,
        starts_early=True,
    )(prefetch, x, router)
