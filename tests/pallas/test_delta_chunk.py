"""The chunked delta rule, reference and kernel, against the recurrence taken one token at a time in float64."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgdn.common.sizes import BLOCK
from jgdn.pallas.delta_chunk import delta_chunk, delta_chunk_reference
from jgdn.pallas.delta_state import DeltaState, DeltaWeights
from jgdn.pallas.hopper import delta_scan
from jgdn.pallas.portable.delta_chunk import delta_chunk as portable_kernel
from jgdn.pallas.rows import Row, example_prefill, prefill_rows
from tests.pallas.conftest import (
    SECOND,
    as_second,
    delta_shapes,
    kernel_runner,
    lower_for_cuda,
    needs_mosaic,
    portable,
    relative_error,
    start_up_error,
    unmet,
)

HEAD, SLOTS = 128, 8
DEAD = Row(0, 0, -1, -1)


@dataclasses.dataclass
class Case:
    """Random inputs, with NaN wherever nothing may be read. A test changes what it is about."""

    rows: list[Row]
    snapshots: dict[int, int] = dataclasses.field(default_factory=dict)
    blocks: int = 8
    key_heads: int = 1
    heads: int = 2

    def __post_init__(self):
        self.random = np.random.default_rng(0)
        tokens = self.blocks * BLOCK
        self.q, self.k = self.random.normal(size=(2, tokens, self.key_heads, HEAD))
        self.k += 0.5  # as after SiLU, the keys are far from orthogonal
        self.v = self.random.normal(size=(tokens, self.heads, HEAD))
        self.b, self.a = self.random.normal(size=(2, tokens, self.heads))
        self.A_log, self.dt_bias = np.linspace(-5, -2, self.heads), np.linspace(0.5, -0.5, self.heads)
        self.recurrent = np.full((SLOTS, self.heads, HEAD, HEAD), np.nan, np.float32)
        for row in self.rows:
            if row.source >= 0:
                self.recurrent[row.source] = self.random.normal(size=self.recurrent.shape[1:]) / 4

    def arguments(self, dtype):
        table, _ = prefill_rows(self.blocks, self.rows + [DEAD] * (6 - len(self.rows)), self.snapshots)
        live = np.zeros((self.blocks * BLOCK, 1), bool)
        for row in self.rows:
            live[row.block * BLOCK :][: row.length] = True

        def packed(*parts):
            return np.where(live, np.hstack([x.reshape(live.size, -1) for x in parts]), np.nan).astype(dtype)

        weights = DeltaWeights(None, np.float32(self.A_log), np.float32(self.dt_bias), None)
        state = DeltaState(None, as_second(self.recurrent), None, None, SECOND)
        return packed(self.q, self.k, self.v), packed(self.b, self.a), weights, state, table

    def recurrence(self, qkv, ba, row):
        """Yields (token, o, state)."""
        state = self.recurrent[row.source].astype(np.float64) if row.source >= 0 else np.zeros(self.recurrent.shape[1:])
        for token in range(row.block * BLOCK, row.block * BLOCK + row.length):
            qk, v = np.split(qkv[token].astype(np.float64).reshape(-1, HEAD), [2 * self.key_heads])
            qk /= np.sqrt((qk * qk).sum(-1, keepdims=True) + 1e-6)
            q, k = qk.repeat(self.heads // self.key_heads, axis=0).reshape(2, self.heads, HEAD, 1)
            b, a = ba[token].astype(np.float64).reshape(2, self.heads)
            state = state * np.exp(-np.exp(self.A_log) * np.logaddexp(0, a + self.dt_bias))[:, None, None]
            state += (v[:, :, None] - state @ k) / (1 + np.exp(-b))[:, None, None] * k.swapaxes(1, 2)
            yield token, (state @ q)[:, :, 0] * HEAD**-0.5, state

    def check(self, op, dtype, tolerance):
        """Judges each head of each block and of each state on its own, so that no error hides in a larger sum."""
        arguments = self.arguments(dtype)
        o, left = op(*arguments)
        untouched, recurrent = np.asarray(left.recurrent)
        o = np.asarray(o).reshape(self.blocks, BLOCK, self.heads, HEAD)
        outputs, states = {}, {}
        for row in self.rows:
            for token, output, state in self.recurrence(*arguments[:2], row):
                outputs.setdefault(token // BLOCK, []).append(output)
                states[row.slot] = states[self.snapshots.get(token // BLOCK, row.slot)] = state
        errors = []
        for head in range(self.heads):
            errors += [relative_error(o[b, : len(x), head], np.array(x)[:, head]) for b, x in outputs.items()]
            errors += [relative_error(recurrent[slot, head], state[head]) for slot, state in states.items()]
        print(np.round(errors, 4))
        assert np.max(errors) < tolerance
        assert np.isnan(untouched).all()
        np.testing.assert_array_equal(np.delete(recurrent, list(states), 0), np.delete(self.recurrent, list(states), 0))
        return np.max(errors)


@functools.cache
def kernel(name):
    return kernel_runner(delta_scan.delta_chunk if name == "hopper" else portable(portable_kernel, 8))


@pytest.fixture(
    params=[
        "reference",
        *(pytest.param(name, marks=[needs_mosaic, pytest.mark.slow]) for name in ("hopper", "portable")),
    ]
)
def check(request, monkeypatch):
    monkeypatch.setattr(
        delta_scan, "PROCESSORS", 8
    )  # two lanes, so that rows run both side by side and one after another
    if request.param == "reference":
        return lambda case: case.check(jax.jit(delta_chunk_reference), np.float32, 1e-5)
    return lambda case: case.check(kernel(request.param), jnp.bfloat16, 2e-2)


def test_packed_rows_of_1_63_64_and_65_tokens(check):
    check(Case([Row(6, 65, 0, 0), DEAD, Row(1, 1, 1, 1), Row(2, 63, 2, 2), Row(4, 64, 3, 3)]))


def test_starts_from_zero_or_another_slot_and_takes_snapshots(check):
    check(Case([Row(0, 130, source=5, slot=1), DEAD, Row(5, 70, source=-1, slot=0)], snapshots={1: 7, 6: 4}))


def test_no_live_row_touches_nothing():
    case = Case([DEAD])
    assert np.isnan(jax.jit(delta_chunk_reference)(*case.arguments(np.float32))[1].recurrent).all()


def test_decay_of_minus_100_and_of_nearly_nothing(check):
    case = Case([Row(0, 150, 0, 0)])
    case.A_log, case.dt_bias = np.zeros(2), np.zeros(2)
    case.a[:, 0] = np.where(case.random.random(len(case.a)) < 0.6, 100, -4)
    case.a[:, 1] = -12
    check(case)


def test_tiny_huge_and_zero_vectors(check):
    case = Case([Row(0, 100, 0, 0)])
    for x in case.q, case.k:
        x *= case.random.choice([0, 1e-4, 1, 1e3], size=(len(x), 1, 1))
    case.b[::3] *= 100
    check(case)


@pytest.mark.parametrize("blocks", [2, pytest.param(64, marks=pytest.mark.slow)])
def test_equal_keys_with_beta_near_one_and_no_decay(check, blocks, request):
    if "reference" not in request.node.name and jax.default_backend() != "gpu":
        blocks = min(blocks, 8)  # the interpreter takes a second for each
    case = Case([Row(0, blocks * BLOCK, -1, 0)], blocks=max(blocks, 8))
    case.q[:] = case.k[:] = case.k[0]
    case.b[:], case.a[:] = [3, 9], -30
    check(case)


@pytest.mark.slow
def test_three_value_heads_on_each_of_two_key_heads(check):
    check(Case([Row(0, 70, 0, 1)], blocks=2, key_heads=2, heads=6))


def arguments(key_heads, heads, **shape):
    qkvz, ba, weights, state = delta_shapes(key_heads, heads, 9, 256, **shape)
    return qkvz.update(shape=(256, weights.conv.shape[1])), ba, weights, state, example_prefill()[0]


@needs_mosaic
@pytest.mark.slow
def test_start_up_check_passes():
    assert start_up_error(delta_chunk, *arguments(1, 1)) < 2e-2


@needs_mosaic
@pytest.mark.parametrize("heads", [(16, 48), (2, 6), (16, 16)])
def test_lowers_for_cuda_in_place(heads):
    text = lower_for_cuda(delta_scan.delta_chunk, *arguments(*heads))
    assert "delta_factors" in text
    assert text.count("stablehlo.output_operand_alias<") == 1


def test_kernel_refuses_what_it_cannot_serve():
    assert "bfloat16" in unmet(delta_chunk, *arguments(1, 2, dtype=np.float32))
    assert "heads of 128" in unmet(delta_chunk, *arguments(1, 2, head=64))
