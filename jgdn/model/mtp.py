"""The multi-token prediction head, which makes the drafts."""

from typing import Any

import jax
import jax.numpy as jnp

from jgdn.model.batch import ForwardBatch, Sequences
from jgdn.model.layer import Layer
from jgdn.model.part import Part
from jgdn.pallas.activation import Activation
from jgdn.pallas.linear import output_projection
from jgdn.pallas.norm import add_norm, normalize
from jgdn.pallas.weights import Dense


class MTPHead(Part):
    def setup(self) -> None:
        width = self.config.hidden_size
        self.input_norms = self.vector("embedding_norm", width), self.vector("hidden_norm", width)
        self.fc = self.matrix("fc", width, 2 * width)
        self.layer = self.child(Layer)
        self.norm = self.vector("norm", width)

    def __call__(
        self,
        following: jax.Array,
        hidden: jax.Array,
        cache: Any,
        batch: ForwardBatch | Sequences,
        keep: jax.Array | None,
    ) -> tuple[jax.Array, Any]:
        """From the hidden state at t and the embedding of token t + 1, the hidden state that predicts token t + 2."""
        eps = self.config.rms_norm_eps
        pair = normalize(jnp.stack([following, hidden], axis=1), eps) * (1 + jnp.stack(self.input_norms))  # [T, 2, D]
        x = self.run(output_projection, Activation(pair.astype(self.dtype).reshape(len(hidden), -1)), Dense(self.fc))
        x, residual, cache = self.layer.traced_once(x, jnp.zeros_like(x[0]), cache, batch, keep)
        return self.run(add_norm, x, residual, self.norm, eps=eps, fp8=False)[0].values, cache
