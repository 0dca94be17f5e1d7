"""`Part`: the base of every module of the model."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jgdn.model.config import ModelConfig
from jgdn.model.numerics import FAST, Numerics
from jgdn.model.parameter import Kind, Parameter
from jgdn.pallas import lora
from jgdn.pallas.kernels import REFERENCES, Kernels
from jgdn.pallas.op import Op
from jgdn.pallas.weights import Adapted, Dense, LowRank, RowFP8, Weight

Members = dict[str, "Parameter | tuple[str, Part]"]  # a submodule comes with the prefix of its names in a checkpoint


class Part(nn.Module):
    config: ModelConfig  # under tensor parallelism, one device's shard
    dtype: Any = jnp.float32  # of the activations
    kernels: Kernels = REFERENCES
    axis: str | None = None  # the mesh axis that the weights are split over
    numerics: Numerics = FAST
    param_dtype: Any = None  # of the matrices that `init` makes, if it is not `dtype`
    remat: bool = True  # whether a layer's gradient computes it again, from its input
    spare_bytes: int = 0  # if all layers' matmuls' results fit in so many, those are kept and not computed again

    @nn.nowrap
    def describe(self) -> Members:
        """Its parameters and submodules, by their keys in the tree. Each becomes an attribute of that name."""
        return {}

    def setup(self) -> None:
        for key, member in self.describe().items():
            setattr(self, key, self._declare(key, member) if isinstance(member, Parameter) else member[1])

    @nn.nowrap
    def parameters(self) -> Iterator[Parameter]:
        """Its own and its submodules', each with its path and prefix."""
        for key, member in self.describe().items():
            prefix, found = ("", [member]) if isinstance(member, Parameter) else (member[0], member[1].parameters())
            yield from (replace(each, path=(key, *each.path), prefix=prefix + each.prefix) for each in found)

    @nn.nowrap
    def child(self, module: Any, /, **fields: Any) -> Any:
        """A submodule with this one's settings, unless `fields` has others."""
        names = "dtype", "kernels", "axis", "numerics", "param_dtype", "remat", "spare_bytes"
        settings = {name: getattr(self, name) for name in names}
        return module(self.config, **(settings | fields))

    @nn.nowrap
    def run(self, op: Op, *arguments: Any, **constants: Any) -> Any:
        """Runs an op on the best kernel for this call, or else on its reference."""
        if any(isinstance(each, Adapted) for each in arguments):
            return lora.matmul_with_updates(self, op, *arguments, **constants)
        return self.kernels(self.numerics.ops.get(op.name, op), *arguments, **constants)

    @nn.nowrap
    def has_kernel(self, op: Op, *arguments: Any, **constants: Any) -> bool:
        return self.kernels.serves(self.numerics.ops.get(op.name, op), *arguments, **constants)

    @nn.nowrap
    def _declare(self, key: str, parameter: Parameter) -> Any:
        """An array, or a `Weight` if the engine may hold it in another format."""
        shape = parameter.shape
        if parameter.kind is Kind.SMALL:
            return self.param(key, parameter.init, shape, jnp.float32)
        held: Any = self.get_variable("params", key)
        if not isinstance(held, Weight | LowRank | Adapted | RowFP8):
            dtype = self.dtype if self.param_dtype is None else self.param_dtype
            matrix = self.param(key, nn.initializers.normal(parameter.gain * shape[-1] ** -0.5), shape, dtype)
            return matrix if parameter.kind is Kind.MATRIX else Dense(matrix)
        if held.shape != shape:
            raise ValueError(f"{'/'.join((*self.path, key))} is {held.shape}, where the config implies {shape}")
        return held

    @property
    def is_split(self) -> bool:
        return self.axis is not None and jax.lax.axis_size(self.axis) > 1

    @nn.nowrap
    def all_reduce(self, x: jax.Array) -> jax.Array:
        """Adds up the devices' split-K partials [splits, T, D]. A lone device leaves its own to the next norm."""
        return self.numerics.all_reduce(x, self.axis) if self.axis and self.is_split else x
