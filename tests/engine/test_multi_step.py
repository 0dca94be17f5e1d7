"""Several steps in a call, a step in several programs, and fewer drafts under load: none changes a token."""

import threading
from dataclasses import replace
from unittest import mock

import pytest

from jgdn.common.table import Bucket
from jgdn.engine import startup
from jgdn.engine.multi_step import ADDED_WAIT, StepCounter
from tests.engine.conftest import HOT, start
from tests.engine.driver import assert_all_memory_is_back, before_each_plan, enqueue, on_its_thread, prompt_of, submit


@pytest.fixture(scope="module")
def stepping(tiny):
    """With segments too, as on a GPU."""
    table, plan = [[1, 1, 5], [2, 4, 1]], startup.plan

    def segmented(*arguments):
        planned = plan(*arguments)
        return planned._replace(shapes=replace(planned.shapes, segmented=True))

    with mock.patch.object(startup, "plan", segmented):
        engine = start(tiny, max_num_seqs=4, num_scheduler_steps=3, num_speculative_tokens_per_batch_size=table)
    with engine:
        yield engine


def test_a_call_takes_several_steps_and_a_stream_gets_each(stepping, solo):
    sampling, calls, before = HOT | {"seed": 1, "max_tokens": 150}, [], stepping.stats().steps
    with before_each_plan(stepping, calls.append):
        reply = submit(stepping, prompt_of(60), **sampling).wait()
    assert reply.ids == solo.generate(prompt_of(60), **sampling).token_ids
    assert max(reply.runs) == 6 and len(calls) < len(reply.runs) / 2 < stepping.stats().steps - before
    assert len([key for key in stepping._loop.runner._compiled if key[0] == "segment"]) >= 2


def test_requests_join_and_leave_as_the_width_changes(stepping, solo):
    lengths = [200, 7, 30, 90, 2, 55]
    requests = [(prompt_of(9 + 20 * i), HOT | {"seed": i, "max_tokens": n}) for i, n in enumerate(lengths)]
    requests[2][1]["presence_penalty"] = 1
    requests[3][1]["stop_token_ids"] = list(range(100, 120))
    replies = on_its_thread(stepping, lambda: [submit(stepping, prompt, **sampling) for prompt, sampling in requests])
    for (prompt, sampling), reply in zip(requests, replies, strict=True):
        assert reply.wait().ids == solo.generate(prompt, **sampling).token_ids
    assert max(replies[2].runs) == 2 and max(replies[0].runs) > 3

    history = requests[0][0] + replies[0].ids + [1, 2]  # its state was left whole, though it ended in mid-call
    again = stepping.generate(history, **requests[5][1])
    assert again.usage.cached_tokens == len(history) - 3
    assert again.token_ids == solo.generate(history, **requests[5][1]).token_ids
    assert_all_memory_is_back(stepping)


OPTIONS = [
    {"presence_penalty": 1.5, "frequency_penalty": 0.3, "repetition_penalty": 1.2, "logit_bias": {7: 20}},
    {"min_tokens": 20, "stop_token_ids": [7], "ignore_eos": False, "logit_bias": {7: 100}, "logprobs": 2},
    {"top_p": 0.5},
    {"top_k": 100, "top_p": 0.9, "logprobs": 20},
    {"top_k": 20, "logprob_token_ids": [3, 200]},
]


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: next(iter(options)))
def test_no_option_ends_multi_step_decoding_or_changes_with_it(stepping, solo, options):
    sampling, runner = HOT | {"seed": 5, "max_tokens": 40} | options, stepping._loop.runner
    with mock.patch.object(runner, "forward", wraps=runner.forward) as single_steps:
        got = stepping.generate(prompt_of(20), **sampling)
    assert single_steps.call_count == 1  # for its prompt
    want = solo.generate(prompt_of(20), **sampling)
    assert got.token_ids == want.token_ids and len(got.token_ids) == (21 if "min_tokens" in options else 40)
    for ours, theirs in zip(got.logprobs or (), want.logprobs or (), strict=True):
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-4)
        assert dict(ours.top) == pytest.approx(dict(theirs.top), abs=1e-4)


def test_a_cancellation_ends_a_stream_in_the_middle_of_its_calls(stepping):
    started = threading.Event()
    request = enqueue(stepping, [1], lambda _: started.set(), **HOT)
    assert started.wait(120)
    stepping._loop.cancel(request)
    assert on_its_thread(stepping, lambda: len(stepping._loop.scheduler.running)) == 0
    assert_all_memory_is_back(stepping)


@pytest.mark.parametrize(("seconds", "steps"), [(0.0005, 8), (0.003, 4), (0.006, 2), (0.011, 1)])
def test_the_two_calls_in_flight_add_at_most_the_stated_wait(seconds, steps):
    counter, bucket, now = StepCounter(8), Bucket(8, 1, False, 1), 0.0
    assert counter.steps(bucket) == 1
    for _ in range(9):
        taken = counter.steps(bucket)
        assert 2 * (taken - 1) * seconds <= ADDED_WAIT
        counter.read(bucket, taken, now := now + taken * seconds)
    assert counter.steps(bucket) == steps
