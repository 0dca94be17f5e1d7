"""A matmul's input, in the model's type or in FP8 with one scale for each token and group of columns."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jgdn.common.sizes import BLOCK, FP8_MAX, GROUP
from jgdn.pallas.noise import Noise
from jgdn.pallas.weights import FP8

SCALE_RUN = 32  # scales are copied in runs of this many tokens, so their array is longer by one run
LONG_BUFFER = 512  # tokens. In a shorter one, skipping its dead end would save less than looking for it costs


class Activation(struct.PyTreeNode):
    """It has one form or both. Asked for FP8, a Hopper kernel gives it; any other gives `values` all the same."""

    values: Any  # [T, K]
    fp8: Any = None  # e4m3[T, K]
    scale: Any = None  # f32[K / GROUP, T + SCALE_RUN]
    length: Any = None  # i32[1]  past so many tokens, a matmul may leave its result unset

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.fp8 if self.values is None else self.values).shape

    @property
    def dtype(self) -> Any:
        return jnp.bfloat16 if self.values is None else self.values.dtype

    def up_to_last(self, live: jax.Array | None) -> "Activation":
        """With the `length` of the blocks that hold all `live` tokens, so that a part-filled bucket costs less."""
        if live is None or len(live) < LONG_BUFFER:
            return self
        ends = jnp.minimum((jnp.arange(len(live)) // BLOCK + 1) * BLOCK, len(live))
        return self.replace(length=jnp.where(live, ends, BLOCK).max(keepdims=True))

    def dense(self) -> jax.Array:
        return self.rounded().astype(self.dtype) if self.values is None else self.values

    def rounded(self) -> jax.Array:
        """f32[T, K]: what an FP8 matmul will see of it."""
        if self.fp8 is None:
            return self.values.astype(jnp.float32)
        return self.fp8.astype(jnp.float32) * jnp.repeat(self.scale[:, : len(self.fp8)].T, GROUP, axis=1)

    def holding(self, x: jax.Array) -> "Activation":
        """`x`, in the forms that this one has."""
        values = None if self.values is None else x.astype(self.dtype)
        if self.fp8 is None:
            return Activation(values)
        groups = x.astype(jnp.float32).reshape(len(x), -1, GROUP)
        scale = jnp.maximum(jnp.abs(groups).max(axis=2), 1e-30) / FP8_MAX
        fp8 = (groups / scale[..., None]).astype(FP8).reshape(x.shape)
        return Activation(values, fp8, jnp.pad(scale.T, ((0, 0), (0, SCALE_RUN))))

    def random(self, noise: Noise) -> "Activation":
        length = None if self.length is None else jnp.array(self.shape[:1])
        return self.holding(noise(self.shape, self.dtype)).replace(length=length)
