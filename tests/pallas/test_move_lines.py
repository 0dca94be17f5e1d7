from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgdn.pallas.common.move_lines import move_lines as kernel
from jgdn.pallas.move_lines import move_lines, move_lines_reference
from tests.pallas.conftest import needs_mosaic, portable, run_kernel, start_up_error

SOURCE, TARGET = np.int32([[7, 8, 0], [-1, -1, -1], [3, 10, 13]]), np.int32([[6, 7, -1], [-1, -1, -1], [-1, 4, 10]])


@pytest.mark.parametrize(
    "run",
    [
        jax.jit(move_lines_reference),
        pytest.param(partial(run_kernel, kernel), marks=needs_mosaic),
        pytest.param(partial(run_kernel, portable(kernel)), marks=needs_mosaic),
    ],
    ids=["reference", "hopper", "portable"],
)
@pytest.mark.parametrize(("heads", "width", "dtype"), [(3, 256, jnp.bfloat16), (1, 384, jnp.bfloat16), (2, 256, "u1")])
def test_lines_move_bit_for_bit_in_every_layer_and_nothing_else_changes(run, heads, width, dtype):
    data = np.random.default_rng(0).uniform(0, 200, (2, 3, heads, 5, width)).astype(dtype)
    want = data.copy()
    for source, target in zip(SOURCE[TARGET >= 0], TARGET[TARGET >= 0], strict=True):
        want[:, target // 5, :, target % 5] = data[:, source // 5, :, source % 5]
    assert np.asarray(run(data, SOURCE, TARGET)).tobytes() == want.tobytes()


@needs_mosaic
def test_start_up_check_passes():
    assert start_up_error(move_lines, np.zeros((4, 9, 2, 64, 256), np.uint8), SOURCE, TARGET) == 0
