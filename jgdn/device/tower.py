"""The vision tower's two programs, and the memory that they need.

The tower reads one image at a time, padded to a bucket's size, and leaves its output in one buffer. Before each
step, the rows that the step reads are copied from there. Neither buffer ever moves or is freed.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.sizes import BLOCK, round_up
from jgdn.common.table import geometric_sizes
from jgdn.model.config import ModelConfig
from jgdn.model.vision import VisionTower, normalised
from jgdn.pallas.vision_attention import SCORES


def image_buckets(most_tokens: int, cpu: bool) -> tuple[int, ...]:
    return tuple(geometric_sizes(BLOCK if cpu else 4 * BLOCK, round_up(most_tokens, BLOCK), 4 if cpu else 2))


def encode(
    tower: VisionTower, params: Any, encoded: jax.Array, pixels: Sequence[jax.Array], grid: jax.Array
) -> jax.Array:
    """`pixels` has a u8[N, y × x × 3] for each frame of a patch."""
    rows: Any = tower.apply({"params": params}, normalised(pixels, tower.vision), grid)
    return lax.dynamic_update_slice(encoded, rows, (0, 0))


def place(image_rows: jax.Array, encoded: jax.Array, transfer: jax.Array) -> jax.Array:
    source, target, count = transfer
    offset = jnp.arange(len(image_rows)) - target
    copied = jnp.take(encoded, source + offset, axis=0, mode="clip")
    return jnp.where(((offset >= 0) & (offset < count))[:, None], copied, image_rows)


def working_bytes(config: ModelConfig, dtype: Any, image_tokens: int, step_tokens: int) -> int:
    """The two buffers, and what the largest image holds at once: the stream twice in float32, and the wider of
    attention's arrays and the MLP's."""
    assert config.vision
    c, size = config.vision, jnp.dtype(dtype).itemsize
    each_patch = 8 * c.hidden_size + size * max(8 * c.hidden_size, 2 * c.intermediate_size, 2 * c.patch_values)
    buffers = (image_tokens + 2 * step_tokens) * config.hidden_size * size
    patches = image_tokens * c.token_patches
    return buffers + patches * each_patch + 12 * min(SCORES, c.num_heads * patches**2)
