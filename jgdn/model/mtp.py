"""The multi-token prediction head, which makes the drafts."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jgdn.model.batch import ForwardBatch, Sequences
from jgdn.model.layer import Layer
from jgdn.model.parameter import Kind, Parameter
from jgdn.model.part import Members, Part
from jgdn.pallas.activation import Activation
from jgdn.pallas.linear import output_projection
from jgdn.pallas.norm import add_norm, normalize
from jgdn.pallas.weights import Dense


class MTPHead(Part):
    @nn.nowrap
    def describe(self) -> Members:
        width = self.config.hidden_size
        return {
            "fc": Parameter.of(Kind.MATRIX, "fc", width, 2 * width),
            **{f"{name}_norm": Parameter.norm(f"pre_fc_norm_{name}", width) for name in ("embedding", "hidden")},
            "norm": Parameter.norm("norm", width),
            "layer": ("layers.0.", self.child(Layer)),
        }

    def __call__(
        self,
        following: jax.Array,
        hidden: jax.Array,
        cache: Any,
        batch: ForwardBatch | Sequences,
        keep: jax.Array | None,
    ) -> tuple[jax.Array, Any]:
        """From the hidden state at t and the embedding of token t + 1, the hidden state that predicts token t + 2."""
        eps, norms = self.config.rms_norm_eps, jnp.stack([self.embedding_norm, self.hidden_norm])
        pair = normalize(jnp.stack([following, hidden], axis=1), eps) * (1 + norms)  # [T, 2, D]
        x = self.run(output_projection, Activation(pair.astype(self.dtype).reshape(len(hidden), -1)), Dense(self.fc))
        x, residual, cache = self.layer.traced_once(x, jnp.zeros_like(x[0]), cache, batch, keep)
        return self.run(add_norm, x, residual, self.norm, eps=eps, fp8=False)[0].values, cache
