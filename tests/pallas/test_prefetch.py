"""The blocks that ask the L2 cache for later weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgdn.pallas.common import prefetch
from jgdn.pallas.common.launching import launch
from jgdn.pallas.common.mosaic import plgpu
from tests.pallas.conftest import needs_mosaic, run_kernel

pytestmark = needs_mosaic


@pytest.fixture
def small(monkeypatch):
    for name, value in {"LEAST_BYTES": 0, "PIECES": 9, "READERS": 4}.items():
        monkeypatch.setattr(prefetch, name, value)


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="only the interpreter can report a request")
@pytest.mark.parametrize("grid", [{"a": 3}, {"a": 1, "b": 2}, {"a": 1, "b": 2, "c": 3}])
@pytest.mark.parametrize(("turn", "want"), [(0, range(9)), (1, range(9, 18)), (2, range(18, 20))])
def test_each_wanted_piece_is_asked_for_once(small, monkeypatch, grid, turn, want):
    asked = []

    def reported(piece):
        def report(_, piece):
            """Lowered for a GPU, it is nothing."""

        report.meaning = lambda piece: jax.debug.callback(lambda number: asked.append(int(number)), piece[0, 0])
        plgpu.inline_mgpu(arg_types=(plgpu.RefType(write=False),))(report)(piece)

    def kernel(weight):
        ahead, out_type = prefetch.from_the_start(weight, turn), jax.ShapeDtypeStruct((1,), jnp.int32)
        return launch("idle", *prefetch.with_readers(lambda _: None, grid, ahead), out_type)(ahead)

    monkeypatch.setattr("jax.experimental.pallas.mosaic_gpu.async_prefetch", reported)
    run_kernel(kernel, np.arange(20, dtype=np.int32).repeat(64 * 64).reshape(-1, 512))
    assert sorted(asked) == list(want)
