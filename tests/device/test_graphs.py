"""A step is one CUDA graph. XLA compiles for cards that are absent, and lists what the host would launch."""

import re
from dataclasses import replace

import numpy as np
import pytest
from jax.sharding import AxisType, Mesh

from jgdn.common.table import Bucket
from jgdn.device.compiler import GPU_OPTIONS, graph_options
from jgdn.model.config import SHAPES
from jgdn.model.sharding import AXIS
from jgdn.pallas.cards import H100
from jgdn.pallas.kernels import Kernels
from tests.device.shapes import abstract_programs
from tests.pallas.conftest import needs_mosaic
from tests.pallas.other_cards import absent_devices
from tests.pallas.test_other_cards import no_plugin

pytestmark = [needs_mosaic, no_plugin, pytest.mark.slow]
CONFIG = replace(SHAPES["0.8B"], layer_types=SHAPES["0.8B"].layer_types[2:4])


def thunks(name, bucket, devices, folder):
    """The kinds of those that the host launches, and of all."""
    mesh = Mesh(np.array(absent_devices(90, devices)), (AXIS,), axis_types=(AxisType.Auto,))
    program = abstract_programs(CONFIG, [bucket], mesh=mesh, multi_step=True)[name, bucket]
    options = GPU_OPTIONS | graph_options(devices, program.is_loop) | {"xla_dump_to": str(folder)}
    program.trace(Kernels(H100)).lower().compile(options)
    text = next(folder.glob("*thunk_sequence_after_thunk_passes.txt")).read_text()
    return re.findall(r"^\d+: k(\w+)", text, re.MULTILINE), re.findall(r"\d+: k(\w+)", text)


@pytest.mark.parametrize("name", ["forward", "finish"])
def test_on_two_cards_with_its_all_reduces(name, tmp_path):
    launched, every = thunks(name, Bucket(8, 1, False, 3), 2, tmp_path)
    assert launched == ["CommandBuffer"] and any("AllReduce" in kind for kind in every)


def test_several_steps_on_one_card_with_the_samplers_branches_and_loops(tmp_path):
    launched, every = thunks("multi_step", Bucket(8, 1, False, 1), 1, tmp_path)
    assert launched == ["CommandBuffer"] and every.count("While") == 3 and "Conditional" in every
