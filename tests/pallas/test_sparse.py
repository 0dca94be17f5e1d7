"""The references of Qwen4's hash and of its choice of groups, where a comparison with transformers cannot reach."""

import random
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgdn.common.sizes import BLOCK
from jgdn.pallas import index
from jgdn.pallas.ngrams import hashed_rows
from jgdn.pallas.rows import DecodeRows, Row, prefill_rows


@pytest.mark.parametrize("sizes", [(10_000_019, 10_000_079, 20_000_003, 20_000_023), (1, 2, 2**31 - 1, 1009)])
def test_the_hash_is_exact_in_32_bit_mode(sizes):
    rng, vocab = random.Random(0), 248_320
    multipliers = [2**63 // vocab, *(rng.randrange(2**63 // vocab) for _ in range(2))]
    tokens = [[rng.choice([0, 65_535, 65_536, vocab - 1, rng.randrange(vocab)]) for _ in range(3)] for _ in range(2000)]
    got = jax.jit(partial(hashed_rows, multipliers=multipliers, sizes=sizes))(jnp.array(tokens))

    def wanted(own):
        a, b, c = (token * multiplier for token, multiplier in zip(own, multipliers, strict=True))
        return [mixed % size for mixed, size in zip([a ^ b, a ^ b, a ^ b ^ c, a ^ b ^ c], sizes, strict=True)]

    assert not jax.config.jax_enable_x64 and got.tolist() == list(map(wanted, tokens))


def test_of_equal_groups_the_earliest_are_chosen_across_passes(monkeypatch):
    """Small integers, so that scores are exact and most are tied. Groups that are not complete hold NaN."""
    monkeypatch.setattr(index, "PAGES_PER_PASS", 2)
    rng, count, lengths = np.random.default_rng(0), 20, (303, 170)
    queries, keys = (rng.integers(-1, 2, shape).astype("f") for shape in [(3 * BLOCK, 2, 3), (2, 80, 3)])
    tables, pool = rng.permutation(10).reshape(2, 5), np.full((2, 10, 16, 3), np.nan, "f")
    for own, table, length in zip(keys, tables, lengths, strict=True):
        pool[1, table] = np.where(np.arange(80)[:, None] < length // 4, own, np.nan).reshape(5, 16, 3)
    none = jnp.zeros(2, jnp.int32)
    decode = DecodeRows(jnp.array([0, -1]), jnp.array([300, 0]), jnp.array([3, 0]), none, none, 4)
    prefill = prefill_rows(3, [Row(0, 0, -1, -1), Row(block=1, length=100, source=1, slot=1, position=70)])[0]
    pages = index.IndexedPages(None, jnp.ones(1, jnp.int32), index=pool)
    chosen = jax.jit(partial(index.choose_groups_reference, count=count))(queries, pages, tables, decode, prefill)

    sparse = [(0, token, 300 + token) for token in range(3)] + [(1, p - 70 + BLOCK, p) for p in range(83, 170)]
    assert index.first_sparse_position(count, 4) == 83
    for row, token, position in sparse:
        scores = np.maximum(queries[token] @ keys[row, : (position + 1) // 4].T, 0).sum(axis=0)
        assert chosen[token].tolist() == sorted(np.argsort(-scores, kind="stable")[:count])
