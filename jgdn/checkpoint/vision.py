"""A checkpoint's vision tower: its settings, its tensors, and its copy in a converted folder.

Whatever is wrong with a tower, the text model still runs. So `open_tower` gives the reason, and does not raise it.
"""

import logging
import math
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import DTypeLike
from safetensors.numpy import save_file

from jgdn.checkpoint import shards
from jgdn.checkpoint.errors import CheckpointError, some
from jgdn.checkpoint.tensor import Tensor
from jgdn.checkpoint.vision_settings import PREPROCESSOR, PROCESSOR, read_vision_config
from jgdn.errors import RequestError
from jgdn.model.config import ModelConfig
from jgdn.model.vision import VisionTower
from jgdn.model.vision_config import VisionConfig

logger = logging.getLogger(__name__)

TOWER_FILE = "vision.safetensors"  # in a converted folder

_FLOATS = (np.dtype(np.float32), np.dtype(np.float16), np.dtype(jnp.bfloat16))


@dataclass(frozen=True)
class Tower:
    config: ModelConfig  # with its `vision`
    folder: Path | None = None
    tensors: dict[str, Tensor] | None = field(default=None, repr=False)  # by short name; None for random weights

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
        stored = {_flat(name): tensor for name, tensor in (self.tensors or {}).items()}
        rng, params = np.random.default_rng(0), {}
        for path, leaf in flatten_dict(self.abstract(dtype)).items():
            shape, values = leaf.shape[len(path) - 1 :], np.empty(leaf.shape, leaf.dtype)
            for name, part in zip(self._names(path), values.reshape(-1, *shape), strict=True):
                part[:] = _read(stored[name]).reshape(shape) if stored else _random(name, shape, rng)
            params[path] = jax.device_put(values, sharding)
        return unflatten_dict(params)

    def save(self, folder: Path) -> None:
        """Into a converted checkpoint, with the processor's settings. Names and types stay as the source has them."""
        assert self.tensors and self.folder
        for file in filter(Path.is_file, (self.folder / name for name in (PREPROCESSOR, PROCESSOR))):
            shutil.copyfile(file, folder / file.name)
        save_file({name: _read(tensor) for name, tensor in self.tensors.items()}, folder / TOWER_FILE)

    def check(self) -> None:
        assert self.tensors is not None
        if not self.tensors:
            raise CheckpointError("its tensors are missing. If this folder is a conversion, convert the source again")
        if quantised := [name for name, tensor in self.tensors.items() if tensor.dtype not in _FLOATS]:
            raise CheckpointError(f"it is quantised ({some(quantised, 1)})")
        leaves = flatten_dict(self.abstract(jnp.float32))
        wanted = {name: leaf.shape[len(path) - 1 :] for path, leaf in leaves.items() for name in self._names(path)}
        c = self.vision
        wanted["visual_patch_embed_proj_weight"] = c.hidden_size, 3, c.temporal_patch_size, c.patch_size, c.patch_size
        for name, tensor in self.tensors.items():
            if (shape := wanted.pop(_flat(name), None)) != tensor.shape:
                expected = f"where the config implies {list(shape)}" if shape else "and is left over"
                raise CheckpointError(f"{name} is {list(tensor.shape)}, {expected}")
        if wanted:
            raise CheckpointError(f"it lacks {some(wanted)}")

    def _names(self, path: tuple[str, ...]) -> list[str]:
        """The tensors that a parameter is made of. Those of the blocks are stacked."""
        if len(path) == 1:
            return [f"visual_{path[0]}"]
        return [f"visual_blocks_{index}_{path[1]}" for index in range(self.vision.depth)]


def open_tower(
    folder: Path | None, config: ModelConfig, *, dummy: bool = False, overrides: Mapping[str, Any] | None = None
) -> Tower | str | None:
    """The tower of the checkpoint in `folder`, or a sentence on what is wrong with it. None for a text-only model."""
    try:
        if folder is None or (vision := read_vision_config(folder, config, overrides)) is None:
            return None
        tower = Tower(replace(config, vision=vision), folder, None if dummy else shards.read_tower(folder))
        if not dummy:
            tower.check()
        return tower
    except (CheckpointError, RequestError) as error:
        logger.warning("%s takes no images, since its vision tower cannot be used: %s", folder, error)
        reason = str(error).replace(f"{folder}/", "").rstrip(".")  # clients read this
        return f"This checkpoint's vision tower cannot be used: {reason}."


def _flat(name: str) -> str:
    return name.replace(".", "_")


def _read(tensor: Tensor) -> np.ndarray:
    return tensor.read(0, tensor.rows).reshape(tensor.shape)


def _random(name: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    values = rng.random(shape, np.float32) - 0.5
    return values * math.sqrt(12 / shape[1]) if len(shape) == 2 else values / 4 + name.endswith("weight")
