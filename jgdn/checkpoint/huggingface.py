"""Which Hugging Face tensors make up each parameter. Goes by the tensors that are there, not by the config."""

import logging
import math
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np

from jgdn.checkpoint import formats
from jgdn.checkpoint.errors import CheckpointError, some
from jgdn.checkpoint.formats.declared import Declared
from jgdn.checkpoint.layout import FLOAT32, FP8, Parameter, Place, Tree, parameters, scale_shape
from jgdn.checkpoint.packed import Packed
from jgdn.checkpoint.shards import is_mtp, short_name
from jgdn.checkpoint.stored import Matrix, Run
from jgdn.checkpoint.tensor import Tensor
from jgdn.model.config import ATTENTION, ModelConfig

logger = logging.getLogger(__name__)

# What each key of a parameter's path is called in a checkpoint, where that differs.
_NAMES = {
    "embed": "embed_tokens",
    "head": "lm_head",
    "embedding_norm": "pre_fc_norm_embedding",
    "hidden_norm": "pre_fc_norm_hidden",
    "layer": "layers.0",
    "input_norm": "input_layernorm",
    "post_norm": "post_attention_layernorm",
    "delta": "linear_attn",
    "attention": "self_attn",
    "moe": "mlp",
    "router": "gate",
    "shared": "shared_expert",
    "shared_gate": "shared_expert_gate",
}


class Inventory:
    """Hands out a checkpoint's tensors, and notes every one that is missing, misshapen or never asked for."""

    def __init__(self, source: Path, tensors: dict[str, Tensor], declared: Declared):
        self._source, self._declared = source, declared
        self._tensors = tensors
        self._names: dict[str, str] = {}  # short name -> name on disk, for those not yet taken
        for name in (name for name in tensors if name.rpartition(".")[2] not in formats.UNUSED):
            if (other := self._names.setdefault(short_name(name), name)) != name:
                raise CheckpointError(f"{source} has the same tensor twice, as {other} and {name}")
        layers = [name for short, name in self._names.items() if short.startswith("layers.")]
        self._prefix = layers[0].partition("layers.")[0] if layers else "model."
        self._missing: list[str] = []
        self._faults: list[str] = []

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def has_weight(self, module: str) -> bool:
        return any(f"{module}.{part}" in self for part in ("weight", "weight_packed", "qweight"))

    def weight(self, module: str, *shape: int) -> Tensor | Packed:
        """A module's weight, in whichever format it has."""
        own = formats.Module(
            self._full_name(module),
            shape,
            has=lambda part: f"{module}.{part}" in self,
            peek=lambda part: self._tensors[self._names[f"{module}.{part}"]],
            pop=lambda part: self._tensors[self._names.pop(f"{module}.{part}")],
            declared=self._declared,
        )
        quantised = formats.find(own)
        # Some packers give every module a bias, of zeros.
        if quantised and "bias" in own and not own.peek("bias").whole().any():
            own.pop("bias")
        return quantised or self.take(f"{module}.weight", *shape)

    def take(self, name: str, *shape: int) -> Tensor:
        """A fault is only noted, so that `close` can report them all."""
        stand_in = Tensor(name, self._source, 0, np.dtype(np.float32), shape)
        if name not in self._names:
            self._missing.append(self._full_name(name))
            return stand_in
        full_name = self._names.pop(name)
        tensor = self._tensors[full_name]
        if tensor.dtype.kind in "iu":
            raise CheckpointError(
                f"{full_name} in {tensor.file} has the type {tensor.dtype}, and no scale to read it by"
            )
        if tensor.dtype == FP8:  # despite its name, the scale multiplies
            tensor = replace(tensor, scale=self.take(f"{name}_scale_inv", *scale_shape(shape)))
        if tensor.shape != shape:
            self._faults.append(f"{full_name} is {list(tensor.shape)} where the config implies {list(shape)}")
            return stand_in
        return tensor

    def _full_name(self, name: str) -> str:
        return name if is_mtp(name) or name.startswith(("lm_head", "visual.")) else self._prefix + name

    def close(self) -> None:
        """Refuses what was noted. Left-over MTP tensors are another engine's drafter's, and cannot change a reply."""
        if unused := [self._names.pop(name) for name in list(self._names) if is_mtp(name)]:
            logger.warning("%s has drafter tensors that jgdn does not use: %s", self._source, some(unused))
        problems = [
            f"{title}: {some(names)}"
            for title, names in (
                ("missing tensors", self._missing),
                ("misshapen tensors", self._faults),
                ("left-over tensors", list(self._names.values())),
            )
            if names
        ]
        if problems:
            raise CheckpointError(f"{self._source} does not match the model's config.json: {'; '.join(problems)}")


def find_matrices(
    source: Path, tensors: dict[str, Tensor], config: ModelConfig, wanted: Iterable[Parameter], declared: Declared
) -> dict[Place, Matrix]:
    """Refuses tensors that are not exactly those of the wanted parameters."""
    inventory = Inventory(source, tensors, declared)
    matrices = {
        parameter.path: Matrix(_runs(inventory, config, parameter), transposed=parameter.path[-1] == "conv")
        for parameter in wanted
    }
    inventory.close()
    return matrices


def read_kv_scales(tensors: dict[str, Tensor], config: ModelConfig) -> tuple[tuple[float, float], ...]:
    """`ModelConfig.kv_scales`. Of a scale for each head, the largest is taken. One that is not positive is unset."""
    found = {}
    for name, tensor in tensors.items():
        if match := re.fullmatch(r"(.*)\.self_attn\.(?:\w+\.)?(k|v|kv)_scale", short_name(name)):
            scale = float(replace(tensor, shape=(math.prod(tensor.shape),)).whole().max(initial=0))
            found |= {(match[1], kind): scale for kind in match[2] if scale > 0 and scale != 1}
    layers = [f"layers.{index}" for index, kind in enumerate(config.layer_types) if kind == ATTENTION]
    scales = tuple((found.get((at, "k"), 1.0), found.get((at, "v"), 1.0)) for at in (*layers, "mtp.layers.0"))
    return scales if found else ()


class _Wanted(Inventory):
    """Has every tensor in its plainest form: apart, and not fused."""

    def take(self, name: str, *shape: int) -> Tensor:
        return Tensor(self._full_name(name), Path(), 0, FLOAT32, shape)


def named_tensors(config: ModelConfig, params: Tree) -> dict[str, np.ndarray]:
    """The other way: a tree of plain arrays, as the tensors of a text-only checkpoint."""
    tensors, wanted = {}, _Wanted(Path(), {}, Declared())
    for parameter in parameters(config):
        values = np.asarray(reduce(getitem, parameter.path, params))
        rows, start = (values.T if parameter.path[-1] == "conv" else values).ravel(), 0
        for run in _runs(wanted, config, parameter):
            assert isinstance(run.tensor, Tensor)
            size = math.prod(run.tensor.shape)
            tensors[run.tensor.name], start = rows[start : start + size].reshape(run.tensor.shape), start + size
    return tensors


def _runs(inventory: Inventory, config: ModelConfig, parameter: Parameter) -> list[Run]:
    *modules, name = (_NAMES.get(key, key.replace("layers_", "layers.")) for key in parameter.path)
    module = "".join(f"{key}." for key in modules)
    shape = parameter.shape

    def stack(**rows: int) -> list[Run]:
        return [Run.whole(inventory.weight(module + part, size, shape[-1])) for part, size in rows.items()]

    match name:
        case "qkvz" | "ba" if inventory.has_weight(f"{module}in_proj_{name}"):
            return _unpack_next(config, name, inventory.weight(f"{module}in_proj_{name}", *shape))
        case "qkvz":
            return stack(in_proj_qkv=config.conv_channels, in_proj_z=shape[0] - config.conv_channels)
        case "ba":
            return stack(in_proj_b=shape[0] // 2, in_proj_a=shape[0] // 2)
        case "conv":
            return [Run.whole(inventory.take(f"{module}conv1d.weight", shape[1], 1, shape[0]))]
        case "A_log" | "dt_bias":
            return [Run.whole(inventory.take(module + name, *shape))]
        case "qkv":
            keys = config.num_key_value_heads * config.head_dim
            return stack(q_proj=shape[0] - 2 * keys, k_proj=keys, v_proj=keys)
        case "out":
            return stack(o_proj=shape[0]) if modules[-1] == "self_attn" else stack(out_proj=shape[0])
        case "gate_up" | "down":
            parts = {f"{part}_proj": shape[-2] // len(name.split("_")) for part in name.split("_")}
            if len(shape) == 2:
                return stack(**parts)
            if f"{module}experts.{name}_proj" in inventory:
                return [Run.whole(inventory.take(f"{module}experts.{name}_proj", *shape))]
            if inventory.has_weight(f"{module}experts.{name}_proj"):
                return [Run.whole(inventory.weight(f"{module}experts.{name}_proj", *shape))]
            if inventory.has_weight(f"{module}experts.{next(iter(parts))}"):  # stacked, but the gates apart
                size = shape[1] // len(parts)
                halves = [inventory.weight(f"{module}experts.{part}", shape[0], size, shape[2]) for part in parts]
                return [Run(half, expert * size, size) for expert in range(shape[0]) for half in halves]
            return stack(**{f"experts.{e}.{part}": size for e in range(shape[0]) for part, size in parts.items()})
    return [Run.whole(inventory.weight(module + name, *shape))]


def _unpack_next(config: ModelConfig, name: str, tensor: Tensor | Packed) -> list[Run]:
    """Qwen3-Next stores these rows key head by key head: its q, its k, its value heads' v and z; or their b and a."""
    heads = config.linear_num_key_heads
    group = config.linear_num_value_heads // heads
    key, values = config.linear_key_head_dim, group * config.linear_value_head_dim
    sizes = [key, key, values, values] if name == "qkvz" else [group, group]
    return [
        Run(tensor, head * sum(sizes) + sum(sizes[:part]), size)
        for part, size in enumerate(sizes)
        for head in range(heads)
    ]
