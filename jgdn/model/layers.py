"""One decoder layer and its parts: `x += mixer(norm(x))`, then `x += mlp(norm(x))`."""

from typing import Any

import flax.linen as nn
import jax

from jgdn.device.cache import DeltaState, LayerCache
from jgdn.model.batch import Batch
from jgdn.model.config import ModelConfig
from jgdn.model.sharding import AXIS
from jgdn.pallas.activation import Activation
from jgdn.pallas.backend import Kernels


class Part(nn.Module):
    config: ModelConfig
    kernels: Kernels

    @property
    def weights(self) -> Any:
        return self.variables["params"]


def is_fp8(linear: Any) -> bool:
    """Then whatever feeds this product also quantises its input, which saves a launch."""
    return "scale" in linear


def sum_shares(x: jax.Array) -> jax.Array:
    """Add up the devices' parts of a product. On one device its own parts [parts, T, D] are left to the next norm."""
    if jax.lax.axis_size(AXIS) == 1:
        return x
    return jax.lax.psum(x.reshape(-1, *x.shape[-2:]).sum(axis=0), AXIS)


class GatedDeltaNet(Part):
    def __call__(self, x: Activation, state: DeltaState, batch: Batch) -> tuple[jax.Array, DeltaState]:
        k, w = self.kernels, self.weights
        qkvz, ba = k.delta_projection(x, w["qkvz"], w["ba"])
        qkv, window = k.conv_decode(qkvz, w["conv"], state.window, batch.decode)
        if batch.prefill is not None:
            qkv, window = k.conv_prefill(qkvz, w["conv"], window, batch.prefill, qkv)
        inputs = qkv, ba, w["A_log"], w["dt_bias"]
        o, memory, pending = k.delta_recurrent(*inputs, state.memory, state.pending, batch.decode)
        if batch.prefill is not None:
            o, memory = k.delta_chunk(*inputs, memory, batch.prefill, o)
        gated = k.gated_norm(o, qkvz, w["norm"], eps=self.config.rms_norm_eps, quantize=is_fp8(w["out"]))
        return k.output_projection(gated, w["out"]), DeltaState(window, memory, pending)


class GatedAttention(Part):
    def __call__(self, x: Activation, cache: jax.Array, batch: Batch) -> tuple[jax.Array, jax.Array]:
        k, w = self.kernels, self.weights
        qkv = k.linear(x, w["qkv"])
        q, cache = k.kv_write(
            qkv, w["q_norm"], w["k_norm"], batch.cos, batch.sin, batch.destination, cache, eps=self.config.rms_norm_eps
        )
        o = k.attention_decode(q, cache, batch.pages, batch.decode)
        if batch.prefill is not None:
            o = k.attention_prefill(q, cache, batch.pages, batch.prefill, o)
        gated = k.gated_output(o, qkv, head_dim=self.config.head_dim, quantize=is_fp8(w["out"]))
        return k.output_projection(gated, w["out"]), cache


class Layer(Part):
    """Takes and returns the stream as a last output and a residual, since each norm does the addition before it."""

    @nn.compact
    def __call__(
        self, x: jax.Array, residual: jax.Array, cache: Any, batch: Batch, keep: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array, LayerCache]:
        """With `keep`, only those tokens go on past the mixer."""
        k, w, eps = self.kernels, self.weights, self.config.rms_norm_eps
        if "delta" in w:
            mixer, first = GatedDeltaNet(self.config, k, name="delta"), w["delta"]["qkvz"]
        else:
            mixer, first = GatedAttention(self.config, k, name="attention"), w["attention"]["qkv"]  # type: ignore[assignment]
        normed, residual = k.add_norm(x, residual, w["input_norm"], eps=eps, quantize=is_fp8(first))
        x, cache = mixer(normed, cache, batch)
        live = batch.live
        if keep is not None:
            x, residual, live = x[:, keep], residual[keep], live[keep]

        mlp = w["moe"] if "moe" in w else w["mlp"]
        normed, residual = k.add_norm(sum_shares(x), residual, w["post_norm"], eps=eps, quantize=is_fp8(mlp["gate_up"]))
        if "moe" in w:
            x = k.experts(normed, mlp, live, top_k=self.config.num_experts_per_tok)
        else:
            x = k.output_projection(k.swiglu(normed, mlp["gate_up"], quantize=is_fp8(mlp["down"])), mlp["down"])
        return sum_shares(x), residual, cache
