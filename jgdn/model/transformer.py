"""The stack of layers, and the MTP head. Embedding and output head are the caller's, since both share them."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jgdn.device.cache import LayerCache
from jgdn.model.batch import Batch
from jgdn.model.layers import Layer, Part


@partial(jax.jit, static_argnums=0)
def _layer(module: Layer, weights: Any, *inputs: Any) -> Any:
    """Layers are unrolled, which runs far faster than a scan, but each kind is traced and lowered once."""
    return module.apply({"params": weights}, *inputs)


class Transformer(Part):
    def __call__(
        self, x: jax.Array, caches: tuple[LayerCache, ...], batch: Batch
    ) -> tuple[jax.Array, tuple[LayerCache, ...]]:
        """From embeddings [T, D] to hidden states after the final norm."""
        layer, residual, updated = Layer(self.config, self.kernels, parent=None), jnp.zeros_like(x), []
        for index, cache in enumerate(caches):
            x, residual, cache = _layer(layer, self.weights[f"layers_{index}"], x, residual, cache, batch)
            updated.append(cache)
        hidden, _ = self.kernels.add_norm(
            x, residual, self.weights["norm"], eps=self.config.rms_norm_eps, quantize=False
        )
        return hidden.values, tuple(updated)


class MTPHead(Part):
    def __call__(
        self, following: jax.Array, hidden: jax.Array, cache: jax.Array, batch: Batch, keep: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """From the hidden state at t and the embedding of token t + 1, the hidden state that predicts token t + 2."""
        w, eps = self.weights, self.config.rms_norm_eps
        pair = jnp.stack([following, hidden], axis=1).astype(jnp.float32)  # [T, 2, D]
        scale = 1 + jnp.stack([w["embedding_norm"], w["hidden_norm"]])
        pair = pair * jax.lax.rsqrt(jnp.mean(pair**2, axis=-1, keepdims=True) + eps) * scale
        x = pair.astype(hidden.dtype).reshape(len(hidden), -1) @ w["fc"].T
        layer = Layer(self.config, self.kernels, parent=None)
        x, residual, cache = _layer(layer, w["layer"], x, jnp.zeros_like(x), cache, batch, keep)
        return self.kernels.add_norm(x, residual, w["norm"], eps=eps, quantize=False)[0].values, cache
