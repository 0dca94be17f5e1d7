"""The whole step, kernels included, lowers for CUDA at the published shapes."""

import dataclasses

import pytest

from jgdn.device.table import Bucket
from jgdn.model.config import SHAPES
from jgdn.pallas import backend
from tests.pallas.conftest import lower_for_cuda, needs_mosaic
from tests.shapes import abstract_programs, lower

pytestmark = needs_mosaic
slow = pytest.mark.slow
DECODE, MIXED = Bucket(72, 8, False), Bucket(2048, 32, True)


@pytest.mark.parametrize(
    ("shape", "quantization", "devices", "bucket"),
    [
        ("27B", "fp8", 1, DECODE),
        *(pytest.param("27B", "fp8", n, b, marks=slow) for n in (2, 4, 8) for b in (DECODE, MIXED)),
        pytest.param("35B-A3B", "fp8", 4, DECODE, marks=slow),
        *(pytest.param(shape, None, 1, MIXED, marks=slow) for shape in SHAPES),
        *(pytest.param(shape, "fp8", 1, DECODE, marks=slow) for shape in SHAPES if shape != "27B"),
    ],
)
def test_it_lowers(shape, quantization, devices, bucket):
    programs = abstract_programs(SHAPES[shape], [bucket], kind="kernel", devices=devices, quantization=quantization)
    forward, finish = (lower(programs[name, bucket], "cuda").as_text() for name in ("forward", "finish"))
    mixers = ["conv_decode", "delta_recurrent", "kv_write", "attention_decode"]
    for kernel in mixers + ["conv_prefill", "delta_scan", "attention_prefill"] * bucket.prefill:
        assert kernel in forward
    assert "draft_logits" in finish and "mosaic_gpu" in finish
    assert ("all_reduce" in forward) == (devices > 1)


@slow
@pytest.mark.parametrize("op", [field.name for field in dataclasses.fields(backend.Kernels)])
def test_each_start_up_check_lowers(op):
    lower_for_cuda(lambda: backend._check(op, SHAPES["35B-A3B" if op == "experts" else "27B"]))
