"""What the cache keeps under pressure: the real scheduler at the 27B's proportions, with no device."""

import numpy as np

from jgdn.common.table import make_buckets
from jgdn.schedule.pool import Pool
from jgdn.schedule.prefix_cache import PrefixCache
from jgdn.schedule.request import Limits, Request
from jgdn.schedule.sampling_params import SamplingParams
from jgdn.schedule.scheduler import Scheduler

START, STATE_PAGES, SLOTS = 0, 35, 4


class Host:
    def __init__(self, pages, host_pages=0, own_turns=0):
        self.limits = Limits(2**20, 1000, (), own_turns=own_turns)
        self.pool, self.rng = Pool(SLOTS + 2, pages), np.random.default_rng(0)
        self.cache = PrefixCache(self.pool, STATE_PAGES, host_pages, patience=SLOTS)
        buckets = make_buckets([(1,)] * SLOTS, 2048, 2)
        self.scheduler = Scheduler(self.pool, self.cache, buckets, max_prompt_tokens=2048, message_start=START)

    def message(self, length):
        return [START, *self.rng.integers(1, 1000, length - 1).tolist()]

    def cached(self, *prompts):
        """Answers each with a few tokens, and gives how much of it was reused."""
        requests = [Request([*p, START, 1], SamplingParams(max_tokens=3), self.limits) for p in prompts]
        for request in requests:
            self.scheduler.add(request)
        while plan := self.scheduler.plan():
            for row, request in plan.live():
                if plan.yields(row):
                    request.append(7)
                    if request.length == request.limit:
                        self.scheduler.remove(request, remember=True)
        assert self.pool.pages_in_use == 0
        return [request.cached_tokens for request in requests]

    def take_turns(self, users, turns):
        """The share of earlier prompts that was reused."""
        histories, earlier, reused = [self.message(4000) for _ in range(users)], 0, 0
        self.cached(*histories)
        for _ in range(turns):
            earlier += sum(map(len, histories))
            histories = [history + self.message(40) + self.message(60) for history in histories]
            reused += sum(self.cached(*histories))
        return reused / earlier


def test_users_taking_turns_need_little_more_than_their_keys_and_one_state_each():
    host = Host(pages=16 * (72 + STATE_PAGES) + SLOTS * STATE_PAGES)
    assert host.take_turns(users=16, turns=5) > 0.95
    host.cache.clear()
    assert len(host.pool.free_pages) == host.pool.pages


def test_the_host_holds_the_turns_that_the_device_cannot():
    assert Host(pages=700).take_turns(users=16, turns=3) < 0.5
    assert Host(pages=700, host_pages=2500).take_turns(users=16, turns=3) > 0.95


def test_a_system_prompt_stays_through_a_long_agent_run():
    host = Host(pages=800)
    system = host.message(3000)
    history = system + host.message(50)
    host.cached(history)
    for _ in range(100):
        known, history = len(history), history + host.message(50) + host.message(150)
        assert host.cached(history)[0] > known - 64
    assert host.cached(system + host.message(50)) == [3000 // 64 * 64]


def test_an_edited_history_resumes_near_the_change():
    host = Host(pages=2000)
    messages = [host.message(500) for _ in range(60)]
    for end in range(2, 61, 2):
        host.cached(np.concatenate(messages[:end]))
    for changed in (50, 31, 13):
        (cached,) = host.cached(np.concatenate([*messages[:changed], host.message(20), *messages[changed + 1 :]]))
        assert 0 <= 500 * changed - cached < host.cache.stretch + 1000


def test_prompts_that_never_come_back_do_not_push_out_a_shared_one():
    host = Host(pages=600)
    system = host.message(2000)
    for _ in range(20):
        found = host.cached(system + host.message(30))
        host.cached(*(host.message(1500) for _ in range(3)))
    assert found == [2000 // 64 * 64]


def test_a_system_prompt_after_the_formats_own_turn_is_shared_from_the_second_request_on():
    host = Host(pages=1000, own_turns=1)
    tools, system = host.message(640), host.message(1280)
    host.cached(tools + system + host.message(300))
    assert host.cached(tools + system + host.message(300)) == [1920]
    assert host.cached(tools + host.message(300) + host.message(300)) == [640]
