"""Widening keys or values from FP8 to bfloat16 within shared memory. Products in FP8 would spoil long contexts."""

from typing import Any

import jax
import jax.numpy as jnp

from jgdn.pallas.hopper.mosaic import pl, plgpu
from jgdn.pallas.portable import widen

LINES = 16


def widen_lines(stored: Any, wide: Any, at_once: int = LINES) -> None:
    """u8[lines, d] -> bf16[lines, d]. Any byte gives a finite number, so a page's unwritten tail does no harm.

    More lines `at_once` are quicker, and take a register each.
    """
    layout = plgpu.Layout.SMEM_GMEM_COPY((at_once, wide.shape[1]), jnp.bfloat16, swizzle=128)

    @pl.loop(0, wide.shape[0] // at_once)
    def _(i: jax.Array) -> None:
        lines = pl.ds(i * at_once, at_once)
        wide[lines] = widen.fp8_bytes(plgpu.load(stored.at[lines], layout=layout, optimized=False), layout)
