"""Fair turns and priority in a real engine: they change who waits, and no token."""

import time

import pytest

from jgdn import RequestError
from jgdn.engine.prompts import build
from tests.engine.conftest import HOT, PLAIN, start_optimised
from tests.engine.driver import Reply, assert_all_memory_is_back, before_each_plan, on_its_thread, prompt_of, submit


def together(engine, requests):
    replies = [Reply() for _ in requests]
    engine.client.submit(enumerate(requests), lambda index, update: replies[index](update))
    return replies


def test_a_short_request_takes_a_slot_from_a_large_one_whose_replies_do_not_change(crowded, solo):
    sampling, short, before = HOT | {"seed": 0, "max_tokens": 60}, [], crowded.stats().preemptions

    def arrive(scheduler):
        if not short and len(scheduler.running) == 4 and all(request.generated for request in scheduler.running):
            short.append(submit(crowded, [2], **sampling | {"max_tokens": 4}))
        elif short and short[0].ended.is_set() and len(short) == 1:
            short.append(sum(reply.ended.is_set() for reply in many))

    many = []
    with before_each_plan(crowded, arrive):
        on_its_thread(crowded, lambda: many.extend(together(crowded, build(crowded.builder, [1], sampling).copies(8))))
        ids = [reply.wait().ids for reply in many]
    assert short[1] == 0 and crowded.stats().preemptions > before
    assert ids == [reply.token_ids for reply in solo.generate([1], n=8, **sampling)]
    assert short[0].ids == solo.generate([2], **sampling).token_ids[:4]
    assert_all_memory_is_back(crowded)


def test_a_short_prompt_passes_a_long_one(crowded, solo):
    sampling, short, seen = HOT | {"seed": 1, "max_tokens": 5}, [], []

    def arrive(scheduler):
        if scheduler.running and not short:
            short.append(submit(crowded, prompt_of(20), **sampling))
        if short and short[0].updates:
            seen.append(sum(request.to_prefill for request in scheduler.running))

    with before_each_plan(crowded, arrive):
        long = submit(crowded, prompt_of(400), **sampling).wait()
    assert seen[0] > 0
    assert [long.ids, short[0].wait().ids] == [solo.generate(prompt_of(n), **sampling).token_ids for n in (400, 20)]


def test_a_priority_is_refused_without_the_policy_and_obeyed_with_it(crowded, solo, tiny):
    with pytest.raises(RequestError, match="priority must be 0 unless"):
        crowded.generate([1], priority=1)
    sampling = HOT | {"seed": 2, "max_tokens": 30}
    with start_optimised(tiny, **PLAIN, scheduling_policy="priority") as engine:
        urgent = []

        def arrive(scheduler):
            if not urgent and scheduler.running and scheduler.running[0].generated > 3:
                urgent.append(submit(engine, [2], **sampling, priority=-1))

        with before_each_plan(engine, arrive):
            slow = submit(engine, [1], **sampling).wait()
        assert urgent[0].ended.is_set() and engine.stats().preemptions == 1
    assert [slow.ids, urgent[0].ids] == [solo.generate([token], **sampling).token_ids for token in (1, 2)]


def test_requests_with_a_format_count_as_waiting_and_later_plain_ones_do_not_overtake_them(demo):
    order, format = [], {"structured_outputs": {"regex": "[a-z ]{900}"}, "max_tokens": 100}  # outlasts a compile

    def send(name, **fields):
        request = build(demo.builder, "x", fields)
        return demo.client.submit([(0, request)], lambda _, update: update.finish_reason and order.append(name))

    blocker = send("blocker", ignore_eos=True)
    formats = [send(index, **format) for index in range(6)]
    send("plain", max_tokens=1)
    assert formats[0].started.result(120) is formats[1].started.result(120) is None
    assert wait_for(lambda: demo.stats().waiting == 7)
    demo.client.cancel(blocker)
    assert wait_for(lambda: len(order) == 7)
    assert order == [*range(6), "plain"]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()
