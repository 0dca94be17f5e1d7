"""From logits f32[R, W, vocab] to tokens.

A token is the argmax of its scaled logit plus Gumbel noise keyed by (seed, position, token id). The draw is thus the
same in any batch and however the position was reached, which is what lets speculation keep the answer. Each filter
comes down to a floor under the logits, found without sorting the vocabulary.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jgdn.common.table import DEFAULT_MAX_LOGPROBS
from jgdn.device.cache import Penalties
from jgdn.device.packing import Rows
from jgdn.model.numerics import FAST, Numerics, order_free_sum
from jgdn.pallas.float_order import flip_negative
from jgdn.pallas.noise import mix

MAX_VOCAB = 2**22  # above any token id
SHORTLIST = 64  # a top-k up to this is exact from the largest logits alone
FEW_DRAWS = 16  # for fewer, noise for the whole vocabulary is too little work to branch around
FAN = 16  # logits in a group
UNLESS_ALONE = -1e30  # the logit of a token that is drawn only if a grammar allows nothing else


class Filters(NamedTuple):
    """What top-k, top-p and min-p leave of the logits."""

    floor: Any  # f32[R, W]  the least logit that may be drawn
    largest: Any  # f32[R, W, N]  the shortlist, in falling order
    ids: Any  # i32[R, W, N]

    @classmethod
    def none(cls, rows: int, width: int, vocab: int) -> "Filters":
        shape = rows, width, min(SHORTLIST, vocab)
        return cls(np.full(shape[:2], -np.inf, np.float32), np.zeros(shape, np.float32), np.zeros(shape, np.int32))


@partial(jax.jit, static_argnames="rough")
def gumbel(seed: jax.Array, positions: jax.Array, ids: jax.Array, *, rough: bool = False) -> jax.Array:
    """f32[R, W, N] from seed u32[R, 2], positions i32[R, W] and token ids i32[N] or i32[R, 1 or W, N]."""
    first = mix(mix(positions.astype(jnp.uint32) + mix(seed[:, 1:] ^ jnp.uint32(0x9E3779B9))) ^ seed[:, :1])
    offset = mix(seed[:, 1:] + jnp.uint32(1))
    # A token whose id equalled the offset would cancel the second key, and get the same bits at every position.
    second = mix(first + jnp.where(offset < MAX_VOCAB, ~offset, offset))
    bits = mix(mix(ids.astype(jnp.uint32) + first[..., None]) ^ second[..., None])
    return rough_gumbel_of(bits) if rough else gumbel_of(bits)


def gumbel_of(bits: jax.Array) -> jax.Array:
    """Small uniforms make the large noise, and float32 resolves those finely: rare tokens keep their true odds."""
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -jnp.log(-jnp.log1p(-uniform))


def rough_gumbel_of(bits: jax.Array) -> jax.Array:
    """Within 0.15 of `gumbel_of` but for the lowest twentieth, and with no logarithm to compute: a float's bits, read
    as an integer, are nearly one."""
    uniform = (bits.astype(jnp.float32) + 0.5) * 2.0**-32
    log2 = lax.bitcast_convert_type(uniform, jnp.int32).astype(jnp.float32) * 2.0**-23 - 126.94
    return -(math.log(2) * log2 + 0.5 * uniform + 0.7 * uniform**4)


def noise(rows: Rows, positions: jax.Array, ids: jax.Array, *, rough: bool = False) -> jax.Array:
    return rows.temperature[:, None, None] * gumbel(rows.seed, positions, ids, rough=rough)


def draw(logits: jax.Array, rows: Rows, positions: jax.Array, ids: jax.Array) -> jax.Array:
    """The index of the token drawn at each of `positions`, among logits for `ids`."""
    return jnp.argmax(logits + noise(rows, positions, ids), axis=-1).astype(jnp.int32)


def draw_filtered(logits: jax.Array, filters: Filters, rows: Rows, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The tokens drawn i32[R, W], and whether a row had none to draw at its first position.

    If the shortlists hold all that may be drawn, they give the same tokens with far less noise to make.
    """

    def allowed(logits: jax.Array) -> jax.Array:
        return jnp.where(logits >= filters.floor[..., None], logits, -jnp.inf)

    def from_all() -> tuple[jax.Array, jax.Array]:
        drawn = draw(allowed(logits), rows, positions, jnp.arange(logits.shape[-1]))
        return drawn, jnp.isneginf(jnp.take_along_axis(logits[:, 0], drawn[:, :1], axis=1)[:, 0])

    def from_shortlists() -> tuple[jax.Array, jax.Array]:
        # Computed once: a second copy might round otherwise, and then no score would equal the best.
        scores = lax.optimization_barrier(allowed(filters.largest) + noise(rows, positions, filters.ids))
        beaten = scores < scores.max(axis=-1, keepdims=True)
        drawn = jnp.where(beaten, MAX_VOCAB, filters.ids).min(axis=-1)  # as for `argmax`, the first of equals wins
        return drawn, jnp.isneginf(filters.largest[:, 0, 0])

    if positions.size < FEW_DRAWS:
        return from_all()
    reaches_floor = jnp.isneginf(allowed(filters.largest)[..., -1]).all(axis=1)
    is_listed = (rows.samples == 0) | (is_short(rows.top_k) & reaches_floor)
    return lax.cond(is_listed.all(), from_shortlists, from_all)


def top_k_by_rank(values: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """`lax.top_k`, by counting how many come before each value. That is more work than a sort, but all in parallel."""
    keys, index = flip_negative(lax.bitcast_convert_type(values, jnp.int32)), jnp.arange(values.shape[-1])
    own, others = keys[..., None], keys[..., None, :]
    rank = jnp.where(index < index[:, None], others >= own, others > own).sum(axis=-1)
    ids = jnp.where(rank[..., None, :] == jnp.arange(count)[:, None], index, 0).max(axis=-1)
    return jnp.take_along_axis(values, ids, axis=-1, mode="promise_in_bounds"), ids


def _top_k(values: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """A GPU sorts each row on one multiprocessor, so with few rows most of it would be idle."""

    def by_sort(values: jax.Array) -> tuple[jax.Array, jax.Array]:
        return tuple(lax.top_k(values, count))  # type: ignore[return-value]

    if math.prod(values.shape[:-1]) >= FEW_DRAWS:
        return by_sort(values)
    return lax.platform_dependent(values, cuda=partial(top_k_by_rank, count=count), default=by_sort)


def largest(logits: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The largest values and their ids. They lie in the `count` groups with the largest maxima, so no sort is long."""
    *batch, size = logits.shape
    if size <= count * FAN:
        return _top_k(logits, min(count, size))
    padded = jnp.pad(logits, [(0, 0)] * len(batch) + [(0, -size % FAN)], constant_values=-jnp.inf)
    groups = padded.reshape(*batch, -1, FAN)
    _, best = largest(groups.max(axis=-1), count)
    candidates = jnp.take_along_axis(groups, best[..., None], axis=-2, mode="fill", fill_value=-jnp.inf)
    values, index = _top_k(candidates.reshape(*batch, -1), count)
    return values, jnp.take_along_axis(best, index // FAN, axis=-1) * FAN + index % FAN


def _odds(logits: jax.Array, peak: jax.Array, rows: Rows) -> jax.Array:
    return jnp.exp((logits - peak) / jnp.where(rows.temperature > 0, rows.temperature, 1)[:, None, None])


def is_short(top_k: Any) -> Any:
    return (top_k > 0) & (top_k <= SHORTLIST)


def short_floor(logits: jax.Array, rows: Rows) -> Filters:
    """Min-p for every row, then top-k and top-p for rows whose top-k fits the shortlist."""
    values, ids = largest(logits, SHORTLIST)
    peak = values[..., :1]
    floor = jnp.where(rows.min_p > 0, rows.temperature * jnp.log(rows.min_p), -jnp.inf)[:, None] + peak[..., 0]
    kept = (jnp.arange(values.shape[-1]) < rows.top_k[:, None, None]) & (values >= floor[..., None])
    odds = jnp.where(kept, _odds(values, peak, rows), 0)
    total = jnp.cumsum(odds, axis=-1)
    kept &= (total - odds < rows.top_p[:, None, None] * total[..., -1:]) | (rows.top_p[:, None, None] >= 1)
    short = jnp.minimum(jnp.where(kept, values, jnp.inf).min(axis=-1), peak[..., 0])
    return Filters(jnp.where(is_short(rows.top_k)[:, None], short, floor), values, ids)


def wide_floor(
    logits: jax.Array, rows: Rows, floor: jax.Array, by_mass: jax.Array, numerics: Numerics = FAST
) -> jax.Array:
    """Raise the other rows' floor to their top-k, or with `by_mass` their top-p, finding its bits two at a time."""
    peak = logits.max(axis=-1, keepdims=True)

    def weight_from(least: jax.Array) -> jax.Array:
        weights = jnp.where(by_mass, _odds(logits, peak, rows), 1.0)
        return numerics.sum_probabilities(jnp.where(logits >= jnp.maximum(least, floor)[..., None], weights, 0))

    def as_float(key: jax.Array) -> jax.Array:  # keys are ordered as the floats are
        value = lax.bitcast_convert_type(jnp.where(key >> 31 == 1, key ^ jnp.uint32(1 << 31), ~key), jnp.float32)
        return jnp.where(key < 1 << 23, -jnp.inf, value)

    target = jnp.where(by_mass, rows.top_p[:, None] * weight_from(floor), rows.top_k[:, None])

    def refine(step: jax.Array, key: jax.Array) -> jax.Array:
        unit = jnp.uint32(1 << 30) >> (2 * step).astype(jnp.uint32)
        enough = [weight_from(as_float(key + digit * unit)) >= target for digit in (1, 2, 3)]
        return key + unit * sum(flag.astype(jnp.uint32) for flag in enough)

    found = jnp.fmin(as_float(lax.fori_loop(0, 16, refine, jnp.zeros(floor.shape, jnp.uint32))), peak[..., 0])
    applies = ~is_short(rows.top_k) & jnp.where(by_mass, rows.top_p < 1, rows.top_k > 0)
    return jnp.where(applies[:, None], jnp.maximum(found, floor), floor)


def apply_penalties(logits: jax.Array, seen: jax.Array, bias: jax.Array, rows: Rows) -> jax.Array:
    """The logit bias and the three penalties. `seen` and `bias` are each logit's entries in `Penalties`."""

    def each(value: jax.Array) -> jax.Array:
        return jnp.expand_dims(value, range(1, logits.ndim))

    changed, repetition = logits + bias, each(rows.repetition_penalty)
    changed = jnp.where(seen > 0, jnp.where(changed > 0, changed / repetition, changed * repetition), changed)
    changed -= each(rows.frequency_penalty) * (seen // 2) + each(rows.presence_penalty) * (seen > 1)
    return jnp.where(each(rows.penalised) > 0, changed, logits)


def penalise(
    logits: jax.Array, rows: Rows, positions: jax.Array, drafts: jax.Array, penalties: Penalties, masks: jax.Array
) -> jax.Array:
    """All that a request does to its logits, at each node as if the drafts i32[R, W, depth] before it were accepted."""
    count, _, vocab = logits.shape
    ids = jnp.arange(vocab)
    seen = penalties.seen[rows.slot][:, None]
    for index in range(drafts.shape[2]):
        seen = seen + 2 * (ids == drafts[..., index, None])
    logits = apply_penalties(logits, seen, penalties.bias[rows.slot][:, None], rows)
    logits = _close_thinking(logits, rows, positions, drafts, penalties)

    places = jnp.zeros((count, vocab), bool).at[jnp.arange(count)[:, None], rows.stop]
    stops = places.set(True, mode="drop", wrap_negative_indices=False)
    early = positions < rows.min_length[:, None]
    logits = jnp.where(early[..., None] & stops[:, None], UNLESS_ALONE, logits)
    allowed = (jnp.repeat(masks, 32, axis=-1)[..., :vocab] >> (ids % 32)) & 1
    return jnp.where(allowed == 1, logits, -jnp.inf)


def _close_thinking(
    logits: jax.Array, rows: Rows, positions: jax.Array, drafts: jax.Array, penalties: Penalties
) -> jax.Array:
    """Past a row's budget, thinking that is open can only be closed. It is open if more tags opened than closed it."""
    drafted = (drafts[..., None] == rows.think_tags[:, None, None]).sum(axis=2)
    tags = penalties.seen[rows.slot[:, None], rows.think_tags][:, None] // 2 + drafted  # [R, W, 2]
    is_open = rows.starts_thinking[:, None] + tags[..., 0] > tags[..., 1]
    forced = is_open & (rows.think_limit[:, None] > 0) & (positions >= rows.think_limit[:, None])
    closing = jnp.arange(logits.shape[-1]) == rows.think_tags[:, 1, None, None]
    return jnp.where(forced[..., None] & ~closing, UNLESS_ALONE, logits)


def logprobs(logits: jax.Array, chosen: jax.Array, count: int = DEFAULT_MAX_LOGPROBS) -> tuple[jax.Array, jax.Array]:
    """Log-probabilities of the chosen token and then of the `count` likeliest, and the ids of those."""
    own = jnp.where(jnp.arange(logits.shape[-1]) == chosen[..., None], logits, 0).sum(axis=-1, keepdims=True)
    values, ids = largest(logits, count) if count <= SHORTLIST else lax.top_k(logits, count)
    return _normalised(jnp.concatenate([own, values], axis=-1), logits, values[..., :1]), ids


def named_logprobs(logits: jax.Array, ids: jax.Array) -> jax.Array:
    """Log-probabilities f32[R, W, N] of the tokens i32[R, N] that each row names."""
    return _normalised(jnp.take_along_axis(logits, ids[:, None], axis=-1), logits, logits.max(axis=-1, keepdims=True))


def _normalised(some: jax.Array, logits: jax.Array, peak: jax.Array) -> jax.Array:
    return some - peak - jnp.log(order_free_sum(jnp.exp(logits - peak))[..., None])
