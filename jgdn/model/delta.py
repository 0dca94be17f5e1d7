"""The Gated DeltaNet layer kind. Its cache is a recurrent state for each slot, and the tokens pending beside it."""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jax.nn.initializers import normal, ones
from jax.sharding import PartitionSpec as P

from jgdn.common.sizes import MAX_ACCEPTED
from jgdn.model.batch import ForwardBatch, Sequences
from jgdn.model.config import ModelConfig
from jgdn.model.mixer import CacheSizes, Mixer
from jgdn.model.parameter import COLUMNS, Kind, Parameter, Section
from jgdn.model.part import Members
from jgdn.model.sharding import AXIS
from jgdn.pallas.activation import Activation
from jgdn.pallas.conv_prefill import conv_prefill
from jgdn.pallas.conv_sequences import conv_sequences
from jgdn.pallas.delta_chunk import delta_chunk
from jgdn.pallas.delta_decode import delta_decode
from jgdn.pallas.delta_sequences import delta_sequences
from jgdn.pallas.delta_state import HISTORY, DeltaState, DeltaWeights, pending_capacity
from jgdn.pallas.kernels import REFERENCES
from jgdn.pallas.linear import delta_projection, output_projection
from jgdn.pallas.move_lines import move_lines
from jgdn.pallas.norm import gate_heads, gated_norm
from jgdn.pallas.rows import DecodeRows
from jgdn.pallas.weights import typed

BY_CHANNEL, BY_HEAD = P(None, None, None, AXIS), P(None, None, AXIS)


def _initial_dt_bias(_: jax.Array, shape: tuple[int], dtype: Any) -> jax.Array:
    """The heads start by remembering from about 150 tokens down to 12."""
    return jnp.linspace(-5, -2.5, shape[0], dtype=dtype)


class GatedDeltaNet(Mixer):
    NAME, PREFIX, INPUT = "delta", "linear_attn.", "qkvz"
    CACHE_SPECS = DeltaState(BY_CHANNEL, BY_HEAD, BY_HEAD, BY_HEAD)
    READS_BFLOAT16 = True  # for the gates
    VERIFIES_TREES = True

    @nn.nowrap
    def describe(self) -> Members:
        c, heads, width = self.config, self.config.linear_num_value_heads, self.config.hidden_size
        keys, values = (c.linear_num_key_heads, c.linear_key_head_dim), (heads, c.linear_value_head_dim)
        qkvz = [*(Section("in_proj_qkv", *size) for size in (keys, keys, values)), Section("in_proj_z", *values)]
        ba = [Section(f"in_proj_{gate}", heads) for gate in "ba"]
        conv = tuple(section._replace(name="conv1d.weight") for section in qkvz[:3])
        groups = c.linear_num_key_heads  # Qwen3-Next stores its fused projections key head by key head
        return {
            "qkvz": Parameter.fused(Kind.LINEAR, qkvz, width, fused_name="in_proj_qkvz", fused_groups=groups),
            "ba": Parameter.fused(Kind.MATRIX, ba, width, fused_name="in_proj_ba", fused_groups=groups),
            "conv": Parameter(Kind.SMALL, (HISTORY + 1, c.conv_channels), conv, COLUMNS, init=normal(0.3)),
            "A_log": Parameter.of(Kind.SMALL, "A_log", heads, split=COLUMNS),
            "dt_bias": Parameter.of(Kind.SMALL, "dt_bias", heads, split=COLUMNS, init=_initial_dt_bias),
            "norm": Parameter.norm("norm", c.linear_value_head_dim, init=ones),  # the one norm that does not add 1
            "out": Parameter.of(Kind.LINEAR, "out_proj", width, math.prod(values), split=COLUMNS, gain=0.1),
        }

    @property
    def small(self) -> DeltaWeights:
        return DeltaWeights(self.conv, self.A_log, self.dt_bias, self.norm)

    @property
    def gating(self) -> dict[str, Any]:
        """The constants of its gated norm."""
        return {"eps": self.config.rms_norm_eps, "gate": self.config.output_gate_type}

    def __call__(self, x: Activation, state: Any, batch: ForwardBatch | Sequences) -> tuple[jax.Array, Any]:
        qkvz, ba = self.run(delta_projection, x, self.qkvz, typed(self.ba))
        if isinstance(batch, Sequences):
            gated = Activation(gate_heads(self._forward(qkvz, ba, batch), qkvz, self.norm, **self.gating))
        else:
            gated, state = self._step(qkvz, ba, state, batch)
        return self.run(output_projection, gated.replace(length=x.length), self.out), state

    def _step(self, qkvz: jax.Array, ba: jax.Array, state: Any, batch: ForwardBatch) -> tuple[Activation, Any]:
        run, small, gating = self.run, self.small, self.gating
        gated, state = run(delta_decode, qkvz, ba, small, state, batch.decode, fp8=self.out.takes_fp8, **gating)
        if batch.prefill is not None:
            qkv, state = run(conv_prefill, qkvz, small.conv, state, batch.prefill)
            o, state = run(delta_chunk, qkv, ba, small, state, batch.prefill)
            gated = run(gated_norm, o, qkvz, small.norm, batch.prefill.owner, gated, **gating)
        return gated, state

    def _forward(self, qkvz: jax.Array, ba: jax.Array, batch: Sequences) -> jax.Array:
        """The convolution and the delta rule over whole sequences: their output [T, Hv V], before the gate."""
        c, position = self.config, batch.position
        qkv = self.run(conv_sequences, batch.unflatten(qkvz), self.conv, position)
        o = self.run(delta_sequences, qkv, batch.unflatten(ba), self.small, position, key_dim=c.linear_key_head_dim)
        return o.reshape(len(qkvz), -1)

    @staticmethod
    def empty_cache(config: ModelConfig, layers: int, sizes: CacheSizes) -> Any:
        keys, values = config.linear_key_head_dim, config.linear_value_head_dim
        heads, pending = (layers, sizes.slots, config.linear_num_value_heads), pending_capacity(sizes.width)
        return DeltaState(
            jnp.zeros((layers, sizes.slots, HISTORY + sizes.width, config.conv_channels), sizes.dtype),
            jnp.zeros((*heads, values, keys), jnp.float32),
            jnp.zeros((*heads, pending, keys + values), sizes.dtype),
            jnp.zeros((*heads, pending), jnp.float32),
        )

    @staticmethod
    def fold(cache: Any, rows: DecodeRows) -> tuple[jax.Array, jax.Array]:
        """When the pending list is full. A request that has ended folds too, so that its state can be cached."""
        folds = (rows.pending + rows.width > MAX_ACCEPTED) | (rows.count == 0)
        return folds, jnp.where(folds, 0, rows.pending)

    @staticmethod
    def keep_path(run: Callable[..., Any], cache: Any, batch: ForwardBatch, path: jax.Array) -> Any:
        rows, depth = batch.decode, jnp.arange(path.shape[1])

        def moved(run: Callable[..., Any], data: jax.Array, first: jax.Array) -> jax.Array:
            lines = data.shape[3]
            source, target = (rows.slot[:, None] * lines + (first[:, None] + node) % lines for node in (path, depth))
            return run(move_lines, data, source, jnp.where(path < 0, -1, target))

        listed = jnp.where(rows.fold > 0, 0, rows.pending)
        return cache.replace(
            window=moved(run, cache.window[:, :, None], rows.position)[:, :, 0],
            update=moved(run, cache.update, listed),
            decay=moved(REFERENCES, cache.decay[..., None], listed)[..., 0],  # too small for a kernel
        )

    @staticmethod
    def snapshot(cache: Any, slot: jax.Array, position: jax.Array) -> tuple[jax.Array, ...]:
        return cache.recurrent[:, slot], cache.window[:, slot][:, _history(cache, position)]

    @staticmethod
    def restore(cache: Any, slot: jax.Array, position: jax.Array, snapshot: tuple[jax.Array, ...]) -> Any:
        state, history = snapshot
        window = cache.window[:, slot].at[:, _history(cache, position)].set(history)
        return cache.replace(
            window=lax.dynamic_update_index_in_dim(cache.window, window, slot, 1),
            recurrent=lax.dynamic_update_index_in_dim(cache.recurrent, state, slot, 1),
        )


def _history(cache: Any, position: jax.Array) -> jax.Array:
    """Where the convolution's ring buffer holds the inputs just before `position`."""
    return (position + jnp.arange(-HISTORY, 0)) % cache.window.shape[2]
