"""The vision tower's programs, and the memory and time that they need.

The tower encodes one image at a time, padded to a bucket's size, and leaves its output in one buffer. Each block is a
call of its own, so that steps can run between them. Before each step, the rows that the step reads are copied from that
output. Neither buffer ever moves or is freed.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.sizes import BLOCK, round_up
from jgdn.common.table import geometric_sizes
from jgdn.model.config import ModelConfig
from jgdn.model.vision import VisionBlock, VisionTower, normalised
from jgdn.pallas.vision_attention import SCORES

RELATIVE_SPEED = 0.4  # the tower's operations a second over a prefill's, at 27B in FP8


def image_buckets(most_tokens: int, cpu: bool) -> tuple[int, ...]:
    return tuple(geometric_sizes(BLOCK if cpu else 4 * BLOCK, round_up(most_tokens, BLOCK), 4 if cpu else 2))


def embed(tower: VisionTower, params: Any, pixels: Sequence[jax.Array], grid: jax.Array) -> Any:
    """`pixels` has a u8[N, y × x × 3] for each frame of a patch."""
    return tower.apply({"params": params}, normalised(pixels, tower.vision), grid, method="embed")


def block(tower: VisionTower, params: Any, stream: jax.Array, grid: jax.Array, index: jax.Array) -> Any:
    weights = jax.tree.map(lambda stacked: stacked[index], params["blocks"])
    return VisionBlock(tower.config, tower.dtype, tower.kernels).apply({"params": weights}, stream, grid)[0]


def merge(tower: VisionTower, params: Any, encoded: jax.Array, stream: jax.Array) -> jax.Array:
    rows: Any = tower.apply({"params": params}, stream, method="merge")
    return lax.dynamic_update_slice(encoded, rows, (0, 0))


def place(image_rows: jax.Array, encoded: jax.Array, transfer: jax.Array) -> jax.Array:
    source, target, count = transfer
    offset = jnp.arange(len(image_rows)) - target
    copied = jnp.take(encoded, source + offset, axis=0, mode="clip")
    return jnp.where(((offset >= 0) & (offset < count))[:, None], copied, image_rows)


def block_steps(config: ModelConfig, buckets: Sequence[int], step_tokens: int, image_tokens: int) -> float:
    """About how many full prefill steps one block of the tower takes on such an image, going by their operations."""
    assert config.vision
    c, patches = config.vision, config.vision.token_patches * next(size for size in buckets if size >= image_tokens)
    in_block = patches * c.hidden_size * (4 * c.hidden_size + 2 * c.intermediate_size + 2 * patches)
    experts = config.num_experts_per_tok * config.moe_intermediate_size + config.shared_expert_intermediate_size
    in_layer = config.hidden_size * (3 * (experts or config.intermediate_size) + 2 * config.conv_channels)
    return in_block / (RELATIVE_SPEED * step_tokens * config.num_hidden_layers * in_layer)


def working_bytes(config: ModelConfig, dtype: Any, image_tokens: int, step_tokens: int) -> int:
    """The two buffers, and what the largest image holds at once: the stream twice in float32, and the wider of
    attention's arrays and the MLP's."""
    assert config.vision
    c, size = config.vision, jnp.dtype(dtype).itemsize
    each_patch = 8 * c.hidden_size + size * max(8 * c.hidden_size, 2 * c.intermediate_size, 2 * c.patch_values)
    buffers = (image_tokens + 2 * step_tokens) * config.hidden_size * size
    patches = image_tokens * c.token_patches
    return buffers + patches * each_patch + 12 * min(SCORES, c.num_heads * patches**2)
