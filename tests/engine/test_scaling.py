"""The work grows no faster than the requests. It is counted in lines and steps run, which no other load can change."""

import sys

import pytest

from tests.engine.driver import on_its_thread, prompt_of, submit


def lines_run(engine, requests, prompt_tokens, max_tokens):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace if frame.f_globals.get("__name__", "").startswith("jgdn.") else None

    def begin():
        prompts = [prompt_of(prompt_tokens, seed) for seed in range(requests)]
        replies = [submit(engine, p, temperature=0, ignore_eos=True, max_tokens=max_tokens) for p in prompts]
        sys.settrace(trace)
        return replies

    for reply in on_its_thread(engine, begin):
        assert len(reply.wait().ids) == max_tokens
    on_its_thread(engine, lambda: sys.settrace(None))
    return count


@pytest.mark.parametrize(
    ("usual", "tenfold"),
    [((1, 128, 1), (1, 1280, 1)), ((1, 4, 60), (1, 4, 600)), ((32, 4, 3), (320, 4, 3))],
    ids=["prompt", "output", "queue"],
)
def test_ten_times_the_work(solo, usual, tenfold):
    solo.generate([1], max_tokens=3)  # compiling is not counted
    assert 3 < lines_run(solo, *tenfold) / lines_run(solo, *usual) < 10.5


@pytest.mark.parametrize("max_tokens", [1, 5])
def test_a_queue_waits_for_no_step_of_requests_that_have_reached_their_limit(solo, max_tokens):
    def begin():
        greedy = {"temperature": 0, "ignore_eos": True, "max_tokens": max_tokens}
        return solo.stats().steps, [submit(solo, prompt_of(4, seed), **greedy) for seed in range(10)]

    before, replies = on_its_thread(solo, begin)
    assert all(len(reply.wait().ids) == max_tokens for reply in replies)
    assert solo.stats().steps - before == 10 * max_tokens + (max_tokens > 1)  # one finds the last request done


def test_a_request_for_one_token_takes_one_step(crowded):
    before = crowded.stats().steps
    for seed in range(3):
        assert len(crowded.generate(prompt_of(9, seed), max_tokens=1, ignore_eos=True).token_ids) == 1
    assert crowded.stats().steps - before == 3
