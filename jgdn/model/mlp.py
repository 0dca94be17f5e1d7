"""The dense MLP, and the mixture of experts that replaces it in MoE models."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jgdn.model.parameter import COLUMNS, Kind, Parameter, Section
from jgdn.model.part import Members, Part
from jgdn.pallas.activation import Activation
from jgdn.pallas.experts import experts
from jgdn.pallas.linear import output_projection, swiglu
from jgdn.pallas.lora import lora_experts, lora_logits
from jgdn.pallas.sequences import experts_sequences
from jgdn.pallas.weights import Adapted, Experts, Mlp, typed, unadapted


def _swiglu(width: int, inner: int, *experts: int) -> Members:
    stored: Any = {"prefix": "experts." if experts else ""}
    gate_up = [Section("gate_proj", inner), Section("up_proj", inner)]
    return {
        "gate_up": Parameter.fused(Kind.LINEAR, gate_up, width, *experts, fused_name="gate_up_proj", **stored),
        "down": Parameter.of(Kind.LINEAR, "down_proj", *experts, width, inner, split=COLUMNS, gain=0.1, **stored),
    }


class MLP(Part):
    inner: int = 0

    @nn.nowrap
    def describe(self) -> Members:
        return _swiglu(self.config.hidden_size, self.inner)

    def __call__(self, x: Activation, live: jax.Array | None) -> jax.Array:
        x = x.up_to_last(live)
        hidden = self.run(swiglu, x, self.gate_up, fp8=self.down.takes_fp8)
        return self.run(output_projection, hidden.replace(length=x.length), self.down)


class MoE(Part):
    @nn.nowrap
    def describe(self) -> Members:
        c = self.config
        return {
            "router": Parameter.of(Kind.MATRIX, "gate", c.num_experts, c.hidden_size),
            **_swiglu(c.hidden_size, c.moe_intermediate_size, c.num_experts),
            "shared": ("shared_expert.", self.child(MLP, inner=c.shared_expert_intermediate_size)),
            "shared_gate": Parameter.of(Kind.MATRIX, "shared_expert_gate", 1, c.hidden_size),
        }

    def __call__(self, x: Activation, live: jax.Array | None) -> jax.Array:
        """`live` is None for whole sequences."""
        weights = Experts(self.router, self.shared_gate, *(Mlp(mlp.gate_up, mlp.down) for mlp in (self, self.shared)))
        if live is None:
            y, logits = self.run(experts_sequences, x.dense(), weights, top_k=self.config.num_experts_per_tok)
            self.sow("intermediates", "router_logits", logits)
            return y[None]
        if any(isinstance(w, Adapted) for w in (self.router, self.shared_gate, *weights.routed, *weights.shared)):
            return self._adapted(x, weights, live)
        return self.run(experts, x, weights, live, top_k=self.config.num_experts_per_tok)

    def _adapted(self, x: Activation, weights: Experts, live: jax.Array) -> jax.Array:
        """The shared expert runs as a dense MLP. The others keep their usual kernels if no adapter can reach them."""
        top_k, values = self.config.num_experts_per_tok, x.dense()

        def logits(w: Any) -> jax.Array:
            return self.run(lora_logits, values, unadapted(w), getattr(w, "updates", None))

        if any(isinstance(w, Adapted) for w in (self.router, *weights.routed)):
            routed = self.run(lora_experts, x, logits(self.router), weights.routed, live, top_k=top_k)
        else:
            plain = Mlp(*(typed(unadapted(w)) for w in weights.shared))
            routed = self.run(experts, x, weights._replace(shared_gate=None, shared=plain), live, top_k=top_k)
        shared = jax.nn.sigmoid(logits(self.shared_gate)) * self.shared(x, live)
        return jnp.concatenate([routed, shared.astype(routed.dtype)])
