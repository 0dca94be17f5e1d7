"""The portable kernel for attention within an image, with bulk copies and with products that read shared memory."""

from collections.abc import Callable
from typing import Any

import jax

from jgdn.pallas.hopper.mosaic import plgpu
from jgdn.pallas.hopper.registers import plus_product, times_transposed
from jgdn.pallas.portable.pipeline import tiles
from jgdn.pallas.portable.vision_attention import KEYS, STAGES, Hardware, attend


def vision_attention(q: jax.Array, k: jax.Array, v: jax.Array, length: jax.Array) -> jax.Array:
    return attend(Hardware(_stream, lambda: plgpu.Layout.WGMMA, times_transposed, plus_product), q, k, v, length)


def _stream(fold: Callable[..., Any], carry: Any, steps: Any, k: Any, v: Any, head: Any, width: int) -> Any:
    spec = plgpu.BlockSpec((KEYS, width), lambda step: (step, head), transforms=tiles(KEYS, width).transforms)
    return plgpu.emit_pipeline(
        lambda index, *rest: fold(index[0], *rest),
        grid=(steps,),
        in_specs=[spec, spec],
        max_concurrent_steps=STAGES,
        init_carry=carry,
    )(k, v)
