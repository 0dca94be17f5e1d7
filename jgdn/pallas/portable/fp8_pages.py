"""Widening keys or values from FP8 to bfloat16 within shared memory. Products in FP8 would spoil long contexts."""

from typing import Any

import jax
import jax.numpy as jnp

from jgdn.pallas.grouped import E4M3
from jgdn.pallas.hopper.mosaic import pl, plgpu
from jgdn.pallas.portable import widen

LINES = 16  # at a time, which takes few registers


def widen_lines(stored: Any, wide: Any) -> None:
    """u8[lines, d] -> bf16[lines, d]. Any byte gives a finite number, so a page's unwritten tail does no harm."""
    layout = plgpu.Layout.SMEM_GMEM_COPY((LINES, wide.shape[1]), jnp.bfloat16, swizzle=128)

    @pl.loop(0, wide.shape[0] // LINES)
    def _(i: jax.Array) -> None:
        lines = pl.ds(i * LINES, LINES)
        words = plgpu.load(stored.at[lines], layout=layout, optimized=False).astype(jnp.uint16)
        wide[lines] = widen.floats(words, 0, E4M3, layout)
