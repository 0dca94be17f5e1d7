"""A checkpoint's vision tower: finding, loading and saving its tensors. Quantised ones are dequantised.

The text model runs even if the tower's config or tensors do not fit, so `open_tower` returns the reason.
"""

import logging
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import DTypeLike

from jgdn.checkpoint import safetensors
from jgdn.checkpoint.errors import CheckpointError
from jgdn.checkpoint.formats.config import QuantConfig, read_quant_config
from jgdn.checkpoint.huggingface import Inventory
from jgdn.checkpoint.stored import Matrix
from jgdn.checkpoint.tensor import Tensor
from jgdn.checkpoint.vision_settings import read_vision_config
from jgdn.errors import RequestError
from jgdn.model.config import ModelConfig
from jgdn.model.vision import VisionTower
from jgdn.model.vision_config import VisionConfig

logger = logging.getLogger(__name__)

TOWER_FILE = "vision.safetensors"  # in a converted folder
_PATCH_EMBED = "visual.patch_embed.proj.weight"  # a convolution in the checkpoint, and a matrix in the model


@dataclass(frozen=True)
class Tower:
    config: ModelConfig  # with its `vision`
    matrices: dict[str, Matrix] | None = field(default=None, repr=False)  # by tensor name; None for random weights

    @classmethod
    def of(cls, config: ModelConfig, source: Path, tensors: dict[str, Tensor], quant: QuantConfig) -> "Tower":
        """Refuses tensors that are not exactly the tower's."""
        if not tensors:
            raise CheckpointError("its tensors are missing. If this folder is a conversion, convert the source again")
        tower, inventory, matrices = cls(config), Inventory(source, tensors, quant), {}
        c = tower.vision
        leaves = flatten_dict(tower.abstract(jnp.float32))
        shapes = {name: leaf.shape[len(path) - 1 :] for path, leaf in leaves.items() for name in tower._names(path)}
        shapes[_PATCH_EMBED] = c.hidden_size, 3, c.temporal_patch_size, c.patch_size, c.patch_size
        for name, shape in sorted(shapes.items()):  # biases first, or `weight` drops those of zeros
            module = name.removesuffix(".weight")
            found = inventory.weight(module, *shape) if len(shape) == 2 else inventory.take(name, *shape)
            matrices[name] = Matrix.of(found)
        inventory.close()
        return cls(config, matrices)

    @property
    def vision(self) -> VisionConfig:
        assert self.config.vision
        return self.config.vision

    def abstract(self, dtype: DTypeLike) -> dict[str, Any]:
        """The shapes and types of what `load` returns."""
        c, module = self.vision, VisionTower(self.config, jnp.dtype(dtype))
        patches = jax.ShapeDtypeStruct((c.token_patches, c.patch_values), jnp.float32)
        key, grid = jax.ShapeDtypeStruct((2,), jnp.uint32), jax.ShapeDtypeStruct((2,), jnp.int32)
        return dict(jax.eval_shape(module.init, key, patches, grid)["params"])

    def load(self, dtype: DTypeLike, sharding: Any = None) -> dict[str, Any]:
        """The parameters of a `VisionTower`."""
        rng, params = np.random.default_rng(0), {}
        for path, leaf in flatten_dict(self.abstract(dtype)).items():
            shape, values = leaf.shape[len(path) - 1 :], np.empty(leaf.shape, leaf.dtype)
            for name, part in zip(self._names(path), values.reshape(-1, *shape), strict=True):
                part[:] = self.matrices[name].whole().reshape(shape) if self.matrices else _random(name, shape, rng)
            params[path] = jax.device_put(values, sharding)
        return unflatten_dict(params)

    def read(self) -> dict[str, np.ndarray]:
        """Its tensors by name, as a converted folder stores them."""
        assert self.matrices
        return {name: matrix.whole().reshape(matrix.ranges[0].tensor.shape) for name, matrix in self.matrices.items()}

    def by_parameter(self) -> dict[tuple[str, ...], Matrix]:
        """Where each of its parameters is stored."""
        assert self.matrices
        stored, paths = self.matrices, flatten_dict(self.abstract(jnp.float32))
        return {path: Matrix([each for name in self._names(path) for each in stored[name].ranges]) for path in paths}

    def _names(self, path: tuple[str, ...]) -> list[str]:
        """The tensors that a parameter is made of. It is named as they are, with _ for each dot. Blocks are stacked."""
        name = re.sub("_(?!embed|fc)", ".", path[-1])
        return [f"visual.blocks.{i}.{name}" for i in range(self.vision.depth)] if len(path) > 1 else [f"visual.{name}"]


def open_tower(
    folder: Path | None, config: ModelConfig, *, dummy: bool = False, overrides: Mapping[str, Any] | None = None
) -> Tower | str | None:
    """The tower of the checkpoint in `folder`, or a sentence on what is wrong with it. None for a text-only model."""
    try:
        if folder is None or (vision := read_vision_config(folder, config, overrides)) is None:
            return None
        config = replace(config, vision=vision)
        return (
            Tower(config)
            if dummy
            else Tower.of(config, folder, safetensors.read_tower(folder), read_quant_config(folder))
        )
    except (CheckpointError, RequestError) as error:
        logger.warning("%s takes no images, since its vision tower cannot be used: %s", folder, error)
        reason = str(error).replace(f"{folder}/", "").replace(str(folder), "it").rstrip(".")  # clients read this
        return f"This checkpoint's vision tower cannot be used: {reason}."


def _random(name: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    values = rng.random(shape, np.float32) - 0.5
    return values * math.sqrt(12 / shape[1]) if len(shape) == 2 else values / 4 + name.endswith("weight")
