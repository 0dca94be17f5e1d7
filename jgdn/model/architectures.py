"""The model class that a config picks, and its parameters."""

import functools

from flax.traverse_util import flatten_dict, unflatten_dict

from jgdn.model.config import ModelConfig
from jgdn.model.parameter import Parameter, Params
from jgdn.model.transformer import Transformer

ARCHITECTURES: dict[str, type[Transformer]] = {"qwen3_5": Transformer}  # by `ModelConfig.architecture`


def model_class(config: ModelConfig) -> type[Transformer]:
    return ARCHITECTURES[config.architecture]


@functools.lru_cache(maxsize=16)
def parameters(config: ModelConfig) -> tuple[Parameter, ...]:
    """Those of the text model. Converted checkpoints store them by path, so a path must never change."""
    return tuple(model_class(config)(config, parent=None).parameters())


def parameter_specs(config: ModelConfig, params: Params) -> Params:
    """The PartitionSpecs of a parameter tree, or of a part of one."""
    described = {parameter.path: parameter for parameter in parameters(config)}
    return unflatten_dict({path: described[path].specs(weight) for path, weight in flatten_dict(params).items()})
