"""The dense MLP, and the mixture of experts that takes its place."""

import jax

from jgdn.model.part import Part
from jgdn.pallas.activation import Activation
from jgdn.pallas.experts import differentiable_experts, experts
from jgdn.pallas.linear import output_projection, swiglu
from jgdn.pallas.weights import Experts, Mlp, Weight


def _declare(part: Part, inner: int, *count: int) -> Mlp:
    width = part.config.hidden_size
    return Mlp(part.weight("gate_up", *count, 2 * inner, width), part.weight("down", *count, width, inner, gain=0.1))


class MLP(Part):
    inner: int = 0

    def setup(self) -> None:
        self.weights = _declare(self, self.inner)

    @property
    def first(self) -> Weight:
        return self.weights.gate_up

    def __call__(self, x: Activation, live: jax.Array | None) -> jax.Array:
        gate_up, down = self.weights
        return self.run(output_projection, self.run(swiglu, x, gate_up, fp8=down.takes_fp8), down)


class MoE(Part):
    def setup(self) -> None:
        c = self.config
        self.router = self.matrix("router", c.num_experts, c.hidden_size)
        self.routed = _declare(self, c.moe_intermediate_size, c.num_experts)
        self.shared_gate = self.matrix("shared_gate", 1, c.hidden_size)
        self.shared = self.child(MLP, inner=c.shared_expert_intermediate_size)

    @property
    def first(self) -> Weight:
        return self.routed.gate_up

    def __call__(self, x: Activation, live: jax.Array | None) -> jax.Array:
        """`live` is None for whole sequences."""
        weights = Experts(self.router, self.shared_gate, self.routed, self.shared.weights)
        if live is None:
            return differentiable_experts(x.dense(), weights, self.config.num_experts_per_tok)[None]
        return self.run(experts, x, weights, live, top_k=self.config.num_experts_per_tok)
