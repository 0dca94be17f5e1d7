"""The sampler against plain numpy that sorts."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from jgdn.device import sampling
from jgdn.device.cache import Penalties
from jgdn.model.deterministic import DETERMINISTIC
from jgdn.model.numerics import FAST
from jgdn.pallas.noise import gumbel_of, mix, rough_gumbel_of


def rows_of(**fields):
    return SimpleNamespace(**{name: jnp.asarray(value) for name, value in fields.items()})


def kept_by_sorting(logits, temperature, top_k, top_p, min_p):
    order = np.argsort(-logits)
    odds = special.softmax(logits[order].astype(np.float64) / temperature)
    if top_k > sampling.SHORTLIST:  # the mass of a wide one includes all that equal its last
        top_k = (logits >= logits[order[top_k - 1]]).sum()
    odds = odds[odds >= min_p * odds[0]][: top_k or None]
    return logits >= logits[order[: len(odds)][(odds.cumsum() - odds < top_p * odds.sum()) | (top_p == 1)]].min()


def draw_all(logits, rows, positions, numerics=FAST):
    return jax.jit(lambda x: sampling.draw_wide(x, sampling.short_floor(x, rows), rows, positions, numerics))(logits)


@pytest.mark.parametrize(("numerics", "decimals"), [(FAST, 6), (DETERMINISTIC, 0)], ids=["fast", "deterministic ties"])
def test_filters_draw_among_what_sorting_keeps(numerics, decimals):
    cases = [
        (t, k, p, m)
        for t in (0.5, 2.0, 50.0)
        for k in (0, 1, 20, 64, 65, 3000)
        for p in (1.0, 0.9, 0.3, 1e-6)
        for m in (0.0, 0.01)
    ]
    logits = np.random.default_rng(0).normal(-3, 2, (len(cases), 6, 4096)).round(decimals).astype(np.float32)
    logits[:, 1, 100:] = -np.inf  # as a grammar leaves them
    fields = dict(zip(("temperature", "top_k", "top_p", "min_p"), zip(*cases, strict=True), strict=True))
    seed, positions = np.arange(2 * len(cases), dtype=np.uint32).reshape(-1, 2), jnp.indices(logits.shape[:2])[1]
    rows = rows_of(seed=seed, samples=[1] * len(cases), **fields)
    kept = np.array([[kept_by_sorting(x, *case) for x in row] for row, case in zip(logits, cases, strict=True)])
    want = sampling.draw(np.where(kept, logits, -np.inf), rows, positions, jnp.arange(4096))
    np.testing.assert_array_equal(draw_all(logits, rows, positions, numerics), want)

    wide = np.array(fields["top_k"]) > sampling.SHORTLIST
    floor = np.asarray(jax.jit(lambda x: sampling.top_k_floor(x, rows))(logits))
    last = np.take_along_axis(-np.sort(-logits), np.array(fields["top_k"])[:, None, None] - 1, axis=2)
    np.testing.assert_array_equal((logits >= floor[..., None])[wide], (logits >= last)[wide])


@pytest.fixture
def rounds(monkeypatch):
    """Gains an entry for each round of `draw_wide`."""
    entries, best_two = [], sampling.best_two

    def counted(scores):
        jax.debug.callback(lambda: entries.append(None))
        return best_two(scores)

    monkeypatch.setattr(sampling, "best_two", counted)
    return entries


def test_top_p_takes_few_rounds_even_if_each_draw_is_the_least_likely_token_left(rounds):
    rows = rows_of(seed=np.uint32([[1, 2]]), samples=[1], temperature=[1e4], top_k=[0], top_p=[1e-9], min_p=[0.0])
    positions = jnp.array([[7]])
    logits = -sampling.gumbel(rows.seed, positions, jnp.arange(4096))
    assert draw_all(logits, rows, positions) == logits.argmax()
    jax.effects_barrier()
    assert 5 < len(rounds) <= 33


def test_top_p_takes_the_runner_up_in_the_same_round(rounds):
    rows = rows_of(seed=np.uint32([[1, 2]]), samples=[1], temperature=[1.0], top_k=[0], top_p=[0.95], min_p=[0.0])
    logits, positions = np.random.default_rng(0).normal(size=(1, 64, 4096)).astype(np.float32), jnp.arange(64)[None]
    drawn = draw_all(logits, rows, positions)
    jax.effects_barrier()
    assert (drawn != sampling.draw(logits, rows, positions, jnp.arange(4096))).any() and len(rounds) == 1


def test_the_best_two_are_those_of_a_stable_sort():
    scores = np.random.default_rng(0).normal(size=(50, 3001)).round(0).astype(np.float32)
    scores[0, :-1], scores[1] = -np.inf, -np.inf
    np.testing.assert_array_equal(jax.jit(sampling.best_two)(scores), np.argsort(-scores, stable=True)[:, :2])


@pytest.mark.parametrize(
    ("top_k", "ties", "reads_all"), [(20, 3, False), (0, 3, True), (20, 100, True)], ids=["short", "wide", "many ties"]
)
def test_a_draw_from_the_shortlists_is_the_draw_from_the_whole_vocabulary(top_k, ties, reads_all):
    logits = np.random.default_rng(3).normal(0, 1, (5, 40, 3001)).astype(np.float32)
    logits[1, :, : 29 * ties : 29] = 5
    logits[2] = np.where(np.arange(3001) % 700 == 699, sampling.UNLESS_ALONE, -np.inf)
    logits[3, 0] = -np.inf  # it waits for its grammar
    logits[4, :, [2900, 77, 1500]] = 9  # a greedy row takes the first of equals
    seed, positions = np.arange(10, dtype=np.uint32).reshape(5, 2), jnp.arange(200).reshape(5, 40)
    limits = {"top_k": [1, top_k, 63, 20, 20], "top_p": [0.9] * 5, "min_p": [0.0] * 5}
    rows = rows_of(temperature=[1.0, 3, 1, 1, 0], seed=seed, samples=[1] * 5, **limits)
    filters = sampling.short_floor(logits, rows)
    draw = jax.jit(lambda x: sampling.draw_filtered(x, filters, rows, positions))
    drawn, allowed = draw(logits), np.where(logits >= filters.floor[..., None], logits, -np.inf)
    np.testing.assert_array_equal(drawn, sampling.draw(allowed, rows, positions, jnp.arange(3001)))
    assert (drawn[4] == 77).all()
    assert (draw(logits[..., ::-1]) != drawn).any() == reads_all


def test_draws_follow_the_softmax_across_seeds_and_across_positions():
    logits, size = np.random.default_rng(1).normal(0, 1, 40).astype(np.float32), 300
    rows = rows_of(seed=np.stack([np.zeros(size), np.arange(size)], 1).astype(np.uint32), temperature=[0.7] * size)
    positions = jnp.broadcast_to(jnp.arange(size), (size, size))
    drawn = np.asarray(sampling.draw(jnp.broadcast_to(logits, (size, size, 40)), rows, positions, jnp.arange(40)))
    odds = special.softmax(logits.astype(np.float64) / 0.7)
    assert stats.chisquare(np.bincount(drawn.ravel(), minlength=40), odds * drawn.size).pvalue > 0.01
    for same in (drawn[1:] == drawn[:-1], drawn[:, 1:] == drawn[:, :-1], drawn[1:, :-1] == drawn[:-1, 1:]):
        assert abs(same.mean() - (odds**2).sum()) < 0.004  # neighbours agree only by chance


def test_the_noise_is_finite_and_falls_steadily_over_the_extremes_of_its_bits():
    bits = np.uint32([0, 1, 2, 255, 2**16, 2**31 - 1, 2**31, 2**32 - 257, 2**32 - 129, 2**32 - 2, 2**32 - 1])
    noise = np.asarray(jax.jit(gumbel_of)(bits))
    assert (np.diff(noise) <= 0).all()
    np.testing.assert_allclose(noise[:7], -np.log(-np.log1p(-(bits[:7] + 0.5) / 2**32)), rtol=1e-4)
    assert -3 < noise[-1] < -2.7 and noise[0] < 23


def unmix(x):
    x ^= x >> 16
    x = x * pow(0xC2B2AE35, -1, 2**32) % 2**32
    x = (x ^ x >> 13 ^ x >> 26) * pow(0x85EBCA6B, -1, 2**32) % 2**32
    return x ^ x >> 16


def test_the_drafters_rough_noise_follows_the_real_one():
    bits = np.geomspace(1, 0.95 * 2**32, 10_000).astype(np.uint32)
    np.testing.assert_allclose(rough_gumbel_of(bits), gumbel_of(bits), atol=0.15)


def test_no_seed_gives_a_token_the_same_noise_at_every_position():
    """A seed's lower half becomes an offset. These are the seeds whose offset is a token's id, or near an extreme."""
    offsets = [0, 1, 3682, 248_319, sampling.MAX_VOCAB - 1, sampling.MAX_VOCAB, 2**31, 2**32 - 1]
    assert mix(jnp.uint32([unmix(offset) for offset in offsets])).tolist() == offsets
    seeds = np.uint32([(high, (unmix(offset) - 1) % 2**32) for high in (0, 2**32 - 1) for offset in offsets])
    positions = jnp.broadcast_to(jnp.arange(2000), (len(seeds), 2000))
    noise = np.asarray(sampling.gumbel(seeds, positions, jnp.array(offsets[:5])))
    np.testing.assert_allclose(noise.mean(axis=1), np.euler_gamma, atol=0.12)
    np.testing.assert_allclose(noise.std(axis=1), np.pi / 6**0.5, atol=0.14)


def test_other_seeds_keep_the_noise_that_they_were_released_with():
    noise = sampling.gumbel(jnp.uint32([[0, 1], [7, 2**31]]), jnp.array([[5], [90_000]]), jnp.array([0, 248_319]))
    np.testing.assert_allclose(noise.ravel(), [-1.047231, 0.315221, 2.257015, 0.486743], rtol=1e-5)


def test_penalties_count_the_drafts_before_each_position():
    rng, vocab = np.random.default_rng(2), 70
    logits, bias = rng.normal(0, 2, (1, 4, vocab)).astype(np.float32), rng.normal(0, 1, vocab).astype(np.float32)
    prompt, output, drafts = [1, 2, 3], [3, 4, 4], [4, 9, 9]
    seen = 2 * np.bincount(output, minlength=vocab) + np.isin(np.arange(vocab), prompt)
    rows = rows_of(
        slot=[0], penalised=[1], presence_penalty=[0.5], frequency_penalty=[0.25], repetition_penalty=[1.5],
        stop=[[60, -1]], min_length=[12], think_limit=[0], think_tags=[[0, 0]], starts_thinking=[0],
    )  # fmt: skip
    masks = np.full((1, 4, 3), -1, np.int32)
    masks[0, 3, 1] = 2**31 - 1
    tables = Penalties(jnp.asarray(seen)[None], jnp.asarray(bias)[None])
    got = sampling.penalise(
        logits, rows, jnp.arange(10, 14)[None], jnp.where(np.tri(4, 3, -1), np.array(drafts), -1)[None], tables, masks
    )
    for index in range(4):
        want, counts = logits[0, index] + bias, np.bincount(output + drafts[:index], minlength=vocab)
        for token in {*prompt, *np.flatnonzero(counts)}:
            want[token] *= 1 / 1.5 if want[token] > 0 else 1.5
        want -= 0.25 * counts + 0.5 * (counts > 0)
        want[60], want[63] = -1e30 if index < 2 else want[60], -np.inf if index == 3 else want[63]
        np.testing.assert_allclose(got[0, index], want, rtol=1e-5, atol=1e-6)


def test_a_draft_is_penalised_to_the_bit_as_it_is_once_accepted():
    rng, vocab = np.random.default_rng(4), 64
    logits, bias = rng.normal(0, 2, (2, 1, 30, vocab)).astype(np.float32)
    seen, drafts = rng.integers(0, 40, (1, vocab)), rng.integers(-1, vocab, (1, 30, 15))
    rows = rows_of(
        slot=[0], penalised=[1], presence_penalty=[0.7], frequency_penalty=[0.3], repetition_penalty=[1.1],
        stop=[[-1]], min_length=[0], think_limit=[0], think_tags=[[0, 0]], starts_thinking=[0],
    )  # fmt: skip

    @jax.jit
    def penalise(logits, drafts, seen):
        tables = Penalties(seen, jnp.asarray(bias[0, :1]))
        return sampling.penalise(logits, rows, jnp.zeros(logits.shape[:2]), drafts, tables, None)

    for node, got in enumerate(penalise(logits, drafts, seen)[0]):
        later = seen + 2 * np.bincount(drafts[0, node] + 1, minlength=vocab + 1)[1:]
        np.testing.assert_array_equal(got, penalise(logits[:, node, None], drafts[:, :1, :0], later)[0, 0])


@pytest.mark.parametrize(("vocab", "allowed"), [(50, 50), (1025, 3), (17_000, 17_000), (17_000, 3), (248_320, 248_320)])
def test_the_largest_are_those_of_a_sort(vocab, allowed):
    logits = np.random.default_rng(0).normal(size=(2, vocab)).astype(np.float32)
    logits[:, : vocab - allowed] = -np.inf
    values, ids = jax.jit(sampling.largest, static_argnums=1)(logits, 64)
    np.testing.assert_array_equal(values, -np.sort(-logits)[:, :64])
    np.testing.assert_array_equal(np.take_along_axis(logits, np.asarray(ids[:, :allowed]), 1), values[:, :allowed])


def test_fewer_of_the_largest_are_the_first_of_more_ties_included():
    logits = np.random.default_rng(0).normal(size=(3, 248_320)).round(1).astype(np.float32)
    np.testing.assert_array_equal(sampling.largest(logits, 20)[1], sampling.largest(logits, 64)[1][:, :20])


@pytest.mark.parametrize("shape", [(970,), (1, 9, 1024), (2, 64)])
def test_ranking_gives_what_sorting_gives_ties_included(shape):
    values = np.random.default_rng(0).normal(size=shape).round(1).astype(np.float32)
    values[..., 3::7], values[..., 5] = -np.inf, np.inf
    for got, want in zip(
        jax.jit(sampling.top_k_by_rank, static_argnums=1)(values, 64), jax.lax.top_k(values, 64), strict=True
    ):
        np.testing.assert_array_equal(got, want)


def test_logprobs():
    logits = np.random.default_rng(3).normal(0, 3, (3, 4096)).astype(np.float32)
    values, ids = sampling.logprobs(logits, jnp.array([0, 7, 4095]))
    want = special.log_softmax(logits, axis=1)
    np.testing.assert_array_equal(ids, np.argsort(-logits)[:, :20])
    np.testing.assert_allclose(values, np.c_[want[range(3), [0, 7, 4095]], -np.sort(-want)[:, :20]], atol=1e-5)
