"""The prefill convolution, reference and kernel, against each row convolved on its own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgdn.common.sizes import BLOCK
from jgdn.pallas.common.conv_prefill import conv_prefill as conv_prefill_kernel
from jgdn.pallas.conv_prefill import conv_prefill, conv_prefill_reference
from jgdn.pallas.delta_state import DeltaState
from jgdn.pallas.rows import Row, example_prefill, prefill_rows
from tests.pallas.conftest import (
    SECOND,
    as_second,
    delta_shapes,
    kernel_runner,
    lower_for_cuda,
    needs_mosaic,
    relative_error,
    start_up_error,
    unmet,
)

BLOCKS, SLOTS, CHANNELS = 7, 8, 256
DEAD = Row(0, 0, -1, -1)
CASES = {
    "lengths": ([Row(5, 65, 0, 0, 7), DEAD, Row(1, 63, 2, 2, 1), Row(3, 64, 3, 3, 100)], {}),
    "shorter than the window": ([Row(0, 1, 0, 0), Row(1, 2, 1, 1, 4), Row(2, 3, 2, 2, 3), Row(3, 1, -1, 3)], {1: 6}),
    "sources and snapshots": ([Row(0, 130, 5, 1, 9), Row(3, 66, -1, 0), DEAD, DEAD], {0: 2, 1: 5, 4: 4}),
    "no live row": ([DEAD] * 4, {}),
}


def last_three(position):
    return np.arange(position - 3, position) % 5


@functools.cache
def implementation(name):
    if name == "reference":
        return jax.jit(conv_prefill_reference), np.float32, 1e-6
    return kernel_runner(conv_prefill_kernel), jnp.bfloat16, 5e-3


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", ["reference", pytest.param("kernel", marks=needs_mosaic)])
def test_matches_each_row_alone(name, case):
    op, dtype, tolerance = implementation(name)
    rows, snapshots = CASES[case]
    random = np.random.default_rng(0)
    weight = random.normal(size=(4, CHANNELS)).astype(np.float32)
    qkvz = np.full((BLOCKS * BLOCK, CHANNELS + 128), np.nan, dtype)
    window = np.full((SLOTS, 5, CHANNELS), np.nan, dtype)
    for row in rows:
        qkvz[row.block * BLOCK :][: row.length, :CHANNELS] = random.normal(size=(row.length, CHANNELS))
        if row.source >= 0:
            window[row.source, last_three(row.position)] = random.normal(size=(3, CHANNELS))

    table, _ = prefill_rows(BLOCKS, rows, snapshots)
    y, state = op(qkvz, weight, DeltaState(as_second(window), None, None, None, SECOND), table)
    y, got_window = np.float64(y), np.float64(state.window)

    want_window = np.float64(window)
    for row in (row for row in rows if row.length):
        tokens = slice(row.block * BLOCK, row.block * BLOCK + row.length)
        before = window[row.source, last_three(row.position)] if row.source >= 0 else np.zeros((3, CHANNELS))
        x = np.vstack([np.float64(before), np.float64(qkvz[tokens, :CHANNELS])])
        want = sum(weight[tap] * x[tap : tap + row.length] for tap in range(4))
        assert np.max([*map(relative_error, y[tokens], want / (1 + np.exp(-want)))]) < tolerance
        want_window[row.slot, last_three(row.position + row.length)] = x[-3:]
        for step in range(-(-row.length // BLOCK)):
            if row.block + step in snapshots:
                read = min(row.length, (step + 1) * BLOCK)
                want_window[snapshots[row.block + step], last_three(row.position + read)] = x[read : read + 3]
    np.testing.assert_array_equal(got_window, as_second(want_window))


def arguments(key_heads, heads, **shape):
    qkvz, _, weights, state = delta_shapes(key_heads, heads, 9, 256, **shape)
    return qkvz, weights.conv, state, example_prefill()[0]


@needs_mosaic
@pytest.mark.slow
def test_start_up_check_passes():
    assert start_up_error(conv_prefill, *arguments(1, 1)) < 5e-3


@needs_mosaic
@pytest.mark.parametrize("heads", [(16, 48), (2, 6), (16, 16)])
def test_lowers_for_cuda_in_place(heads):
    assert lower_for_cuda(conv_prefill_kernel, *arguments(*heads)).count("stablehlo.output_operand_alias<") == 1


@pytest.mark.parametrize(("shape", "need"), [({"head": 32}, "128 ch"), ({"dtype": np.float32}, "bfloat16")])
def test_kernel_refuses_what_it_cannot_serve(shape, need):
    assert need in unmet(conv_prefill, *arguments(1, 1, **shape))
