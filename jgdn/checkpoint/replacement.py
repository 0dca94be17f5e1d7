"""New weights for a model that is loaded: every check first, and then one parameter at a time."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh

from jgdn.checkpoint import huggingface, shards, stream
from jgdn.checkpoint.errors import CheckpointError, some
from jgdn.checkpoint.formats.declared import Declared
from jgdn.checkpoint.in_memory import InMemory
from jgdn.checkpoint.opening import equal, open_checkpoint, stored_parameters
from jgdn.checkpoint.stored import Matrix, Run
from jgdn.checkpoint.tensor import Tensor
from jgdn.checkpoint.vision import Tower, open_tower
from jgdn.model.architectures import parameters
from jgdn.model.config import ModelConfig
from jgdn.model.parameter import KeyPath, Parameter, is_fp8
from jgdn.pallas.grouped import ROUNDED_INT4, ROUNDED_INT8, Scheme
from jgdn.pallas.weights import BlockFP8

_SOURCE = Path("The source")
_round_to_fp8 = jax.jit(BlockFP8.of)


@dataclass(frozen=True)
class Replacement:
    dtypes: stream.Dtypes  # of the parameters that are replaced
    matrices: Mapping[KeyPath, Matrix]
    on_device: Mapping[KeyPath, jax.Array]  # those of them that need not go by way of the host
    tower: Tower | Mapping[str, Any] | None

    def made(self, parameter: Parameter, mesh: Mesh) -> Any:
        """In memory of its own, so that the source may be donated afterwards."""
        dtype, values = self.dtypes[parameter], self.on_device.get(parameter.path)
        if values is None or mesh.size > 1:
            return flatten_dict(stream.load({parameter: dtype}, self.matrices, mesh))[parameter.path]
        placed = jax.tree.map(lambda leaf: leaf.sharding, parameter.abstract(dtype, mesh))
        if isinstance(dtype, Scheme):
            return jax.device_put(stream.round_in_groups(values, dtype.code), placed)
        if is_fp8(dtype):
            return jax.device_put(_round_to_fp8(values), placed)
        return jax.device_put(values.astype(dtype), placed, may_alias=False)


def replacement(
    source: Any, config: ModelConfig, dtypes: stream.Dtypes, tower: Any, overrides: Mapping[str, Any] | None
) -> Replacement:
    """`dtypes` are those that the model is held in, and `tower` is its tower's abstract parameters, if it has one."""
    on_device: dict[KeyPath, Any] = {}
    new_tower: Any
    if isinstance(source, str | os.PathLike):
        matrices, new_tower = _from_checkpoint(source, config, overrides)
    elif not isinstance(source, Mapping) or not all(isinstance(name, str) for name in source):
        raise CheckpointError(f"New weights are a folder, a tree of parameters or arrays by name, not {source!r:.80}")
    elif any(isinstance(value, Mapping) for value in source.values()):
        tree = dict(source["params"] if source.keys() == {"params"} else source)
        new_tower, leaves = tree.pop("visual", None), flatten_dict(tree)
        matrices = _from_tree(leaves, config)
        on_device = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, jax.Array)}
    else:
        matrices, new_tower = _from_names(source, config, with_tower=tower is not None)

    replaced = {parameter: dtype for parameter, dtype in dtypes.items() if parameter.path in matrices}
    for parameter, dtype in replaced.items():
        if isinstance(dtype, Scheme) and dtype not in (
            ROUNDED_INT4,
            ROUNDED_INT8,
            matrices[parameter.path].scheme(parameter.shape[-2]),
        ):
            raise CheckpointError(
                f"{'.'.join(parameter.path)} is held as its checkpoint quantised it ({dtype.code.name} in groups of "
                f"{dtype.group}), so only a checkpoint that was quantised alike can replace it"
            )
    if tower is not None and new_tower is not None:
        given = new_tower.abstract(np.float32) if isinstance(new_tower, Tower) else new_tower
        _compare(*({("visual", *path): x.shape for path, x in flatten_dict(tree).items()} for tree in (given, tower)))
        if isinstance(new_tower, Tower):
            new_tower.read()
        else:
            for name, leaf in flatten_dict({"visual": new_tower}, sep=".").items():
                InMemory.of(name, leaf)
    if isinstance(source, str | os.PathLike):
        stream.check(replaced, matrices)
    return Replacement(replaced, matrices, on_device, None if tower is None else new_tower)


def _from_checkpoint(source: Any, config: ModelConfig, overrides: Any) -> tuple[Mapping[KeyPath, Matrix], Tower | None]:
    new = open_checkpoint(source, hf_overrides=overrides, kv_scales=bool(config.kv_scales))
    for name in (field.name for field in fields(config) if field.name not in ("mtp", "vision")):
        if (theirs := getattr(new.config, name)) != getattr(config, name):
            raise CheckpointError(f"{source} has {name} {theirs}, and the engine's model {getattr(config, name)}")
    assert new.matrices is not None
    tower = open_tower(new.folder, new.config, overrides=overrides)
    return new.matrices, tower if isinstance(tower, Tower) else None


def _from_tree(leaves: Mapping[KeyPath, Any], config: ModelConfig) -> dict[KeyPath, Matrix]:
    held = {path: InMemory.of(".".join(path), leaf) for path, leaf in leaves.items()}
    wanted = parameters(replace(config, mtp=any(path[0] == "mtp" for path in held)))
    _compare({path: tensor.shape for path, tensor in held.items()}, {p.path: p.shape for p in wanted})
    return {path: Matrix([Run.whole(tensor)]) for path, tensor in held.items()}


def _from_names(
    arrays: Mapping[str, Any], config: ModelConfig, with_tower: bool
) -> tuple[Mapping[KeyPath, Matrix], Tower | None]:
    tensors: dict[str, Tensor] = {name: InMemory.of(name, values) for name, values in arrays.items()}
    text = {name: tensor for name, tensor in tensors.items() if shards.is_wanted(name, tower=False)}
    matrices = huggingface.find_matrices(_SOURCE, text, stored_parameters(config, text), Declared())
    embed = matrices["embed",]
    if config.tie_word_embeddings and ("head",) in matrices and not equal(embed, matrices["head",], config.vocab_size):
        raise CheckpointError("lm_head.weight differs from the embedding, and the engine's model ties the two")
    visual = {shards.short_name(name): tensor for name, tensor in tensors.items() if shards.is_wanted(name, tower=True)}
    return matrices, Tower.of(config, _SOURCE, visual, Declared()) if visual and with_tower else None


def _compare(given: Mapping[KeyPath, tuple[int, ...]], wanted: Mapping[KeyPath, tuple[int, ...]]) -> None:
    def problems() -> Iterator[str]:
        for path in sorted({*given, *wanted}):
            name, theirs, ours = ".".join(path), given.get(path), wanted.get(path)
            if theirs is None or ours is None:
                yield f"{name} is {'missing' if theirs is None else 'left over'}"
            elif theirs != ours:
                yield f"{name} is {list(theirs)}, not {list(ours)}"

    if found := list(problems()):
        raise CheckpointError(f"The parameters do not match the engine's model: {some(found)}")
