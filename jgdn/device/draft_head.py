"""The drafter's cheap copy of the output head, and how a draft is drawn from it.

Reading the real head once for each draft would cost more than the drafts save. So a copy with two bits a weight ranks
the whole vocabulary, and the real head scores only the finalists: the best token of each of `STRIPES` parts of it.

Two bits alone lose a trained model's best token up to a fifth of the time, because a few directions dominate both its
head and its hidden states. Those are scored exactly, as a low-rank term, and only the rest is quantised.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from jgdn.common.sizes import round_up
from jgdn.device import sampling
from jgdn.device.packing import Rows, in_eights
from jgdn.model.sharding import AXIS
from jgdn.pallas.draft_head import stripe_winners
from jgdn.pallas.kernels import Kernels
from jgdn.pallas.noise import Noise
from jgdn.pallas.weights import DraftHead, TwoBit, typed

STRIPES = 128
TRAILING_ROWS = 2_048  # the special tokens
OUTLIERS = 8  # the channels that the final norm amplifies most, where hidden states have their outliers
COMPONENTS = 8  # the leading principal components of the head's other channels
SAMPLED_ROWS = 4_096  # from which the head's statistics are estimated
ERROR = 0.6  # the scale of the drafter's errors, in logits: a lead of this much makes a draft e times as likely


SPECS = DraftHead(P(), P(AXIS), TwoBit(P(AXIS), P(AXIS)), P(), P(AXIS))


def draftable(vocab: int, leading: int | None, devices: int) -> jax.Array:
    """Token ids, some repeated to fill the stripes. Neighbours, which often compete, go to different ones."""
    leading = min(leading or vocab, vocab)
    count = min(leading + TRAILING_ROWS, vocab)
    index = jnp.arange(round_up(count, STRIPES * devices)) % count
    return jnp.where(index < leading, index, index + vocab - count).reshape(-1, STRIPES).T.ravel()


def build(head: Any, norm_gain: jax.Array, ids: jax.Array) -> DraftHead:
    """`norm_gain` f32[D] is what the norm before the head multiplies each channel by."""
    weight, channels = typed(head), head.shape[1]
    sample = weight.rows(ids[:: -(-len(ids) // SAMPLED_ROWS)], 0).astype(jnp.float32)
    mean = sample.mean(axis=0)
    outliers = jax.nn.one_hot(lax.top_k(jnp.abs(norm_gain), OUTLIERS)[1], channels)
    starts = Noise()((COMPONENTS, channels), jnp.float32)
    rest, components = lax.scan(_remove_leading_component, (sample - mean) * (1 - outliers.sum(axis=0)), starts)
    basis, scale = jnp.concatenate([outliers, components]).astype(jnp.bfloat16), jnp.sqrt((rest * rest).mean(axis=0))

    def compress(stripe: jax.Array) -> tuple[jax.Array, TwoBit]:
        rows = weight.rows(stripe, 0) - mean
        coefficients = (rows @ basis.T).astype(jnp.bfloat16)
        residual = rows - coefficients.astype(jnp.float32) @ basis
        return coefficients, TwoBit.of(jnp.where(scale > 0, residual / scale, 0))

    stripes = lax.map(compress, ids.reshape(STRIPES, -1))
    coefficients, residual = jax.tree.map(lambda x: x.reshape(len(ids), *x.shape[2:]), stripes)
    return DraftHead(basis, coefficients, residual, scale, ids)


def _remove_leading_component(rows: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
    """By power iteration. LAPACK can hang on a CPU that has as many JAX devices as threads."""

    def iterate(_: jax.Array, direction: jax.Array) -> jax.Array:
        direction = (rows @ direction) @ rows
        return direction / (jnp.linalg.vector_norm(direction) + 1e-30)

    direction = lax.fori_loop(0, 8, iterate, start)
    return rows - jnp.outer(rows @ direction, direction), direction


def finalists(
    kernels: Kernels, head: DraftHead, hidden: jax.Array, rows: Rows, position: jax.Array, stripes: int = STRIPES
) -> jax.Array:
    """i32[R, stripes]: each stripe's likeliest winner. `hidden` has the rows' states, and then padding for the kernel.

    A row with a short top-k takes them without noise, so that its finalists hold nearly all of that top-k.
    """
    keys = tuple(in_eights(key.ravel()) for key in sampling.noise_keys(rows.seed, position[:, None]))
    temperature = in_eights(jnp.where(sampling.is_short(rows.top_k), 0, rows.temperature))
    return head.ids[kernels(stripe_winners, hidden, head, keys, temperature, stripes=stripes)[: len(position)]]


def draw(logits: jax.Array, ids: jax.Array, rows: Rows, position: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The finalist that the row's min-p, top-k, top-p and noise pick, from their exact logits f32[R, STRIPES], and then
    the runners-up: i32[R, count]. With them, the chance that the model draws each.

    A finalist that was picked with noise is a sample from its stripe, so the filters count it for the whole stripe. The
    mean of the noisy scores estimates a stripe's log mass, since each is Gumbel-distributed around that.
    """
    temperature = jnp.where(rows.temperature > 0, rows.temperature, 1)[:, None]
    scores = logits + sampling.noise(rows, position[:, None], ids[:, None])[:, 0]
    peak = logits.max(axis=1, keepdims=True)
    odds = jnp.exp((logits - peak) / temperature)
    stripe_mass = jnp.exp((scores.mean(axis=1, keepdims=True) - peak) / temperature - np.euler_gamma)
    mass = jnp.maximum(odds, jnp.where(sampling.is_short(rows.top_k)[:, None], 0, stripe_mass))

    def above(values: jax.Array) -> jax.Array:
        return jnp.where(logits[:, None, :] > logits[:, :, None], values[:, None, :], 0).sum(axis=2)

    top_k, top_p, tokens = rows.top_k[:, None], rows.top_p[:, None], (mass + 1e-30) / (odds + 1e-30)
    kept = (odds >= rows.min_p[:, None]) & ((top_k == 0) | (above(tokens) < top_k - 0.5))
    kept &= (top_p >= 1) | (above(mass) < top_p * jnp.where(kept, mass, 0).sum(axis=1, keepdims=True))
    allowed = jnp.where(kept, scores, -jnp.inf)
    if count == 1:
        return jnp.take_along_axis(ids, allowed.argmax(axis=1, keepdims=True), axis=1), jnp.ones_like(peak)
    # A token that the filters drop must first take the place of the last that they keep, and then beat the others.
    floor = jnp.where(kept, logits, jnp.inf).min(axis=1, keepdims=True)
    best, rival = (x.max(axis=1, keepdims=True) for x in (allowed, jnp.where(logits > floor, scores, -jnp.inf)))
    odds = jnp.exp(jnp.where(kept, scores - best, logits - floor + jnp.minimum(scores - rival, 0)) / ERROR)
    chosen, index = sampling.top_k_by_rank(odds, count)
    return jnp.take_along_axis(ids, index, axis=1), chosen / odds.sum(axis=1, keepdims=True)
