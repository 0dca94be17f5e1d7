"""The loss, the optimiser and one training step."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jgdn.checkpoint import open_checkpoint
from jgdn.model.parameter import Params
from jgdn.model.transformer import Transformer

CONFIG = open_checkpoint("demo").config
MODEL = Transformer(CONFIG, jnp.bfloat16)  # its matmuls are in bfloat16, whatever the type of the weights
DRAFT_WEIGHTS = (0.3, 0.2, 0.15, 0.1)  # one for each unrolled draft step, against 1 for the target
EVALUATED_DRAFTS = 8


def initial_weights() -> Params:
    return jax.jit(MODEL.clone(dtype=jnp.float32).init)(jax.random.key(0), jnp.zeros((1, 1), jnp.int32))["params"]


def predict(weights: Params, tokens: jax.Array, drafts: int, model: Transformer = MODEL) -> Any:
    """Logits f32[B, T, vocab] of the model and then of each draft."""
    return model.apply({"params": weights}, method=lambda m: list(map(m.logits, m.predict(tokens, drafts))))


def loss(weights: Params, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The whole loss and the target's part. Drafts learn the target's distribution, since that is what accepts them."""
    target, *drafts = predict(weights, tokens, len(DRAFT_WEIGHTS))
    total = target_loss = _next_token_loss(target, tokens)
    teacher = jax.lax.stop_gradient(jax.nn.softmax(target))
    for ahead, (weight, logits) in enumerate(zip(DRAFT_WEIGHTS, drafts, strict=True), 1):
        wanted = jnp.roll(teacher, -ahead, axis=1)
        total += weight * optax.softmax_cross_entropy(logits, wanted)[:, :-ahead].mean()
    return total, target_loss


def evaluate(weights: Params, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The target's loss, and how often each teacher-forced draft is the target's own choice."""
    target, *drafts = predict(weights, tokens, EVALUATED_DRAFTS)
    choice = target.argmax(-1)
    agreement = [(draft.argmax(-1)[:, :-ahead] == choice[:, ahead:]).mean() for ahead, draft in enumerate(drafts, 1)]
    return _next_token_loss(target, tokens), jnp.stack(agreement)


def _next_token_loss(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    wanted = jax.nn.one_hot(jnp.roll(tokens, -1, axis=1), logits.shape[-1])  # fuses, where a gather would scatter back
    return optax.softmax_cross_entropy(logits, wanted)[:, :-1].mean()


def _by_muon(weights: Params) -> Params:
    """Picks the weights that Muon trains: the layers' large matrices, which are [out, in]. Adam takes the rest."""
    matrix = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=0)
    large = jax.tree.map(lambda w: matrix if w.ndim == 2 and min(w.shape) >= CONFIG.hidden_size else None, weights)
    return large | {"embed": None}


OPTIMISER = optax.chain(
    optax.clip_by_global_norm(1.0),
    optax.contrib.muon(
        0.012,
        weight_decay=0.08,
        adam_learning_rate=4e-3,
        adam_b2=0.98,
        adam_weight_decay=0.02,
        muon_weight_dimension_numbers=_by_muon,
    ),
)


def step(
    weights: Params, state: optax.OptState, tokens: jax.Array, rate: jax.Array
) -> tuple[Params, optax.OptState, jax.Array]:
    """One update at `rate` times the peak learning rates. If a gradient is not finite, skips it and reports NaN."""
    gradients, target_loss = jax.grad(loss, has_aux=True)(weights, tokens)
    finite = jnp.isfinite(sum(jnp.sum(gradient**2) for gradient in jax.tree.leaves(gradients)))
    updates, state = OPTIMISER.update(jax.tree.map(lambda g: jnp.where(finite, g, 0), gradients), state, weights)
    weights = jax.tree.map(lambda w, update: jnp.where(finite, w + rate * update, w), weights, updates)
    return weights, state, jnp.where(finite, target_loss, jnp.nan)
