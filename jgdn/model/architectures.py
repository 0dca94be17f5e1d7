"""The model class that a config picks, and its parameters."""

import functools

from flax.traverse_util import flatten_dict, unflatten_dict

from jgdn.model.config import ModelConfig
from jgdn.model.mixer import Mixer
from jgdn.model.numerics import Numerics
from jgdn.model.parameter import Kind, Parameter, Params
from jgdn.model.qwen4 import Qwen4
from jgdn.model.transformer import Transformer

ARCHITECTURES: dict[str, type[Transformer]] = {"qwen3_5": Transformer, "qwen4": Qwen4}  # by `config.architecture`


def model_class(config: ModelConfig) -> type[Transformer]:
    return ARCHITECTURES[config.architecture]


def layer_kinds(config: ModelConfig, numerics: Numerics) -> dict[str, type[Mixer]]:
    """Each kind of layer that has a cache, by the key of that cache."""
    return model_class(config).LAYER.kinds(config, numerics)


@functools.lru_cache(maxsize=16)
def parameters(config: ModelConfig) -> tuple[Parameter, ...]:
    """Those of the text model. Converted checkpoints store them by path, so a path must never change."""
    return tuple(model_class(config)(config, parent=None).parameters())


def without_tables(config: ModelConfig, params: Params) -> Params:
    """The weights that a step multiplies by. Of an n-gram table it reads only a few rows."""
    tables = {parameter.path for parameter in parameters(config) if parameter.kind is Kind.TABLE}
    return unflatten_dict({path: weight for path, weight in flatten_dict(params).items() if path not in tables})


def parameter_specs(config: ModelConfig, params: Params) -> Params:
    """The PartitionSpecs of a parameter tree, or of a part of one."""
    described = {parameter.path: parameter for parameter in parameters(config)}
    return unflatten_dict({path: described[path].specs(weight) for path, weight in flatten_dict(params).items()})
