"""What every module shares: its settings, and how it declares weights."""

from typing import Any, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from jgdn.model.config import ModelConfig
from jgdn.model.numerics import FAST, Numerics
from jgdn.pallas.kernels import REFERENCES, Kernels
from jgdn.pallas.op import Op
from jgdn.pallas.weights import Dense, Weight

Child = TypeVar("Child", bound="Part")


class Part(nn.Module):
    config: ModelConfig  # under tensor parallelism, one device's shard
    dtype: Any = jnp.float32  # of the activations, and of the matrices that `init` makes
    kernels: Kernels = REFERENCES
    axis: str | None = None  # the mesh axis that the weights are split over
    numerics: Numerics = FAST

    @nn.nowrap
    def child(self, module: type[Child], /, **fields: Any) -> Child:
        return module(self.config, self.dtype, self.kernels, self.axis, self.numerics, **fields)

    @nn.nowrap
    def run(self, op: Op, *arguments: Any, **constants: Any) -> Any:
        """Runs an op on the best kernel for this call, or else on its reference."""
        return self.kernels(self.numerics.ops.get(op.name, op), *arguments, **constants)

    @nn.nowrap
    def vector(self, name: str, *shape: int, init: Any = nn.initializers.zeros) -> jax.Array:
        return self.param(name, init, shape, jnp.float32)

    @nn.nowrap
    def matrix(self, name: str, *shape: int, gain: float = 0.5) -> jax.Array:
        """[..., out, in]. At first it makes its input `gain` times as large."""
        return self.param(name, nn.initializers.normal(gain * shape[-1] ** -0.5), shape, self.dtype)

    @nn.nowrap
    def weight(self, name: str, *shape: int, gain: float = 0.5) -> Weight:
        """A matrix that the engine may hold in another format."""
        held: Any = self.get_variable("params", name)
        if not isinstance(held, Weight):
            return Dense(self.matrix(name, *shape, gain=gain))
        if held.shape != shape:
            raise ValueError(f"{'/'.join((*self.path, name))} is {held.shape}, where the config implies {shape}")
        return held

    @property
    def is_split(self) -> bool:
        return self.axis is not None and jax.lax.axis_size(self.axis) > 1

    @nn.nowrap
    def all_reduce(self, x: jax.Array) -> jax.Array:
        """Adds up the devices' split-K partials [splits, T, D]. A lone device leaves its own to the next norm."""
        return self.numerics.all_reduce(x, self.axis) if self.axis and self.is_split else x
