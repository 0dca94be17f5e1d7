"""New weights for `update_weights`. All are checked first, and then loaded one parameter at a time."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh

from jgdn.checkpoint import huggingface, safetensors, stream, tables
from jgdn.checkpoint.errors import CheckpointError, first_few
from jgdn.checkpoint.formats.config import QuantConfig
from jgdn.checkpoint.in_memory import InMemory
from jgdn.checkpoint.opening import equal, open_checkpoint, stored_parameters
from jgdn.checkpoint.rounding import quantize
from jgdn.checkpoint.stored import Matrix
from jgdn.checkpoint.tensor import Tensor
from jgdn.checkpoint.vision import Tower, open_tower
from jgdn.model.architectures import parameters
from jgdn.model.config import ModelConfig
from jgdn.model.parameter import KeyPath, Kind, Parameter, is_fp8
from jgdn.pallas.grouped import ROUNDED_INT4, ROUNDED_INT8, Scheme

_SOURCE = Path("The source")
_Found = tuple[Mapping[KeyPath, Matrix], Tower | None]


@dataclass(frozen=True)
class Replacement:
    dtypes: stream.Dtypes  # of the parameters that are replaced
    matrices: Mapping[KeyPath, Matrix]
    on_device: Mapping[KeyPath, jax.Array]  # those that need not pass through the host
    tower: Tower | Mapping[str, Any] | None

    def made(self, parameter: Parameter, mesh: Mesh) -> Any:
        """A parameter's new weight. It is a copy, so that the source may be donated afterwards."""
        dtype, values = self.dtypes[parameter], self.on_device.get(parameter.path)
        if values is None or mesh.size > 1 or parameter.kind is Kind.TABLE:
            return flatten_dict(stream.load({parameter: dtype}, self.matrices, mesh))[parameter.path]
        placed = jax.tree.map(lambda leaf: leaf.sharding, parameter.abstract(dtype, mesh))
        if isinstance(dtype, Scheme) or is_fp8(dtype):
            return jax.device_put(quantize(values, dtype), placed)
        return jax.device_put(values.astype(dtype), placed, may_alias=False)


def replacement(
    source: Any,
    config: ModelConfig,
    dtypes: stream.Dtypes,
    tower: Any,
    overrides: Mapping[str, Any] | None,
    is_part: bool = False,
) -> Replacement:
    """Checks `source` against a loaded model: its parameters' types, and its abstract vision tower if it has one."""
    on_device: dict[KeyPath, Any] = {}
    new_tower: Any
    if isinstance(source, Iterable) and not isinstance(source, str | Mapping):
        source = _gathered(source)
    if isinstance(source, str | os.PathLike):
        matrices, new_tower = _from_checkpoint(source, config, overrides, with_tower=tower is not None)
    elif not isinstance(source, Mapping) or not all(isinstance(name, str) for name in source):
        raise _unknown(source)
    elif any(isinstance(value, Mapping) for value in source.values()):
        tree = dict(source["params"] if source.keys() == {"params"} else source)
        new_tower, leaves = tree.pop("visual", None), flatten_dict(tree)
        wanted = parameters(replace(config, mtp="mtp" in tree))
        matrices = _from_tree(leaves, {p.path: p for p in wanted if p.path in leaves or not is_part})
        on_device = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, jax.Array)}
        if tower is not None and new_tower is not None:
            _from_tree(flatten_dict({"visual": new_tower}), flatten_dict({"visual": tower}))
    else:
        matrices, new_tower = _from_names(source, config, is_part, with_tower=tower is not None)

    replaced = {parameter: dtype for parameter, dtype in dtypes.items() if parameter.path in matrices}
    if not replaced and new_tower is None:
        raise CheckpointError("The source has none of the engine's weights")
    for parameter, dtype in replaced.items():
        stored = matrices[parameter.path].scheme(parameter.shape[-2]) if isinstance(dtype, Scheme) else None
        if isinstance(dtype, Scheme) and dtype not in (ROUNDED_INT4, ROUNDED_INT8, stored):
            raise CheckpointError(
                f"{'.'.join(parameter.path)} is held as its checkpoint quantised it ({dtype.code.name} in groups of "
                f"{dtype.group}), so only a checkpoint that was quantised alike can replace it"
            )
    if isinstance(new_tower, Tower):
        _compare(*(flatten_dict({"visual": tree}) for tree in (new_tower.abstract(np.float32), tower)))
        new_tower.read()
    if isinstance(source, str | os.PathLike):
        stream.check(replaced, matrices)
    return Replacement(replaced, matrices, on_device, None if tower is None else new_tower)


def _unknown(source: Any) -> CheckpointError:
    return CheckpointError(f"New weights are a folder, a tree of parameters or arrays by name, not {source!r:.80}")


def _gathered(pairs: Iterable[Any]) -> dict[str, Any]:
    """Each array is copied to the host as it comes, so that its maker may free or reuse it for the next."""
    arrays: dict[str, Any] = {}
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
            raise _unknown(pair)
        name, values = pair
        if name in arrays:
            raise CheckpointError(f"The source has {name} twice")
        arrays[name] = values.detach().to("cpu", copy=True) if hasattr(values, "detach") else np.array(values)
    return arrays


def _from_checkpoint(source: Any, config: ModelConfig, overrides: Any, with_tower: bool) -> _Found:
    new = open_checkpoint(source, hf_overrides=overrides, kv_scales=bool(config.kv_scales))
    for name in (field.name for field in fields(config) if field.name not in ("mtp", "vision")):
        if (theirs := getattr(new.config, name)) != getattr(config, name):
            raise CheckpointError(f"{source} has {name} {theirs}, and the engine's model {getattr(config, name)}")
    assert new.folder and new.matrices
    tower = open_tower(new.folder, new.config, overrides=overrides) if with_tower else None
    if isinstance(tower, str) and safetensors.read_tower(new.folder):  # the old tower would not suit the new text model
        raise CheckpointError(f"{source}: {tower}")
    return new.matrices, tower if isinstance(tower, Tower) else None


def _from_tree(leaves: Mapping[KeyPath, Any], wanted: Mapping[KeyPath, Any]) -> dict[KeyPath, Matrix]:
    tensors = {path: InMemory.of(".".join(path), leaf) for path, leaf in leaves.items()}
    _compare(tensors, wanted)
    return {path: Matrix.of(tensor) for path, tensor in tensors.items()}


def _from_names(arrays: Mapping[str, Any], config: ModelConfig, is_part: bool, with_tower: bool) -> _Found:
    constants = tables.hash_tensors(config)
    for name, values in arrays.items():
        if (own := constants.get(safetensors.short_name(name))) is not None and values.tolist() != own.tolist():
            raise CheckpointError(f"{name} differs from the engine's model's, and an n-gram hash cannot be replaced")
    arrays = huggingface.without_hashes(arrays, config)
    tensors: dict[str, Tensor] = {name: InMemory.of(name, values) for name, values in arrays.items()}
    text = {name: tensor for name, tensor in tensors.items() if safetensors.is_wanted(name, tower=False)}
    wanted = _named_in(text, config) if is_part else stored_parameters(config, text)
    matrices = huggingface.find_matrices(_SOURCE, text, wanted, QuantConfig())
    embed, head = matrices.get(("embed",)), matrices.get(("head",))
    if config.tie_word_embeddings and head and not (embed and equal(embed, head, config.vocab_size)):
        raise CheckpointError("lm_head.weight differs from the embedding, and the engine's model ties the two")
    visual = {
        safetensors.short_name(name): tensor
        for name, tensor in tensors.items()
        if safetensors.is_wanted(name, tower=True)
    }
    return matrices, Tower.of(config, _SOURCE, visual, QuantConfig()) if visual and with_tower else None


def _named_in(names: Iterable[str], config: ModelConfig) -> list[Parameter]:
    """The parameters of which any tensor is among these. Each must then be there whole."""
    plain = (re.sub(r"experts\.\d+\.", "experts.", safetensors.short_name(name)).split(".") for name in names)
    modules = {".".join(parts[:end]) for parts in plain for end in range(1, len(parts) + 1)}
    return [
        p
        for p in parameters(replace(config, mtp=True, tie_word_embeddings=False))
        if modules & {p.prefix + name for name in (p.fused_name, *(section.name for section in p.sections))}
    ]


def _compare(given: Mapping[KeyPath, Any], wanted: Mapping[KeyPath, Any]) -> None:
    """Refuses paths or shapes that differ."""
    problems = []
    for path in sorted({*given, *wanted}):
        if path not in given or path not in wanted:
            problems.append(f"{'.'.join(path)} is {'left over' if path in given else 'missing'}")
        elif given[path].shape != wanted[path].shape:
            problems.append(f"{'.'.join(path)} is {list(given[path].shape)}, not {list(wanted[path].shape)}")
    if problems:
        raise CheckpointError(f"The parameters do not match the engine's model: {first_few(problems)}")
