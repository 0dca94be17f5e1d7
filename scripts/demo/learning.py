"""The loss, the optimiser and one training step."""

import jax
import jax.numpy as jnp
import optax

from scripts.demo.network import MLP, WIDTH, Weights, predict

DRAFT_WEIGHTS = (0.3, 0.2, 0.15, 0.1)  # one for each unrolled draft step, against 1 for the target
EVALUATED_DRAFTS = 8


def loss(weights: Weights, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The whole loss and the target's part. Drafts learn the target's distribution, since that is what accepts them."""
    target, *drafts = predict(weights, tokens, len(DRAFT_WEIGHTS))
    total = target_loss = _next_token_loss(target, tokens)
    teacher = jax.lax.stop_gradient(jax.nn.softmax(target.astype(jnp.float32))).astype(target.dtype)
    for ahead, (weight, logits) in enumerate(zip(DRAFT_WEIGHTS, drafts, strict=True), 1):
        wanted = jnp.roll(teacher, -ahead, axis=1).astype(jnp.float32)
        total += weight * optax.softmax_cross_entropy(logits.astype(jnp.float32), wanted)[:, :-ahead].mean()
    return total, target_loss


def evaluate(weights: Weights, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The target's loss, and how often each teacher-forced draft is the target's own choice."""
    target, *drafts = predict(weights, tokens, EVALUATED_DRAFTS)
    choice = target.argmax(-1)
    agreement = [(draft.argmax(-1)[:, :-ahead] == choice[:, ahead:]).mean() for ahead, draft in enumerate(drafts, 1)]
    return _next_token_loss(target, tokens), jnp.stack(agreement)


def _next_token_loss(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    wanted = jax.nn.one_hot(jnp.roll(tokens, -1, axis=1), logits.shape[-1])  # fuses, where a gather would scatter back
    return optax.softmax_cross_entropy(logits.astype(jnp.float32), wanted)[:, :-1].mean()


def _orthogonalise(updates: Weights, _: object) -> Weights:
    """Muon's Newton-Schulz step. optax's runs matrix by matrix; zero padding makes it one batch of products."""
    names = [name for name, update in updates.items() if isinstance(update, jax.Array)]  # the rest are masked out
    wide = [updates[name] if len(updates[name]) == WIDTH else updates[name].T for name in names]
    x = jnp.stack([jnp.pad(matrix, ((0, 0), (0, MLP - matrix.shape[1]))) for matrix in wide])
    x /= jnp.linalg.norm(x, axis=(1, 2), keepdims=True) + 1e-12
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    result = dict(updates)
    for name, matrix in zip(names, x, strict=True):
        rows, columns = updates[name].shape
        result[name] = matrix[:, :columns] if rows == WIDTH else matrix[:, :rows].T * (rows / columns) ** 0.5
    return result


def _groups(weights: Weights) -> dict[str, str]:
    return {
        name: "muon" if w.ndim == 2 and min(w.shape) == WIDTH and max(w.shape) <= MLP else "adam"
        for name, w in weights.items()
    }


_MUON = optax.chain(
    optax.trace(0.95, nesterov=True),
    optax.stateless(_orthogonalise),
    optax.add_decayed_weights(0.08),
    optax.scale(-0.012),
)
_ADAM = optax.adamw(4e-3, b2=0.98, weight_decay=0.02)
OPTIMISER = optax.chain(optax.clip_by_global_norm(1.0), optax.multi_transform({"muon": _MUON, "adam": _ADAM}, _groups))


def step(
    weights: Weights, state: optax.OptState, tokens: jax.Array, rate: jax.Array
) -> tuple[Weights, optax.OptState, jax.Array]:
    """One update at `rate` times the peak learning rates. If a gradient is not finite, skips it and reports NaN."""
    gradients, target_loss = jax.grad(loss, has_aux=True)(weights, tokens)
    finite = jnp.isfinite(sum(jnp.sum(gradient**2) for gradient in gradients.values()))
    updates, state = OPTIMISER.update(jax.tree.map(lambda g: jnp.where(finite, g, 0), gradients), state, weights)
    weights = jax.tree.map(lambda w, update: jnp.where(finite, w + rate * update, w), weights, updates)
    return weights, state, jnp.where(finite, target_loss, jnp.nan)
