"""The vision tower, which turns an image's patches into the embeddings of its tokens.

A token is a square of patches. The squares come row by row, and so do the patches in each.
"""

import math
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jgdn.model.parameter import Kind, Parameter
from jgdn.model.part import Part
from jgdn.model.vision_config import VisionConfig
from jgdn.pallas.linear import matmul
from jgdn.pallas.vision_attention import vision_attention

_EPS = 1e-6
_THETA = 10_000.0


class _VisionPart(Part):
    """Its parameters are declared where they are used, by their names in the checkpoint, and are never split."""

    @property
    def vision(self) -> VisionConfig:
        assert self.config.vision
        return self.config.vision

    @nn.nowrap
    def vector(self, name: str, width: int, **fields: Any) -> jax.Array:
        return self._declare(name, Parameter.of(Kind.SMALL, name, width, **fields))

    @nn.nowrap
    def matrix(self, name: str, *shape: int) -> jax.Array:
        return self._declare(name, Parameter.of(Kind.MATRIX, name, *shape))

    @nn.nowrap
    def linear(self, name: str, x: jax.Array, width: int, dtype: Any = None) -> jax.Array:
        """A matmul and a bias. A result that joins the residual stream must ask for float32, or XLA fuses that sum
        into a cuBLAS call that reads the bfloat16 bias as float32."""
        weight, bias = self.matrix(f"{name}_weight", width, x.shape[-1]), self.vector(f"{name}_bias", width)
        return matmul(x.astype(self.dtype), weight, dtype) + bias.astype(dtype or self.dtype)

    @nn.nowrap
    def layer_norm(self, name: str, x: jax.Array) -> jax.Array:
        weight = self.vector(f"{name}_weight", x.shape[-1], init=nn.initializers.ones)
        normed = jax.nn.standardize(x, variance=x.var(axis=-1, keepdims=True), epsilon=_EPS)
        return normed * weight + self.vector(f"{name}_bias", x.shape[-1])


class VisionBlock(_VisionPart):
    @nn.compact
    def __call__(self, x: jax.Array, grid: jax.Array) -> tuple[jax.Array, None]:
        """One transformer block. x is f32[N, width], since a bfloat16 residual stream would be the largest error."""
        c = self.vision
        position, quarter = _patch_positions(len(x), grid, c.spatial_merge_size), c.hidden_size // c.num_heads // 4
        angles = (position[..., None] * _THETA ** (-jnp.arange(quarter) / quarter)).reshape(len(x), 1, -1)
        # The barrier keeps XLA from computing these again for each head.
        cos, sin = jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))
        qkv = self.linear("attn_qkv", self.layer_norm("norm1", x), 3 * c.hidden_size)
        q, k, v = jnp.unstack(qkv.reshape(len(x), 3, c.num_heads, -1), axis=1)
        o = self.kernels(vision_attention, _rotated(q, cos, sin), _rotated(k, cos, sin), v, grid.prod(keepdims=True))
        x += self.linear("attn_proj", o.reshape(x.shape), c.hidden_size, jnp.float32)
        inner = self.linear("mlp_linear_fc1", self.layer_norm("norm2", x), c.intermediate_size)
        return x + self.linear("mlp_linear_fc2", jax.nn.gelu(inner), c.hidden_size, jnp.float32), None


class VisionTower(_VisionPart):
    def __call__(self, patches: jax.Array, grid: jax.Array) -> jax.Array:
        """From [N, channels × frames × y × x] to [tokens, D]. The image has `grid` i32[2] rows and columns of patches,
        and any after those are padding. The grid is data, so one program serves every shape that fits."""
        return self.merge(self._through_blocks(self.embed(patches, grid), grid))

    @nn.compact
    def embed(self, patches: jax.Array, grid: jax.Array) -> jax.Array:
        """The residual stream f32[N, width] before the first block."""
        c = self.vision
        position = _patch_positions(len(patches), grid, c.spatial_merge_size)
        table = self.matrix("pos_embed_weight", c.num_position_embeddings, c.hidden_size)
        return self.linear("patch_embed_proj", patches, c.hidden_size, jnp.float32) + _resampled(table, position, grid)

    @nn.compact
    def _through_blocks(self, x: jax.Array, grid: jax.Array) -> jax.Array:
        """Unlike the text model's layers, a block runs for so long that a loop costs nothing."""
        axes: dict[str, Any] = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "in_axes": nn.broadcast}
        return self.child(nn.scan(VisionBlock, length=self.vision.depth, **axes), name="blocks")(x, grid)[0]

    @nn.compact
    def merge(self, x: jax.Array) -> jax.Array:
        """From the stream after the last block to the tokens' embeddings."""
        c = self.vision
        x = self.layer_norm("merger_norm", x).reshape(-1, c.token_patches * c.hidden_size)
        x = jax.nn.gelu(self.linear("merger_linear_fc1", x, x.shape[1]).astype(jnp.float32), approximate=False)
        return self.linear("merger_linear_fc2", x, self.config.hidden_size)


def normalised(frames: Sequence[jax.Array], config: VisionConfig) -> jax.Array:
    """From a u8[N, y × x × channels] for each frame to the tower's patches."""
    pixels = jnp.stack(frames, axis=1).reshape(len(frames[0]), -1, 3)
    values = (pixels * jnp.float32(config.rescale_factor) - jnp.array(config.image_mean)) / jnp.array(config.image_std)
    return values.transpose(0, 2, 1).reshape(len(pixels), -1)


def _patch_positions(count: int, grid: jax.Array, merge: int) -> jax.Array:
    """i32[N, 2]: each patch's row and column."""
    token, within = jnp.divmod(jnp.arange(count), merge**2)
    corner, offset = jnp.divmod(token, grid[1] // merge), jnp.divmod(within, merge)
    return jnp.minimum(jnp.stack(corner, axis=1) * merge + jnp.stack(offset, axis=1), grid - 1)


def _resampled(table: jax.Array, position: jax.Array, grid: jax.Array) -> jax.Array:
    """f32[N, width]: a square table, stretched bilinearly until its corners are the image's."""
    side = math.isqrt(len(table))
    steps = jnp.maximum(grid - 1, 1)
    low, rest = jnp.divmod(position * (side - 1), steps)
    ends = (low, 1 - rest / steps), (jnp.minimum(low + 1, side - 1), rest / steps)
    corners = [
        table[row[:, 0] * side + column[:, 1]].astype(jnp.float32) * (down[:, :1] * across[:, 1:])
        for row, down in ends
        for column, across in ends
    ]
    return sum(corners[1:], corners[0])


def _rotated(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)
