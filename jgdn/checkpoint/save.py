"""`jgdn.save`: parameters as a Hugging Face checkpoint, in the layout of the one that they came from.

Loading finds each parameter as row ranges of the base's tensors. Saving puts the rows back, so every layout that loads
is written as it was: fused or not, with its experts stacked or apart, under the names that the base has.
"""

import functools
import json
import math
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jax.typing import DTypeLike
from safetensors.numpy import save_file

from jgdn.checkpoint import converted, formats, safetensors, settings
from jgdn.checkpoint.checkpoint import Checkpoint
from jgdn.checkpoint.errors import CheckpointError, first_few
from jgdn.checkpoint.formats.config import SETTINGS_FILES
from jgdn.checkpoint.load import float_type
from jgdn.checkpoint.locate import copy_small_files
from jgdn.checkpoint.opening import Name, open_checkpoint
from jgdn.checkpoint.packed import Packed
from jgdn.checkpoint.staging import new_folder, require_space, staging_folder
from jgdn.checkpoint.stored import Matrix
from jgdn.checkpoint.tensor import FLOAT32, FP8, Tensor, is_finite, not_finite
from jgdn.checkpoint.vision import Tower, open_tower
from jgdn.model.architectures import parameters
from jgdn.model.parameter import KeyPath, Params

FILE_BYTES = 5 * 10**9  # of one safetensors file, which the host holds while it is written
_QUANTISED_PARTS = ("scale", "zero", "qweight", "weight_packed", "g_idx", "bias")  # in the names beside such a weight


class _Rows(NamedTuple):
    """Some rows of a tensor, and where in a parameter they are."""

    start: int
    rows: int
    path: KeyPath
    first: int  # among the parameter's rows
    transposed: bool


@dataclass
class _Output:
    """A tensor to write. Rows that no parameter gives are the base's."""

    source: Tensor | Packed
    dtype: np.dtype
    parts: list[_Rows] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return math.prod(self.source.shape) * self.dtype.itemsize

    def made(self, values_of: Callable[[KeyPath], np.ndarray]) -> np.ndarray:
        width = self.source.shape[-1] if self.source.shape else 1
        out = np.empty((self.source.rows, width), self.dtype)
        if sum(part.rows for part in self.parts) < len(out):
            self.source.read_into(out, 0)
        for start, rows, path, first, transposed in self.parts:
            values = values_of(path).T if transposed else values_of(path)
            out[start : start + rows] = values.reshape(-1, width)[first : first + rows]
        if not is_finite(out):
            raise not_finite(f"{self.source.name}, as {self.dtype.name},")
        return out.reshape(self.source.shape)


def save(params: Params, destination: Name, *, base: Name, dtype: DTypeLike = "auto") -> Path:
    """Writes `params` as a new folder, whole or not at all, with the tokenizer and configs of the checkpoint `base`.

    An MTP head or a vision tower that `params` lacks is the base's. Tensors have the base's types, or else `dtype`.
    Nothing is written quantised, since rounding again would undo most of a fine-tune.
    """
    target, asked = new_folder(destination), None if str(dtype) == "auto" else float_type("dtype", dtype, FLOAT32)
    checkpoint = open_base(base)
    assert checkpoint.folder
    leaves = flatten_dict(dict(params["params"] if params.keys() == {"params"} else params))
    outputs = _outputs(checkpoint, leaves, asked)
    files = _files(outputs)
    total = sum(output.nbytes for output in outputs.values())
    require_space(target, total)

    @functools.lru_cache(maxsize=2)  # a parameter's tensors are neighbours
    def values_of(path: KeyPath) -> np.ndarray:
        weight = jax.device_get(leaves[path])
        return np.asarray(weight.dense(FLOAT32) if hasattr(weight, "dense") else weight)

    with staging_folder(target) as (staging, signals):
        _copy_small_files(checkpoint.folder, staging, asked)
        for file, names in files.items():
            tensors = {name: outputs[name].made(values_of) for name in names if not signals}
            save_file(tensors, staging / file, metadata={"format": "pt"})
            shutil.copymode(staging / "config.json", staging / file)  # the library leaves it to its owner alone
        if len(files) > 1:
            weight_map = {name: file for file, names in files.items() for name in names}
            write_json(staging / safetensors.INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
    return target


def open_base(base: Name) -> Checkpoint:
    """The checkpoint whose names a saved model or an adapter is to have."""
    checkpoint = open_checkpoint(base)
    if checkpoint.folder and converted.read_manifest(checkpoint.folder):
        raise CheckpointError(f"{base} is a conversion, without its tensors' names. Give its source as the base.")
    return checkpoint


def write_json(file: Path, value: Any) -> None:
    file.write_text(json.dumps(value, indent=2) + "\n")


def _outputs(base: Checkpoint, leaves: Mapping[KeyPath, Any], dtype: np.dtype | None) -> dict[str, _Output]:
    """Every tensor to write, by name. Refuses leaves that are not the base's parameters."""
    assert base.folder and base.matrices
    shapes = {parameter.path: parameter.shape for parameter in parameters(base.config)}
    matrices = dict(base.matrices)
    if isinstance(tower := open_tower(base.folder, base.config), Tower):
        shapes |= {path: leaf.shape for path, leaf in flatten_dict({"visual": tower.abstract(FLOAT32)}).items()}
        matrices |= {("visual", *path): matrix for path, matrix in tower.by_parameter().items()}
    _check(leaves, shapes)

    embedding = matrices["embed",]
    widened = dtype or (jnp.dtype(jnp.bfloat16) if embedding.is_quantised else embedding.exact_dtype)
    outputs: dict[str, _Output] = {}
    for path, matrix in matrices.items():
        for tensor, rows in _rows_by_tensor(path, matrix):
            own = widened if isinstance(tensor, Packed) or tensor.dtype == FP8 else dtype or tensor.dtype
            output = outputs.setdefault(tensor.name, _Output(tensor, own))
            output.parts += [rows] * (path in leaves)

    # What no parameter holds is copied, but for quantised weights' scales and a tied head's copy of the embedding.
    modules = {re.sub(r"\.shard_\d+$", "", name.rpartition(".")[0]) for name in outputs}  # a table's parts are one
    for tensor in (safetensors.read_folder(base.folder) | safetensors.read_tower(base.folder)).values():
        module, _, part = tensor.name.rpartition(".")
        is_scale = part in formats.UNUSED or (module in modules and any(word in part for word in _QUANTISED_PARTS))
        if not is_scale and not safetensors.short_name(tensor.name).startswith("lm_head."):
            outputs.setdefault(tensor.name, _Output(tensor, tensor.dtype))
    return outputs


def _rows_by_tensor(path: KeyPath, matrix: Matrix) -> Iterator[tuple[Tensor | Packed, _Rows]]:
    first = 0
    for tensor, start, rows in matrix.ranges:
        yield tensor, _Rows(start, rows, path, first, matrix.transposed)
        first += rows


def _check(leaves: Mapping[KeyPath, Any], shapes: Mapping[KeyPath, tuple[int, ...]]) -> None:
    left_out = {"mtp", "visual"} - {path[0] for path in leaves}
    problems = [f"{'.'.join(path)} is missing" for path in shapes if path not in leaves and path[0] not in left_out]
    for path, leaf in leaves.items():
        if path not in shapes:
            problems.append(f"{'.'.join(path)} is left over")
        elif tuple(leaf.shape) != shapes[path]:
            problems.append(f"{'.'.join(path)} is {list(leaf.shape)}, not {list(shapes[path])}")
    if problems:
        raise CheckpointError(f"The parameters are not those of the base: {first_few(problems)}")


def _files(outputs: Mapping[str, _Output]) -> dict[str, list[str]]:
    """The tensors of each file."""
    groups: list[list[str]] = []
    room = 0
    for name, output in outputs.items():
        if output.nbytes > room or not groups:
            groups.append([])
            room = FILE_BYTES
        groups[-1].append(name)
        room -= output.nbytes
    if len(groups) == 1:
        return {safetensors.SINGLE: groups[0]}
    return {f"model-{number:05}-of-{len(groups):05}.safetensors": names for number, names in enumerate(groups, 1)}


def _copy_small_files(base: Path, folder: Path, dtype: np.dtype | None) -> None:
    """The tokenizer and the configs, without their word of quantisation."""
    copy_small_files(base, folder, without=SETTINGS_FILES)
    config = settings.read_json(base / "config.json")
    for scope in (config, config.get("text_config") or {}, config.get("vision_config") or {}):
        for name in ("quantization_config", "compression_config"):
            scope.pop(name, None)
        scope |= {name: dtype.name for name in ("dtype", "torch_dtype") if dtype is not None and name in scope}
    write_json(folder / "config.json", config)
