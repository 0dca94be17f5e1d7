"""From logits f32[R, W, vocab] to tokens.

A token is the argmax of its scaled logit plus Gumbel noise keyed by (seed, position, token id). The draw is thus the
same in any batch and however the position was reached, which is what lets speculation keep the answer. Each filter
comes down to a floor under the logits, and none sorts the vocabulary.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.table import DEFAULT_MAX_LOGPROBS
from jgdn.device.cache import Penalties
from jgdn.device.packing import Rows
from jgdn.model.numerics import FAST, Numerics, order_free_sum
from jgdn.pallas.float_order import flip_negative
from jgdn.pallas.noise import gumbel_of, mix, token_bits

MAX_VOCAB = 2**22  # above any token id
SHORTLIST = 64  # a top-k up to this is exact from the largest logits alone
FEW_DRAWS = 16  # for fewer, noise for the whole vocabulary is too little work to branch around
FAN = 16  # logits in a group
DIGIT = 4  # bits of a wide top-k's floor that one pass over the logits finds
UNLESS_ALONE = -1e30  # the logit of a token that is drawn only if a grammar allows nothing else


class Filters(NamedTuple):
    """What top-k, top-p and min-p leave of the logits."""

    floor: Any  # f32[R, W]  the least logit that may be drawn
    largest: Any  # f32[R, W, N]  the shortlist, in falling order
    ids: Any  # i32[R, W, N]


def noise_keys(seed: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Two u32[R, W, 1] for `token_bits`, from seed u32[R, 2] and positions i32[R, W]."""
    first = mix(mix(positions.astype(jnp.uint32) + mix(seed[:, 1:] ^ jnp.uint32(0x9E3779B9))) ^ seed[:, :1])
    offset = mix(seed[:, 1:] + jnp.uint32(1))
    # A token whose id equalled the offset would cancel the second key, and get the same bits at every position.
    second = mix(first + jnp.where(offset < MAX_VOCAB, ~offset, offset))
    return first[..., None], second[..., None]


@jax.jit
def gumbel(seed: jax.Array, positions: jax.Array, ids: jax.Array) -> jax.Array:
    """f32[R, W, N], for token ids i32[N] or i32[R, 1 or W, N]."""
    return gumbel_of(token_bits(noise_keys(seed, positions), ids))


def noise(rows: Rows, positions: jax.Array, ids: jax.Array) -> jax.Array:
    return rows.temperature[:, None, None] * gumbel(rows.seed, positions, ids)


def draw(logits: jax.Array, rows: Rows, positions: jax.Array, ids: jax.Array) -> jax.Array:
    """The index of the token drawn at each of `positions`, among logits for `ids`."""
    return jnp.argmax(logits + noise(rows, positions, ids), axis=-1).astype(jnp.int32)


def draw_filtered(logits: jax.Array, filters: Filters, rows: Rows, positions: jax.Array) -> jax.Array:
    """The tokens drawn i32[R, W]. If the shortlists hold all that may be drawn, they give the same tokens with far less
    noise to make."""

    def allowed(logits: jax.Array) -> jax.Array:
        return jnp.where(logits >= filters.floor[..., None], logits, -jnp.inf)

    def from_all() -> jax.Array:
        return draw(allowed(logits), rows, positions, jnp.arange(logits.shape[-1]))

    def from_shortlists() -> jax.Array:
        # Computed once: a second copy might round otherwise, and then no score would equal the best.
        scores = lax.optimization_barrier(allowed(filters.largest) + noise(rows, positions, filters.ids))
        beaten = scores < scores.max(axis=-1, keepdims=True)
        return jnp.where(beaten, MAX_VOCAB, filters.ids).min(axis=-1)  # as for `argmax`, the first of equals wins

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


@partial(jax.jit, static_argnames="count")
def largest(logits: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The largest values and their ids. They lie in the `count` groups with the largest maxima, so no sort is long.

    A smaller count gives the first of what a larger one gives, even among equal values.
    """
    *batch, size = logits.shape
    if size <= SHORTLIST * FAN:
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


def has_wide_top_k(rows: Rows) -> Any:
    return (rows.samples > 0) & (rows.top_k > SHORTLIST)


def has_wide_top_p(rows: Rows) -> Any:
    return (rows.samples > 0) & (rows.top_p < 1) & ~is_short(rows.top_k)


def short_floor(logits: jax.Array, rows: Rows) -> Filters:
    """Min-p for every row, then top-k and top-p for rows whose top-k fits the shortlist."""
    values, ids = largest(logits, SHORTLIST)
    peak = values[..., :1]
    floor = jnp.where(rows.min_p > 0, rows.temperature * jnp.log(rows.min_p), -jnp.inf)[:, None] + peak[..., 0]
    kept = (jnp.arange(values.shape[-1]) < rows.top_k[:, None, None]) & (values >= floor[..., None])
    odds = jnp.where(kept, _odds(values, peak, rows), 0)
    total = jnp.cumsum(lax.optimization_barrier(odds), axis=-1)  # or each sum would compute all of its terms again
    kept &= (total - odds < rows.top_p[:, None, None] * total[..., -1:]) | (rows.top_p[:, None, None] >= 1)
    short = jnp.minimum(jnp.where(kept, values, jnp.inf).min(axis=-1), peak[..., 0])
    return Filters(jnp.where(is_short(rows.top_k)[:, None], short, floor), values, ids)


def _key(value: jax.Array) -> jax.Array:
    """A uint32 that is ordered as the floats are."""
    return flip_negative(lax.bitcast_convert_type(value, jnp.int32)).astype(jnp.uint32) ^ jnp.uint32(1 << 31)


def _from_key(key: jax.Array) -> jax.Array:
    value = lax.bitcast_convert_type(flip_negative((key ^ jnp.uint32(1 << 31)).astype(jnp.int32)), jnp.float32)
    return jnp.where(key < 1 << 23, -jnp.inf, value)


def top_k_floor(logits: jax.Array, rows: Rows) -> jax.Array:
    """f32[R, W]: a floor that leaves a wide top-k, and any logits equal to its last. It is found digit by digit, until
    it has exactly k logits above it."""
    digits = jnp.arange(1, 2**DIGIT, dtype=jnp.uint32)

    def refine(search: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        key, unit, is_open = search
        trials = jnp.unstack(_from_key(key[..., None] + digits * unit), axis=-1)
        above = [(logits >= least[..., None]).astype(jnp.int32) for least in trials]
        counts = lax.reduce(above, [0] * len(above), lambda a, b: list(map(lax.add, a, b)), [2])  # in one pass
        spare = jnp.stack(counts, axis=-1) - rows.top_k[:, None, None]
        key += unit * (is_open[..., None] & (spare >= 0)).sum(axis=-1, dtype=jnp.uint32)
        return key, unit >> DIGIT, is_open & (spare != 0).all(axis=-1) & (unit > 1)

    is_open = jnp.broadcast_to(has_wide_top_k(rows)[:, None], logits.shape[:2])
    first: tuple[jax.Array, ...] = jnp.zeros(is_open.shape, jnp.uint32), jnp.uint32(1 << 32 - DIGIT), is_open
    return _from_key(lax.while_loop(lambda search: search[2].any(), refine, first)[0])


def _floor_before_wide_top_p(logits: jax.Array, filters: Filters, rows: Rows) -> jax.Array:
    return lax.cond(
        has_wide_top_k(rows).any(),
        lambda: jnp.maximum(filters.floor, jnp.fmin(top_k_floor(logits, rows), filters.largest[..., 0])),
        lambda: filters.floor,
    )


def best_two(scores: jax.Array) -> jax.Array:
    """i32[..., 2]: the indices of the largest score and of the next, in one pass. The first of equals wins."""

    def ordered(a: Any, b: Any) -> tuple[Any, Any]:
        """Each is a score and its index."""
        ahead = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return jax.tree.map(partial(lax.select, ahead), (a, b), (b, a))

    def merge(left: Any, right: Any) -> Any:
        best, beaten = ordered(left[0], right[0])
        return best, ordered(beaten, ordered(left[1], right[1])[0])[0]

    nothing, axis = (jnp.float32(-jnp.inf), jnp.int32(MAX_VOCAB)), scores.ndim - 1
    own = scores, lax.broadcasted_iota(jnp.int32, scores.shape, axis)
    found = lax.reduce((own, tuple(jnp.full(scores.shape, x) for x in nothing)), (nothing, nothing), merge, [axis])
    return jnp.minimum(jnp.stack([index for _, index in found], axis=-1), scores.shape[-1] - 1)  # NaNs may leave none


def draw_wide(
    logits: jax.Array, filters: Filters, rows: Rows, positions: jax.Array, numerics: Numerics = FAST
) -> jax.Array:
    """`draw_filtered`, with the top-k and top-p that `short_floor` leaves undone.

    Top-p keeps a token if the likelier ones have less than that much of the mass. So its floor need not be known: try
    the token drawn and the runner-up, and if both fail, draw again among the likelier ones. One round seldom leaves
    any row of a batch open. Each also halves the range in which the floor may lie, so that no logits need more than 33.
    """
    peak, applies = filters.largest[..., 0], has_wide_top_p(rows)[:, None]
    floor = _floor_before_wide_top_p(logits, filters, rows)

    def again(search: jax.Array) -> jax.Array:
        """One array, which is one kernel to update: the token, whether it failed, and the keys of the highest logit
        that is known to fail and of the lowest that is known to pass."""
        *_, dropped, kept = search
        left = jnp.where(logits >= floor[..., None], logits, -jnp.inf)
        likelier = jnp.where(left > _from_key(dropped)[..., None], left, -jnp.inf)
        drawn = best_two(likelier + noise(rows, positions, jnp.arange(logits.shape[-1])))
        own = _key(jnp.take_along_axis(logits, drawn, axis=-1, mode="promise_in_bounds"))
        middle = dropped + (kept - dropped) // 2
        keys = jnp.stack([0 * middle, *jnp.unstack(own, axis=-1), middle], axis=-1)
        trials, odds = _from_key(keys), _odds(logits, peak[..., None], rows)
        above = [jnp.where(left > trial[..., None], odds, 0) for trial in jnp.unstack(trials, axis=-1)]
        mass = jnp.stack(list(map(numerics.sum_probabilities, above)), axis=-1)  # apart, which XLA does in one pass
        fails = applies[..., None] & (mass >= rows.top_p[:, None, None] * mass[..., :1]) & (trials < peak[..., None])
        _, best_fails, next_fails, middle_fails = jnp.unstack(fails, axis=-1)
        token = jnp.where(best_fails, drawn[..., 1], drawn[..., 0])
        dropped, kept = jnp.maximum(dropped, (keys * fails).max(axis=-1)), jnp.where(middle_fails, kept, middle)
        return jnp.stack([token, best_fails & next_fails, dropped, kept], dtype=jnp.uint32)

    zeros = jnp.zeros(peak.shape, jnp.uint32)
    first = jnp.stack([zeros, zeros + 1, zeros, _key(peak)])
    return lax.while_loop(lambda search: search[1].any(), again, first)[0].astype(jnp.int32)


def as_drawn_from(logits: jax.Array, drawn: jax.Array, rows: Rows, numerics: Numerics) -> jax.Array:
    """Logits whose softmax is what the tokens i32[R, W] were drawn from: filtered, and over the temperature.

    Unlike a draw, this needs a wide top-p's floor, which it finds by bisection.
    """
    filters = short_floor(logits, rows)
    peak, floor = filters.largest[..., 0], _floor_before_wide_top_p(logits, filters, rows)

    def with_top_p() -> jax.Array:
        odds = jnp.where(logits >= floor[..., None], _odds(logits, peak[..., None], rows), 0)
        most = rows.top_p[:, None] * numerics.sum_probabilities(odds)

        def halve(_: jax.Array, ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            middle = ends[0] + (ends[1] - ends[0]) // 2
            fails = numerics.sum_probabilities(jnp.where(logits > _from_key(middle)[..., None], odds, 0)) >= most
            return jnp.where(fails, middle, ends[0]), jnp.where(fails, ends[1], middle)

        least = _from_key(lax.fori_loop(0, 32, halve, (0 * _key(peak), _key(peak)))[1])
        own = jnp.take_along_axis(logits, drawn[..., None], axis=-1, mode="clip")[..., 0]  # its sum may round otherwise
        return jnp.where(has_wide_top_p(rows)[:, None], jnp.maximum(floor, jnp.minimum(least, own)), floor)

    least = lax.cond(has_wide_top_p(rows).any(), with_top_p, lambda: floor)
    scaled = (logits - peak[..., None]) / jnp.where(rows.temperature > 0, rows.temperature, 1)[:, None, None]
    return jnp.where(logits >= least[..., None], scaled, -jnp.inf)


def apply_penalties(logits: jax.Array, seen: jax.Array, bias: jax.Array, rows: Rows) -> jax.Array:
    """The logit bias and the three penalties. `seen` and `bias` are each logit's entries in `Penalties`."""

    def each(value: jax.Array) -> jax.Array:
        return jnp.expand_dims(value, range(1, logits.ndim))

    changed, repetition = logits + bias, each(rows.repetition_penalty)
    changed = jnp.where(seen > 0, jnp.where(changed > 0, changed / repetition, changed * repetition), changed)
    changed -= each(rows.frequency_penalty) * (seen // 2) + each(rows.presence_penalty) * (seen > 1)
    return jnp.where(each(rows.penalised) > 0, changed, logits)


def penalise(
    logits: jax.Array,
    rows: Rows,
    positions: jax.Array,
    drafts: jax.Array,
    penalties: Penalties,
    masks: jax.Array | None,
) -> jax.Array:
    """All that a request does to its logits, at each node as if the drafts i32[R, W, depth] before it were accepted.

    One pass changes every logit as if there were no drafts or stop tokens. Those few are then written over.
    """
    (count, width, vocab), slot = logits.shape, rows.slot[:, None, None]
    must_close = _must_close_thinking(rows, positions, drafts, penalties)[..., None]

    def changed(logits: jax.Array, ids: jax.Array, seen: jax.Array, bias: jax.Array) -> jax.Array:
        is_barred = must_close & (ids != rows.think_tags[:, 1, None, None])
        return jnp.where(is_barred, UNLESS_ALONE, apply_penalties(logits, seen, bias, rows))

    stops = jnp.where((positions < rows.min_length[:, None])[..., None], rows.stop[:, None], -1)
    few, (row, node, _) = jnp.concatenate([drafts, stops], axis=-1), jnp.indices((count, width, 1), sparse=True)
    seen = penalties.seen[slot, few] + 2 * (few[..., None] == drafts[:, :, None]).sum(axis=-1)
    theirs = changed(logits[row, node, few], few, seen, penalties.bias[slot, few])
    theirs = jnp.where((few[..., None] == stops[:, :, None]).any(axis=-1), UNLESS_ALONE, theirs)

    ids = jnp.arange(vocab)
    read = jnp.where(rows.penalised > 0, rows.slot, 0)  # the others ignore theirs, and one slot stays in the L2 cache
    logits = changed(logits, ids, penalties.seen[read][:, None], penalties.bias[read][:, None])
    logits = logits.at[row, node, few].set(theirs, mode="drop", wrap_negative_indices=False)
    if masks is None:
        return logits
    allowed = (jnp.repeat(masks, 32, axis=-1)[..., :vocab] >> (ids % 32)) & 1
    return jnp.where(allowed == 1, logits, -jnp.inf)


def _must_close_thinking(rows: Rows, positions: jax.Array, drafts: jax.Array, penalties: Penalties) -> jax.Array:
    """Past a row's budget, thinking that is open can only be closed. It is open if more tags opened than closed it."""
    drafted = (drafts[..., None] == rows.think_tags[:, None, None]).sum(axis=2)
    tags = penalties.seen[rows.slot[:, None], rows.think_tags][:, None] // 2 + drafted  # [R, W, 2]
    is_open = rows.starts_thinking[:, None] + tags[..., 0] > tags[..., 1]
    return is_open & (rows.think_limit[:, None] > 0) & (positions >= rows.think_limit[:, None])


def logprobs(
    logits: jax.Array,
    chosen: jax.Array,
    count: int = DEFAULT_MAX_LOGPROBS,
    named: jax.Array | None = None,
    top: tuple[jax.Array, jax.Array] | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Log-probabilities of the chosen token, of the `count` likeliest and of any that are `named`; and the ids of the
    likeliest. `top` is what `largest` gives for at least that count, if it is known."""
    values, ids = top or (largest(logits, count) if count <= SHORTLIST else lax.top_k(logits, count))
    own = jnp.take_along_axis(logits, chosen[..., None], axis=-1, mode="clip")
    others = [] if named is None else [jnp.take_along_axis(logits, named, axis=-1, mode="clip")]
    some, peak = jnp.concatenate([own, values[..., :count], *others], axis=-1), values[..., :1]
    return some - peak - jnp.log(order_free_sum(jnp.exp(logits - peak))[..., None]), ids[..., :count]
