"""`deterministic` on the kernels, at the published widths."""

from dataclasses import replace
from unittest import mock

import pytest

import jgdn
from jgdn.common.table import Table
from jgdn.model.config import SHAPES, interleave_layers
from tests.engine.driver import prompt_of
from tests.engine.same_bits import ALONE, HOT, cases_alone, differing, differing_when_scored

pytestmark = pytest.mark.usefixtures("gpu")
OPTIONS = {"load_format": "dummy", "kernels": "pallas", "num_gpu_blocks_override": 128, "warmup": False}
CROWDED = {"max_num_seqs": 8, "num_scheduler_steps": 3}
DRAFTS = [[1, 1, 0], [5, 8, 3]]  # by the number of requests. Two get a tree, and up to four get 8


def shorten(monkeypatch, shape):
    monkeypatch.setitem(SHAPES, shape, replace(SHAPES[shape], layer_types=interleave_layers(4), vocab_size=16_384))


@pytest.mark.parametrize("kernels", ["pallas", "portable"])
@pytest.mark.parametrize("weights", [None, "fp8", "int4"], ids=["bf16", "fp8", "int4"])
@pytest.mark.parametrize("shape", ["27B", "35B-A3B"])
def test_no_bit_depends_on_the_traffic(monkeypatch, deep_drafts, shape, weights, kernels):
    shorten(monkeypatch, shape)
    options = OPTIONS | {"kernels": kernels, "quantization": weights, "deterministic": True}
    options["warmup"] = True  # this traffic needs nearly every program, and a warm-up compiles them side by side
    with jgdn.Engine(shape, **options, **ALONE) as alone:
        cases = cases_alone(alone, 200)
    sizes = {"num_speculative_tokens_per_batch_size": DRAFTS, "max_num_batched_tokens": 1024}
    with jgdn.Engine(shape, **options, **CROWDED, **sizes) as engine:
        with mock.patch.object(Table, "empty", wraps=Table.empty) as tables:
            assert not differing(engine, cases)
        assert not differing_when_scored(engine, cases)
        assert engine.backend == "pallas"
    assert {call.args[0].width - 1 for call in tables.call_args_list} == {19, 0, 8, 3}


def test_without_the_option_some_do(monkeypatch, deep_drafts):
    shorten(monkeypatch, "27B")
    with jgdn.Engine("27B", quantization="fp8", **OPTIONS, **ALONE) as alone:
        cases = cases_alone(alone, 50)
    with jgdn.Engine("27B", quantization="fp8", max_num_batched_tokens=256, **OPTIONS, **CROWDED) as engine:
        assert differing(engine, cases)


def same_among_others(engine):
    def reply(count):
        prompts = [prompt_of(700 - 20 * i, i) for i in range(count)]
        engine.reset_prefix_cache()
        first = engine.generate(prompts, **HOT, max_tokens=200, seed=0, logprobs=2)[0]
        assert first.tokens_per_step > 2
        return first.token_ids, first.logprobs

    return reply(1) == reply(8) == reply(32)


def test_a_reply_of_the_whole_27b_is_the_same_alone_and_among_others():
    options = OPTIONS | {"num_gpu_blocks_override": 1024}
    with jgdn.Engine("27B", quantization="fp8", deterministic=True, **options) as engine:
        assert same_among_others(engine)
