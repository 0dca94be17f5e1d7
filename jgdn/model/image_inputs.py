"""Images for the Flax model, in the form that transformers' processor gives them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jgdn.model.image_positions import shift_after, shifts_within
from jgdn.model.vision_config import VisionConfig


class ImageTokens(NamedTuple):
    rows: jax.Array  # [N, D]  the embedding of the token whose id is -1 - n
    shift: jax.Array  # i32[B, T, 3]  of each token's rotary position


def image_grids(config: VisionConfig, ids: jax.Array, pixel_values: Any, image_grid_thw: Any) -> np.ndarray:
    """i32[images, 2]: the rows and columns of patches in each."""
    if pixel_values is None or image_grid_thw is None:
        raise ValueError("pixel_values and image_grid_thw must be given together")
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(image_grid_thw)):
        raise ValueError("image_grid_thw sets shapes, so it cannot be traced. Close over it, or make it a static tuple")
    grids, merge = np.asarray(image_grid_thw).astype(np.int32), config.spatial_merge_size
    if grids.shape[1:] != (3,) or not grids.size or (grids < 1).any() or (grids[:, 1:] % merge).any():
        raise ValueError(f"image_grid_thw must have a row (1, height, width) for each image, in multiples of {merge}")
    if (grids[:, 0] != 1).any():
        raise ValueError("image_grid_thw has more than one frame. Give each pair of a video's frames as an image")
    if (shape := tuple(pixel_values.shape)) != (wanted := (int(grids.prod(axis=1).sum()), config.patch_values)):
        raise ValueError(f"pixel_values is {list(shape)}, where image_grid_thw implies {list(wanted)}")
    found, tokens = (ids == config.image_token_id).sum(), shape[0] // config.token_patches
    if not isinstance(found, jax.core.Tracer) and found != tokens:
        raise ValueError(f"ids has {found} image placeholders, but the images have {tokens} tokens")
    return grids[:, 1:]


def place_images(
    config: VisionConfig, ids: jax.Array, grids: np.ndarray, rows: jax.Array
) -> tuple[jax.Array, ImageTokens]:
    """Gives each placeholder in `ids` [B, T] the next of `rows`. Under jit, a wrong number of them gives NaN."""
    placeholder = ids == config.image_token_id
    shapes = (grids // config.spatial_merge_size).tolist()
    within = np.concatenate([shifts_within(*shape) for shape in shapes])
    after = np.zeros(len(rows), np.int32)
    after[np.prod(shapes, axis=1).cumsum() - 1] = [shift_after(*shape) for shape in shapes]

    row = placeholder.ravel().cumsum().reshape(ids.shape) - 1
    added = jnp.where(placeholder, jnp.asarray(after)[row], 0)
    shift = (added.cumsum(axis=1) - added)[..., None] + jnp.where(placeholder[..., None], jnp.asarray(within)[row], 0)
    marked = jnp.where(placeholder, -1 - row, ids.astype(jnp.int32))
    return marked, ImageTokens(jnp.where(placeholder.sum() == len(rows), rows, jnp.nan), shift)
