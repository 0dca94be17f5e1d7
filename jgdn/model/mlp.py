"""The dense MLP, and the mixture of experts that replaces it in MoE models."""

from typing import Any

import flax.linen as nn
import jax

from jgdn.model.parameter import COLUMNS, Kind, Parameter, Section
from jgdn.model.part import Members, Part
from jgdn.pallas.activation import Activation
from jgdn.pallas.experts import experts
from jgdn.pallas.linear import output_projection, swiglu
from jgdn.pallas.sequences import experts_sequences
from jgdn.pallas.weights import Experts, Mlp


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
        return self.run(output_projection, self.run(swiglu, x, self.gate_up, fp8=self.down.takes_fp8), self.down)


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
        return self.run(experts, x, weights, live, top_k=self.config.num_experts_per_tok)
