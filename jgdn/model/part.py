"""What every module shares: its settings, and how it declares weights."""

import functools
from typing import Any, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from jgdn.model.config import ModelConfig
from jgdn.pallas.deterministic import Deterministic
from jgdn.pallas.kernels import REFERENCES, Kernels
from jgdn.pallas.weights import Dense, Weight

Child = TypeVar("Child", bound="Part")


class Part(nn.Module):
    config: ModelConfig  # under tensor parallelism, one device's share
    dtype: Any = jnp.float32  # of the activations, and of the matrices that `init` makes
    kernels: Kernels | Deterministic = REFERENCES
    axis: str | None = None  # the mesh axis that the weights are split over

    @nn.nowrap
    def child(self, module: type[Child], /, **fields: Any) -> Child:
        return module(self.config, self.dtype, self.kernels, self.axis, **fields)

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

    @property
    def is_deterministic(self) -> bool:
        return isinstance(self.kernels, Deterministic)

    @nn.nowrap
    def sum_shares(self, x: jax.Array) -> jax.Array:
        """Adds up the devices' partial sums [shares, T, D]. A lone device leaves its own to the next norm."""
        if not self.is_split:
            return x
        if self.is_deterministic:  # an all-reduce chooses its order by the size of its array
            return _add_in_order(jax.lax.all_gather(_add_in_order(x), self.axis))[None]
        return jax.lax.psum(x.sum(axis=0, keepdims=True), self.axis)


def _add_in_order(terms: jax.Array) -> jax.Array:
    return functools.reduce(jnp.add, terms.astype(jnp.float32)).astype(terms.dtype)
