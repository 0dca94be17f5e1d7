"""What the interpreter takes on trust: when copies arrive, where registers lie, and the bits of widened numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgdn.pallas.common import mma
from jgdn.pallas.common.mosaic import plgpu
from jgdn.pallas.portable import pipeline
from tests.pallas.conftest import needs_mosaic

pytestmark = needs_mosaic


@pytest.mark.parametrize("stages", [2, 3, 4])
def test_a_step_finds_its_copies_however_late_or_early_they_arrive(monkeypatch, stages):
    under_way, arrived, started = [], {}, {}

    def start(copies):
        under_way.extend(copies)
        started.update(copies)

    def wait(newest=0):
        while len(under_way) > newest:
            arrived.update([under_way.pop(0)])

    def use(step, stage, done):
        assert all(memory[int(stage), part] == step for memory in (arrived, started) for part in range(3))
        return done + 1

    monkeypatch.setattr(pipeline, "start", start)
    monkeypatch.setattr(pipeline, "wait", wait)
    for steps in range(7):
        arrived.clear()
        with jax.disable_jit():
            copies = lambda step, stage: [((int(stage), part), int(step)) for part in range(3)]  # noqa: E731
            assert pipeline.pipeline(jnp.int32(steps), stages, copies, use, 0, copies_a_step=3) == steps
        assert not under_way


def test_a_result_and_a_left_operand_have_each_value_in_the_same_thread_and_register():
    def places(layout):
        layout, index = layout.to_mgpu(), np.arange(128 * 32).reshape(128, 32)
        shape, strides = layout.tiling.tile_shape(index.shape), layout.tiling.tile_strides(index.strides)
        tiled = np.lib.stride_tricks.as_strided(index, shape, strides)
        threads = [axis for axis in (*layout.warp_dims, *layout.lane_dims) if isinstance(axis, int)]
        return np.moveaxis(tiled, threads, range(3)).reshape(128, -1)

    np.testing.assert_array_equal(places(plgpu.Layout.WGMMA), places(mma.left_layout()))
