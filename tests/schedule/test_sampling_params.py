"""Sampling parameters: their one form, and their refusals."""

import numpy as np
import pytest

from jgdn.errors import RequestError
from jgdn.schedule.sampling_params import SamplingParams


def test_parameters_are_brought_to_one_form():
    params = SamplingParams(top_k=-1, stop="x", stop_token_ids=[3], logit_bias={5: -1e9}, seed=2**64 - 1)
    assert (params.top_k, params.stop, params.stop_token_ids, params.logit_bias) == (0, ("x",), (3,), {5: -100})


def test_numpys_numbers_are_numbers():
    params = SamplingParams(
        seed=np.int64(3),
        temperature=np.float32(0.5),
        stop_token_ids=np.arange(2),
        logit_bias={np.int32(1): np.float64(2)},
    )
    assert params == SamplingParams(seed=3, temperature=0.5, stop_token_ids=[0, 1], logit_bias={1: 2})


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("max_tokens", -1), ("max_tokens", True), ("temperature", -0.1), ("temperature", float("nan"))),
        *(("top_p", 0), ("top_k", -2), ("min_p", 1.1), ("presence_penalty", 3), ("repetition_penalty", 0)),
        *(("seed", 2**64), ("stop", [1]), ("stop_token_ids", range(33)), ("logit_bias", {1: float("nan")})),
        *(("logprobs", -2), ("ignore_eos", 1), ("min_tokens", 9), ("allowed_token_ids", []), ("bad_words", "a")),
        ("repetition_detection", {"max_pattern_size": 2, "min_count": 1}),
        ("repetition_detection", {"min_pattern_size": 3, "max_pattern_size": 2, "min_count": 2}),
    ],
)
def test_a_bad_parameter_is_refused_by_name(field, value):
    with pytest.raises(RequestError, match=field) as refusal:
        SamplingParams(**{"max_tokens": 8, field: value})
    assert refusal.value.param == field
