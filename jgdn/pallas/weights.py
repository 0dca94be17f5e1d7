"""A weight matrix [..., out, in], in each format that the device holds."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from jgdn.common.sizes import GROUP
from jgdn.pallas.grouped import Grouped
from jgdn.pallas.noise import Noise

FP8 = jnp.float8_e4m3fn
WITH_VALUES = 2  # in place of True, as the `fp8` of an op that makes an activation: it is to have both forms


class Dense(struct.PyTreeNode):
    w: Any

    takes_fp8: ClassVar[bool] = False  # then whatever feeds its matmul also rounds the input, which saves a launch

    @property
    def shape(self) -> tuple[int, ...]:
        return self.w.shape

    def dense(self, dtype: Any) -> jax.Array:
        return self.w.astype(dtype)

    def rows(self, ids: jax.Array, missing: float) -> jax.Array:
        """[..., in], for ids [...]. A row that it does not have is all `missing`."""
        return jnp.asarray(self.w).at[ids].get(mode="fill", fill_value=missing, wrap_negative_indices=False)

    def random(self, noise: Noise) -> "Dense":
        """One of the same shape, whose matmul keeps the size of its input."""
        return Dense(noise.like(self.w, self.shape[-1] ** -0.5))


class BlockFP8(struct.PyTreeNode):
    w: Any  # e4m3
    scale: Any  # f32[..., out / GROUP, in / GROUP]  multiplies one square block

    takes_fp8: ClassVar[bool] = True

    @property
    def shape(self) -> tuple[int, ...]:
        return self.w.shape

    def dense(self, dtype: Any) -> jax.Array:
        scale = jnp.repeat(jnp.repeat(self.scale, GROUP, axis=-2), GROUP, axis=-1)
        return (self.w.astype(jnp.float32) * scale).astype(dtype)

    def rows(self, ids: jax.Array, missing: float) -> jax.Array:
        return Dense(self.dense(jnp.float32)).rows(ids, missing)

    def random(self, noise: Noise) -> "BlockFP8":
        return BlockFP8(noise.like(self.w, 64), jnp.exp(noise.like(self.scale, 0.3)) * (self.shape[-1] ** -0.5 / 64))


class RowFP8(struct.PyTreeNode):
    """A table whose rows are looked up and never multiplied."""

    w: Any  # e4m3[rows, width]
    scale: Any  # f32[rows, 1]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.w.shape

    def dense(self, dtype: Any) -> jax.Array:
        return (self.w.astype(jnp.float32) * self.scale).astype(dtype)


class TwoBit(struct.PyTreeNode):
    """A weight is (q - 1.5) × its row's scale, with q from 0 to 3. Bits 2i and 2i + 1 of a row's bytes hold the i-th
    quarter of its columns, which are padded to a multiple of `COLUMNS`."""

    q: Any  # i8[out, in / 4]
    scale: Any  # f32[out]

    COLUMNS: ClassVar[int] = 4 * GROUP

    @classmethod
    def of(cls, w: jax.Array) -> "TwoBit":
        """Steps of one deviation are best for normal values. The scale then keeps a row's dot product with itself."""
        w = w.astype(jnp.float32)
        step = jnp.sqrt(jnp.mean(w * w, axis=1, keepdims=True)) + 1e-20
        q = jnp.clip(jnp.floor(w / step) + 2, 0, 3)
        scale = (w * w).sum(axis=1) / (((q - 1.5) * w).sum(axis=1) + 1e-20)
        quarters = jnp.split(jnp.pad(q.astype(jnp.int8), ((0, 0), (0, -w.shape[1] % cls.COLUMNS))), 4, axis=1)
        return cls(sum(quarter << 2 * i for i, quarter in enumerate(quarters)), scale)

    def levels(self) -> jax.Array:
        return jnp.concatenate([(self.q >> 2 * i) & 3 for i in range(4)], axis=1).astype(jnp.float32) - 1.5

    def random(self, noise: Noise) -> "TwoBit":
        return TwoBit(noise.like(self.q, 73), jnp.exp(noise.like(self.scale, 0.3)))


class DraftHead(struct.PyTreeNode):
    """head[ids] ≈ coefficients @ basis + residual × channel_scale, plus one row that moves every logit alike."""

    basis: Any  # bf16[rank, D]
    coefficients: Any  # bf16[N, rank]
    residual: TwoBit  # [N, D]
    channel_scale: Any  # f32[D]
    ids: Any  # i32[N]  the token of each row


Weight = Dense | BlockFP8 | Grouped


class LowRank(struct.PyTreeNode):
    """A weight with a LoRA adapter's update: base + b a. Only the ops' references take it."""

    base: "Weight | LowRank"
    a: Any  # [..., rank, in]
    b: Any  # [..., out, rank]

    takes_fp8: ClassVar[bool] = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    def dense(self, dtype: Any) -> jax.Array:
        return (self.base.dense(jnp.float32) + jnp.matmul(self.b, self.a, precision="highest")).astype(dtype)


class Updates(struct.PyTreeNode):
    """The LoRA factors of several adapters for one matrix, side by side along the rank. Each has some of its W columns.

    A fused matrix has a part for each of PEFT's modules: a run of B's rows, which multiplies that part's rows of A.
    """

    a: Any  # [..., parts × W, in]
    b: Any  # [..., out rounded up to GROUP, W]  times the adapter's scale
    parts: tuple[int, ...] = struct.field(pytree_node=False)  # the rows of each
    columns: Any = None  # [T, W]  in a step: not 0 where a column is of that token's adapter


class Shrunk(NamedTuple):
    """A matmul by an `Adapted` weight, with B still to be applied."""

    y: Any  # [splits, T, out]  partial sums of x Wᵀ
    h: Any  # [splits, T, parts × W]  and of x Aᵀ
    updates: Updates


class Adapted(struct.PyTreeNode):
    """A weight to which each token of a step adds its own adapter's update. `pallas/lora.py` multiplies by it."""

    base: Any  # as it is in a parameter tree
    updates: Updates

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    @property
    def takes_fp8(self) -> int:
        """The factors multiply the values that were not rounded."""
        return typed(self.base).takes_fp8 and WITH_VALUES


def typed(param: Any) -> Any:
    """In a parameter tree a dense weight is a bare array, as the tools of JAX's users expect."""
    return param if isinstance(param, Weight | Adapted) else Dense(param)


def unadapted(param: Any) -> Any:
    return param.base if isinstance(param, Adapted) else param


class Mlp(NamedTuple):
    gate_up: Any  # a Weight: the gate's rows, then the others
    down: Any


class Experts(NamedTuple):
    router: Any  # [E, D]
    shared_gate: Any  # [1, D]. Without it the shared expert adds nothing
    routed: Mlp  # with a leading E
    shared: Mlp
