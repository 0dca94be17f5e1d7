"""The Gated DeltaNet mixer."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jgdn.common.sizes import BLOCK
from jgdn.model import replay
from jgdn.model.batch import ForwardBatch, Sequences
from jgdn.model.part import Part
from jgdn.pallas.activation import Activation
from jgdn.pallas.conv_prefill import conv_prefill, convolve
from jgdn.pallas.delta_chunk import advance, delta_chunk, gates
from jgdn.pallas.delta_decode import delta_decode
from jgdn.pallas.delta_state import HISTORY, DeltaState, DeltaWeights
from jgdn.pallas.linear import delta_projection, output_projection
from jgdn.pallas.norm import gate_heads, gated_heads, gated_norm
from jgdn.pallas.weights import Dense, Weight


def _memories(_: jax.Array, shape: tuple[int], dtype: Any) -> jax.Array:
    """The heads start by remembering from about 150 tokens down to 12."""
    return jnp.linspace(-5, -2.5, shape[0], dtype=dtype)


class GatedDeltaNet(Part):
    def setup(self) -> None:
        c, heads = self.config, self.config.linear_num_value_heads
        values = heads * c.linear_value_head_dim
        self.qkvz = self.weight("qkvz", c.conv_channels + values, c.hidden_size)  # q | k | v | z
        self.ba = self.matrix("ba", 2 * heads, c.hidden_size)  # b | a
        self.small = DeltaWeights(
            self.vector("conv", HISTORY + 1, c.conv_channels, init=nn.initializers.normal(0.3)),
            self.vector("A_log", heads),
            self.vector("dt_bias", heads, init=_memories),
            self.vector("norm", c.linear_value_head_dim, init=nn.initializers.ones),
        )
        self.out = self.weight("out", c.hidden_size, values, gain=0.1)

    @property
    def first(self) -> Weight:
        return self.qkvz

    def __call__(self, x: Activation, state: Any, batch: ForwardBatch | Sequences) -> tuple[jax.Array, Any]:
        qkvz, ba = self.kernels(delta_projection, x, self.qkvz, Dense(self.ba))
        if isinstance(batch, Sequences):
            o = jax.vmap(self._whole)(batch.apart(qkvz), batch.apart(ba)).reshape(len(qkvz), -1)
            gated = Activation(gate_heads(o, qkvz, self.small.norm, self.config.rms_norm_eps))
        elif self.is_deterministic:
            o, state = replay.delta_rule(self.kernels, qkvz, ba, self.small, state, batch)
            eps, fp8 = self.config.rms_norm_eps, self.out.takes_fp8
            gated = self.kernels(gated_heads, o, qkvz, self.small.norm, eps=eps, fp8=fp8)
        else:
            gated, state = self._step(qkvz, ba, state, batch)
        return self.kernels(output_projection, gated, self.out), state

    def _step(
        self, qkvz: jax.Array, ba: jax.Array, state: DeltaState, batch: ForwardBatch
    ) -> tuple[Activation, DeltaState]:
        run, small, eps = self.kernels, self.small, self.config.rms_norm_eps
        gated, state = run(delta_decode, qkvz, ba, small, state, batch.decode, eps=eps, fp8=self.out.takes_fp8)
        if batch.prefill is not None:
            qkv, state = run(conv_prefill, qkvz, small.conv, state, batch.prefill)
            o, state = run(delta_chunk, qkv, ba, small, state, batch.prefill)
            gated = run(gated_norm, o, qkvz, small.norm, batch.prefill.owner, gated, eps=eps)
        return gated, state

    @nn.nowrap
    def _whole(self, qkvz: jax.Array, ba: jax.Array) -> jax.Array:
        """One sequence. The gradient computes each block again, and so keeps only the memory between blocks."""
        c = self.config
        qkv = convolve(jnp.pad(qkvz[:, : c.conv_channels], ((HISTORY, 0), (0, 0))), self.small.conv)
        blocks = [x.reshape(-1, BLOCK, x.shape[1]) for x in (qkv, *gates(ba, self.small))]
        empty = jnp.zeros((c.linear_num_value_heads, c.linear_value_head_dim, c.linear_key_head_dim), jnp.float32)
        return jax.lax.scan(jax.checkpoint(lambda memory, block: advance(memory, *block)), empty, blocks)[1]
