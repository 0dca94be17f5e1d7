"""The Gated DeltaNet layers' cache for each request, and the small weights that go with it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import struct

from jgdn.common.sizes import MAX_ACCEPTED
from jgdn.pallas.noise import Noise

HISTORY = 3  # the inputs before a token that its convolution reads
L2_EPSILON = 1e-6
HALVES = 2  # under `deterministic`, each half of a head's values has its own scale, and its own pending k and α
LEAST_SCALE = 2.0**-30


class DeltaWeights(NamedTuple):
    conv: Any  # f32[HISTORY + 1, C]  the last tap is on the current token
    A_log: Any  # f32[H]
    dt_bias: Any  # f32[H]
    norm: Any  # f32[V]

    def random(self, noise: Noise) -> "DeltaWeights":
        """From heads that forget at once to heads that hardly do."""
        rates = jnp.linspace(-6.0, 1.0, self.A_log.shape[0])
        return DeltaWeights(noise.like(self.conv, 0.5), rates, noise.like(self.dt_bias), noise.like(self.norm))


def pending_capacity(width: int) -> int:
    """N: the lines of the pending list. Those past MAX_ACCEPTED only hold a tree's nodes until a path is accepted."""
    return max(width, MAX_ACCEPTED)


class DeltaState(struct.PyTreeNode):
    """Every such layer's state in one set of arrays, and which layer is meant."""

    window: Any  # [L, S, HISTORY + W, C]  the convolution's inputs, each at its position modulo the length
    recurrent: Any  # f32[L, S, H, V, K]  the recurrent state; float32, since rounding here compounds with every token
    # The tokens that are not in the recurrent state yet. Each value head has its own keys, so that no two share data.
    update: Any  # [L, S, H, N, K + V]  k, then w
    decay: Any  # f32[L, S, H, N]  α
    layer: Any = None  # i32[1]  data and not a constant, so that all layers share one kernel
    scale: Any = None  # f32[L, S, 2 H]  under `deterministic`, the state is `recurrent` times this

    def example(self, noise: Noise, slots: int) -> "DeltaState":
        """A small pool of this kind, in the second of two layers."""

        def make(x: Any, size: float) -> Any:
            return noise((2, slots, *x.shape[2:]), x.dtype, size)

        decay = 0.9 + make(self.decay, 0.05)
        scale = None if self.scale is None else 0.5 + make(self.scale, 0.2)
        return DeltaState(
            make(self.window, 1), make(self.recurrent, 0.1), make(self.update, 0.2), decay, jnp.ones(1, int), scale
        )
