"""Several steps in a call, a step in several programs, and fewer drafts under load: none changes a token."""

import threading
from dataclasses import replace
from unittest import mock

import pytest

from jgdn.common.table import Bucket
from jgdn.engine import startup
from jgdn.engine.multi_step import ADDED_WAIT, StepCounter
from tests.engine.conftest import HOT, start
from tests.engine.driver import assert_all_memory_is_back, before_each_plan, on_its_thread, prompt_of, submit


@pytest.fixture(scope="module")
def bursting(tiny):
    """With leads too, as on a GPU."""
    table, plan = [[1, 1, 5], [2, 4, 1]], startup.plan

    def with_leads(*arguments):
        planned = plan(*arguments)
        return planned._replace(shapes=replace(planned.shapes, leads=True))

    with mock.patch.object(startup, "plan", with_leads):
        engine = start(tiny, max_num_seqs=4, num_scheduler_steps=3, num_speculative_tokens_per_batch_size=table)
    with engine:
        yield engine


def test_a_call_takes_several_steps_and_a_stream_gets_each(bursting, solo):
    sampling, calls, before = HOT | {"seed": 1, "max_tokens": 150}, [], bursting.stats().steps
    with before_each_plan(bursting, calls.append):
        reply = submit(bursting, prompt_of(60), **sampling).wait()
    assert reply.ids == solo.generate(prompt_of(60), **sampling).token_ids
    assert max(reply.runs) == 6 and len(calls) < len(reply.runs) / 2 < bursting.stats().steps - before
    assert len([key for key in bursting._loop.runner._compiled if key[0] == "lead"]) >= 2


def test_requests_join_and_leave_as_the_width_changes(bursting, solo):
    lengths = [200, 7, 30, 90, 2, 55]
    requests = [(prompt_of(9 + 20 * i), HOT | {"seed": i, "max_tokens": n}) for i, n in enumerate(lengths)]
    requests[2][1]["presence_penalty"] = 1  # no bursts while this one runs
    requests[3][1]["stop_token_ids"] = list(range(100, 120))
    replies = on_its_thread(bursting, lambda: [submit(bursting, prompt, **sampling) for prompt, sampling in requests])
    for (prompt, sampling), reply in zip(requests, replies, strict=True):
        assert reply.wait().ids == solo.generate(prompt, **sampling).token_ids
    assert max(replies[2].runs) == 2 and max(replies[0].runs) > 3

    history = requests[0][0] + replies[0].ids + [1, 2]  # its state was left whole, though it ended inside a burst
    again = bursting.generate(history, **requests[5][1])
    assert again.usage.cached_tokens == len(history) - 3
    assert again.token_ids == solo.generate(history, **requests[5][1]).token_ids
    assert_all_memory_is_back(bursting)


def test_a_cancellation_ends_a_stream_in_the_middle_of_its_bursts(bursting):
    started = threading.Event()
    request = bursting.submit([1], bursting.params(**HOT), lambda _: started.set())
    assert started.wait(120)
    bursting.cancel(request)
    assert on_its_thread(bursting, lambda: len(bursting._loop.scheduler.running)) == 0
    assert_all_memory_is_back(bursting)


@pytest.mark.parametrize(("seconds", "steps"), [(0.0005, 8), (0.003, 4), (0.006, 2), (0.011, 1)])
def test_the_two_calls_in_flight_add_at_most_the_stated_wait(seconds, steps):
    pace, bucket, now = StepCounter(8), Bucket(8, 1, False, 1), 0.0
    assert pace.steps(bucket) == 1
    for _ in range(9):
        taken = pace.steps(bucket)
        assert 2 * (taken - 1) * seconds <= ADDED_WAIT
        pace.read(bucket, taken, now := now + taken * seconds)
    assert pace.steps(bucket) == steps
