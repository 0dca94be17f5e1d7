"""The whole step, kernels included, lowers for CUDA at the published widths. Layers of a kind share one trace."""

from dataclasses import replace

import jax
import pytest

from jgdn.common.table import Bucket
from jgdn.model import config as published
from jgdn.model.deterministic import DETERMINISTIC
from jgdn.model.numerics import FAST
from jgdn.pallas.cards import H100
from jgdn.pallas.deterministic import TWINS
from jgdn.pallas.kernels import Kernels
from tests.device.shapes import abstract_programs
from tests.pallas.conftest import lower_for_cuda, needs_mosaic

pytestmark = needs_mosaic
slow = pytest.mark.slow
SHAPES = {name: replace(shape, layer_types=shape.layer_types[:4]) for name, shape in published.SHAPES.items()}
QWEN4 = SHAPES.pop("Qwen4-35B-A3B")
DECODE, MIXED = Bucket(72, 8, False, 9), Bucket(2048, 32, True, 9)
TREE = Bucket(24, 1, False, 20, 7)


@pytest.mark.parametrize(
    ("shape", "quantization", "devices", "bucket"),
    [
        ("27B", "fp8", 1, TREE),
        *(pytest.param("27B", "fp8", n, b, marks=slow) for n in (2, 4, 8) for b in (DECODE, MIXED)),
        pytest.param("35B-A3B", "fp8", 4, DECODE, marks=slow),
        *(pytest.param(shape, None, 1, MIXED, marks=slow) for shape in SHAPES),
        *(pytest.param(shape, "fp8", 1, DECODE, marks=slow) for shape in SHAPES if shape != "27B"),
    ],
)
def test_it_lowers(shape, quantization, devices, bucket):
    programs = abstract_programs(SHAPES[shape], [bucket], devices=devices, quantization=quantization)
    kernels = Kernels(H100)
    traced = (programs[name, bucket].trace(kernels) for name in ("forward", "finish"))
    forward, finish = (program.lower(lowering_platforms=("cuda",)).as_text() for program in traced)
    assert not kernels.fallbacks and not kernels.failed
    mixers = ["delta_decode", "kv_write", "attention_decode"]
    for kernel in mixers + ["conv_prefill", "delta_scan", "attention_prefill"] * bucket.prefill:
        assert kernel in forward
    assert "stripe_winners" in finish and "mosaic_gpu" in finish
    assert "griddepcontrol" in forward and ("move_lines" in finish) == bucket.is_tree
    assert ("all_reduce" in forward) == (devices > 1)


@slow
@pytest.mark.parametrize(
    ("shape", "card", "devices", "bucket"),
    [("27B", H100, 8, Bucket(8, 1, False, 1)), ("35B-A3B", H100._replace(only_portable=True), 1, DECODE)],
)
def test_int4_and_an_fp8_cache_lower_on_hopper_and_on_the_portable_kernels_alone(shape, card, devices, bucket):
    config, kernels = replace(SHAPES[shape], kv_scales=((0.5, 0.25), (1.0, 1.0))), Kernels(card)
    programs = abstract_programs(config, [bucket], devices=devices, quantization="int4", fp8_pages=True)
    for name in ("forward", "finish"):
        programs[name, bucket].trace(kernels).lower(lowering_platforms=("cuda",))
    assert not kernels.fallbacks and not kernels.failed
    portable = {choice.op.name for choice in kernels.choices.values() if choice.candidate.is_portable}
    every = {choice.op.name for choice in kernels.choices.values()}
    matmuls = {"linear", "delta_projection", "swiglu", "output_projection", "head_logits"}
    assert portable == (every if card.only_portable else matmuls)
    for choice in kernels.choices.values():
        assert jax.eval_shape(choice.error).shape == ()


@slow
@pytest.mark.parametrize("shape", ["27B", "35B-A3B"])
def test_each_kernel_that_a_step_runs_is_checked_at_its_own_widths(shape):
    config, kernels = SHAPES[shape], Kernels(H100)
    programs = abstract_programs(config, [MIXED], quantization="fp8")
    for name in ("forward", "finish"):
        programs[name, MIXED].trace(kernels)
    by_op = {choice.op.name: choice for choice in kernels.choices.values()}
    assert len(by_op) == 14 and ("experts" in by_op) != ("swiglu" in by_op)
    x, qkvz, _ = by_op["delta_projection"].arguments
    assert x.shape == (MIXED.tokens, config.hidden_size) and qkvz.takes_fp8
    for choice in by_op.values():
        assert jax.eval_shape(choice.error).shape == ()
        lower_for_cuda(choice.error)


@slow
@pytest.mark.parametrize(("bucket", "numerics"), [(MIXED, FAST), (DECODE, DETERMINISTIC)])
def test_qwen4_has_a_kernel_for_each_op_but_the_n_grams(bucket, numerics):
    kernels, programs = Kernels(H100), abstract_programs(QWEN4, [bucket], quantization="fp8", numerics=numerics)
    forward, _ = (
        programs[name, bucket].trace(kernels).lower(lowering_platforms=("cuda",)).as_text()
        for name in ("forward", "finish")
    )
    assert not kernels.fallbacks and not kernels.failed
    streams = "streams_add_down" if bucket.prefill else "streams_norm"
    assert all(name in forward for name in (streams, "index_write", "index_scores", "attend_groups"))
    assert ("group_mask" in forward) == (numerics is FAST) == ("dot_general" in forward)
    assert {choice.constants.get("gate") for choice in kernels.choices.values()} == {None, "sigmoid"}
    for choice in kernels.choices.values():
        assert jax.eval_shape(choice.error).shape == ()


@slow
def test_a_share_too_narrow_for_a_kernel_falls_back_and_says_why():
    """What each of 16 devices holds of 35B-A3B: experts 32 wide."""
    programs, kernels = abstract_programs(SHAPES["35B-A3B"].shard(16), [DECODE, MIXED]), Kernels(H100)
    for bucket in (DECODE, MIXED):
        for name in ("forward", "finish"):
            programs[name, bucket].trace(kernels).lower(lowering_platforms=("cuda",))
    assert list(kernels.fallbacks) == ["experts"] and "whole tiles" in kernels.fallbacks["experts"]
    assert not kernels.failed


@slow
@pytest.mark.parametrize(("shape", "quantization", "bucket"), [("27B", "fp8", DECODE), ("35B-A3B", None, MIXED)])
def test_a_deterministic_step_leaves_no_matmul_to_a_library(shape, quantization, bucket):
    programs = abstract_programs(SHAPES[shape], [bucket], quantization=quantization, numerics=DETERMINISTIC)
    kernels = Kernels(H100)
    text = programs["forward", bucket].trace(kernels).lower(lowering_platforms=("cuda",)).as_text()
    assert not kernels.fallbacks and not kernels.failed
    assert "dot_general" not in text and "delta_decode" not in text and "recurrence_decode" in text
    ops = [choice.op for choice in kernels.choices.values()]
    assert TWINS["attention_decode"] in ops and all(op is TWINS.get(op.name, op) for op in ops)
    for choice in kernels.choices.values():
        assert jax.eval_shape(choice.error).shape == ()
