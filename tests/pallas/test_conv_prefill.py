"""The prefill convolution, reference and kernel, against each row convolved on its own."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgdn.model.config import SHAPES
from jgdn.pallas.conv_prefill import conv_prefill_check, conv_prefill_kernel, conv_prefill_reference
from jgdn.pallas.prefill_case import Row, prefill_case
from jgdn.pallas.sizes import BLOCK
from tests.pallas.conftest import kernel_runner, lower_for_cuda, needs_mosaic, relative_error, run_kernel

BLOCKS, SLOTS, CHANNELS = 7, 8, 256
DEAD = Row(0, 0, -1, -1)
CASES = {
    "lengths": ([Row(5, 65, 0, 0), DEAD, Row(1, 63, 2, 2), Row(3, 64, 3, 3)], {}),
    "shorter than the window": ([Row(0, 1, 0, 0), Row(1, 2, 1, 1), Row(2, 3, 2, 2), Row(3, 1, -1, 3)], {1: 6}),
    "sources and snapshots": ([Row(0, 130, 5, 1), Row(3, 66, -1, 0), DEAD, DEAD], {0: 2, 1: 5, 4: 4}),
    "no live row": ([DEAD] * 4, {}),
}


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
            window[row.source, :3] = random.normal(size=(3, CHANNELS))

    table, _ = prefill_case(BLOCKS, rows, snapshots)
    y, got_window = map(np.float64, op(qkvz, weight, window, table, np.full((len(qkvz), CHANNELS), 7, dtype)))

    want_window = np.float64(window)
    for row in (row for row in rows if row.length):
        tokens = slice(row.block * BLOCK, row.block * BLOCK + row.length)
        before = window[row.source, :3] if row.source >= 0 else np.zeros((3, CHANNELS))
        x = np.vstack([np.float64(before), np.float64(qkvz[tokens, :CHANNELS])])
        want = sum(weight[tap] * x[tap : tap + row.length] for tap in range(4))
        assert np.max([*map(relative_error, y[tokens], want / (1 + np.exp(-want)))]) < tolerance
        want_window[row.slot, :3] = x[-3:]
        for step in range(-(-row.length // BLOCK)):
            if row.block + step in snapshots:
                want_window[snapshots[row.block + step], :3] = x[: 3 + (step + 1) * BLOCK][-3:]
    np.testing.assert_array_equal(got_window, want_window)
    assert (y.reshape(BLOCKS, -1)[np.asarray(table.owner) < 0] == 7).all()


@needs_mosaic
@pytest.mark.slow
def test_start_up_check_passes():
    config = dataclasses.replace(SHAPES["27B"], linear_num_key_heads=1, linear_num_value_heads=1)
    got, want = run_kernel(lambda: conv_prefill_check(config, conv_prefill_kernel))
    assert all(relative_error(*pair) < 5e-3 for pair in zip(got, want, strict=True))


@needs_mosaic
@pytest.mark.parametrize("config", [SHAPES["27B"], SHAPES["27B"].shard(8), SHAPES["0.8B"]])
def test_lowers_for_cuda_in_place(config):
    text = lower_for_cuda(lambda: conv_prefill_check(config, conv_prefill_kernel)[0])
    assert text.count("stablehlo.output_operand_alias<") == 2


@pytest.mark.parametrize(
    ("channels", "dtype", "message"), [(96, jnp.bfloat16, "128 ch"), (128, np.float32, "bfloat16")]
)
def test_kernel_refuses_what_it_cannot_serve(channels, dtype, message):
    x, window = np.zeros((BLOCK, channels), dtype), np.zeros((1, 4, channels), dtype)
    with pytest.raises(ValueError, match=message):
        conv_prefill_kernel(x, np.zeros((4, channels), np.float32), window, prefill_case(1, [DEAD])[0], x)
