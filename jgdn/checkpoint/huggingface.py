"""Finding each parameter among a Hugging Face checkpoint's tensors, in whichever form they have."""

import logging
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict

from jgdn.checkpoint import formats, tables
from jgdn.checkpoint.errors import CheckpointError, first_few
from jgdn.checkpoint.formats.config import QuantConfig
from jgdn.checkpoint.packed import Packed
from jgdn.checkpoint.safetensors import is_mtp, short_name
from jgdn.checkpoint.stored import Matrix, RowRange
from jgdn.checkpoint.tensor import FLOAT32, FP8, Tensor
from jgdn.model.architectures import parameters
from jgdn.model.config import ATTENTION, ModelConfig
from jgdn.model.parameter import ROWS, KeyPath, Kind, Parameter, Params, scale_shape

logger = logging.getLogger(__name__)


class Inventory:
    """Hands out a checkpoint's tensors, and notes every one that is missing, misshapen or never asked for."""

    def __init__(self, source: Path, tensors: dict[str, Tensor], quant: QuantConfig):
        self._source, self._quant = source, quant
        self.left: dict[str, Tensor] = {}  # those not yet taken, by short name
        for name, tensor in tensors.items():
            if name.rpartition(".")[2] in formats.UNUSED:
                continue
            if (other := self.left.setdefault(short_name(name), tensor)) is not tensor:
                raise CheckpointError(f"{source} has the same tensor twice, as {other.name} and {name}")
        layers = [tensor.name for short, tensor in self.left.items() if short.startswith("layers.")]
        self._prefix = layers[0].partition("layers.")[0] if layers else "model."
        self._faults: dict[str, list[str]] = {"missing": [], "misshapen": []}
        self._tables: dict[str, list[Tensor]] = {}

    def has_weight(self, module: str) -> bool:
        return any(f"{module}.{part}" in self.left for part in ("weight", "weight_packed", "qweight"))

    def weight(self, module: str, *shape: int) -> Tensor | Packed:
        """A module's weight, in whichever format it has."""
        own = formats.Module(module, _full_name(module, self._prefix), shape, self.left, self._quant)
        quantised = formats.find(own)
        # Some packers give every module a bias, of zeros.
        if quantised and "bias" in own and not own.peek("bias").whole().any():
            del self.left[f"{module}.bias"]
        return replace(quantised, name=f"{own.name}.weight") if quantised else self.take(f"{module}.weight", *shape)

    def table_rows(self, module: str, first: int, rows: int, width: int) -> Matrix:
        """One head's rows of an n-gram table."""
        if module not in self._tables:
            self._tables[module] = tables.take_table(self.left, module, width)
        if not self._tables[module]:
            return Matrix.of(self.take(f"{module}.shard_0.weight", rows, width))
        return tables.head_rows(self._tables[module], first, rows)

    def take(self, name: str, *shape: int) -> Tensor:
        """A plain or block FP8 tensor. A fault is only noted, so that `close` can report them all."""
        stand_in = Tensor(name, self._source, 0, FLOAT32, shape)
        if (tensor := self.left.pop(name, None)) is None:
            self._faults["missing"].append(_full_name(name, self._prefix))
            return stand_in
        if tensor.dtype.kind in "iu":
            raise CheckpointError(f"{tensor.name} in {tensor.file} has the type {tensor.dtype}, and no scale")
        if tensor.dtype == FP8:  # despite its name, the scale multiplies
            tensor = replace(tensor, scale=self.take(f"{name}_scale_inv", *scale_shape(shape)))
        if tensor.shape != shape:
            fault = f"{tensor.name} is {list(tensor.shape)} where the config implies {list(shape)}"
            self._faults["misshapen"].append(fault)
        return tensor if tensor.shape == shape else stand_in

    def close(self) -> None:
        """Refuses what was noted. Left-over MTP tensors are another engine's drafter's, and cannot change a reply."""
        if unused := [tensor.name for name, tensor in self.left.items() if is_mtp(name)]:
            logger.warning("%s has drafter tensors that jgdn does not use: %s", self._source, first_few(unused))
        faults = self._faults | {"left-over": [tensor.name for name, tensor in self.left.items() if not is_mtp(name)]}
        if problems := [f"{kind} tensors: {first_few(names)}" for kind, names in faults.items() if names]:
            raise CheckpointError(f"{self._source} does not match the model's config.json: {'; '.join(problems)}")


def find_matrices(
    source: Path, tensors: dict[str, Tensor], wanted: Iterable[Parameter], quant: QuantConfig
) -> dict[KeyPath, Matrix]:
    """Refuses tensors that are not exactly those of the wanted parameters."""
    inventory = Inventory(source, tensors, quant)
    matrices = {p.path: _find(inventory, p) for p in wanted}
    inventory.close()
    return matrices


def without_hashes(tensors: Mapping[str, Any], config: ModelConfig) -> dict[str, Any]:
    """All but the constants of the n-gram hashes, which belong to the config."""
    constants = tables.hash_tensors(config)
    return {name: tensor for name, tensor in tensors.items() if short_name(name) not in constants}


def read_kv_scales(tensors: dict[str, Tensor], config: ModelConfig) -> tuple[tuple[float, float], ...]:
    """`ModelConfig.kv_scales`. Of a scale for each head, the largest is taken. One that is not positive is unset."""
    found: dict[tuple[str, str], float] = {}
    for name, tensor in tensors.items():
        if match := re.fullmatch(r"(.*)\.self_attn\.(?:\w+\.)?(k|v|kv)_scale", short_name(name)):
            scale = float(replace(tensor, shape=(math.prod(tensor.shape),)).whole().max(initial=0))
            found |= {(match[1], kind): scale for kind in match[2] if scale > 0 and scale != 1}
    layers = [f"layers.{index}" for index, kind in enumerate(config.layer_types) if kind == ATTENTION]
    scales = tuple((found.get((at, "k"), 1.0), found.get((at, "v"), 1.0)) for at in (*layers, "mtp.layers.0"))
    return scales if found else ()


def named_tensors(config: ModelConfig, params: Params) -> dict[str, np.ndarray]:
    """A tree of plain arrays as the tensors of a text-only checkpoint, with nothing fused or stacked."""
    leaves = flatten_dict(params)
    tensors = {_full_name(name, "model."): values for name, values in tables.hash_tensors(config).items()}
    for parameter in parameters(config):
        values, shapes = np.asarray(leaves[parameter.path]), _unfused(parameter)
        if parameter.kind is Kind.TABLE:  # each head's rows go into the one tensor of all
            name, end = _full_name(next(iter(shapes)), "model."), parameter.first_row + len(values)
            table = tensors.get(name, values[:0])
            tensors[name] = np.pad(table, ((0, max(0, end - len(table))), (0, 0)))
            tensors[name][parameter.first_row : end] = values
            continue
        ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
        parts = np.split((values.T if _is_convolution(parameter) else values).ravel(), ends[:-1])
        for (name, shape), part in zip(shapes.items(), parts, strict=True):
            tensors[_full_name(name, "model.")] = part.reshape(shape)
    return tensors


def _full_name(name: str, prefix: str) -> str:
    return name if name.startswith(("mtp.", "lm_head", "visual.")) else prefix + name


def _is_convolution(parameter: Parameter) -> bool:
    """It is [width, channels] in the model, and [channels, 1, width] in a checkpoint."""
    return parameter.kind is Kind.SMALL and len(parameter.shape) == 2


def _module_rows(parameter: Parameter) -> dict[str, int]:
    """The modules that a matrix, or each of its experts, is stored as, with the rows of each."""
    if parameter.split != ROWS:
        return {parameter.sections[0].name: parameter.shape[-2]}
    return {name: sum(s.units * s.width for s in own) for name, own in groupby(parameter.sections, lambda s: s.name)}


def _unfused(parameter: Parameter) -> dict[str, tuple[int, ...]]:
    """The names and shapes of its tensors where nothing is fused or stacked, in the order of its rows."""
    shape, prefix = parameter.shape, parameter.prefix
    if parameter.kind is Kind.SMALL:
        return {prefix + parameter.sections[0].name: (shape[1], 1, shape[0]) if _is_convolution(parameter) else shape}
    owners = [f"{prefix}{expert}." for expert in range(shape[0])] if len(shape) == 3 else [prefix]
    return {f"{at}{name}.weight": (rows, shape[-1]) for at in owners for name, rows in _module_rows(parameter).items()}


def _find(inventory: Inventory, parameter: Parameter) -> Matrix:
    """Where a parameter's rows are, in whichever form the checkpoint has: fused, stacked over experts, or neither."""
    shape, prefix = parameter.shape, parameter.prefix
    if parameter.kind is Kind.SMALL:
        ((name, stored_shape),) = _unfused(parameter).items()
        return Matrix.of(inventory.take(name, *stored_shape), transposed=_is_convolution(parameter))
    if parameter.kind is Kind.TABLE:
        return inventory.table_rows(prefix + parameter.sections[0].name, parameter.first_row, *shape)
    modules = _module_rows(parameter)
    fused = prefix + (parameter.fused_name or parameter.sections[0].name)
    if len(shape) == 3 and fused in inventory.left:  # transformers' stacked experts are bare tensors, not modules
        return Matrix.of(inventory.take(fused, *shape))
    if parameter.fused_name and inventory.has_weight(fused):
        tensor, groups = inventory.weight(fused, *shape), range(parameter.fused_groups)
        if len(groups) == 1:
            return Matrix.of(tensor)
        sizes = [section.units * section.width // len(groups) for section in parameter.sections]
        starts = np.cumsum([0, *sizes]).tolist()
        return Matrix([RowRange(tensor, g * starts[-1] + starts[i], n) for i, n in enumerate(sizes) for g in groups])
    if len(shape) == 3 and inventory.has_weight(prefix + next(iter(modules))):
        stacks = [(inventory.weight(prefix + name, shape[0], rows, shape[2]), rows) for name, rows in modules.items()]
        return Matrix([RowRange(stack, e * rows, rows) for e in range(shape[0]) for stack, rows in stacks])
    return Matrix.of(*(inventory.weight(n.removesuffix(".weight"), *own) for n, own in _unfused(parameter).items()))
