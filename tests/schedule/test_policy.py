"""Fair turns and priority: the real scheduler, with no device. A step gives each decoding request one token."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from jgdn.common.table import PREFILL, make_buckets
from jgdn.common.transfers import EncodeImage
from jgdn.device.tower import block_steps, image_buckets
from jgdn.model.config import SHAPES
from jgdn.model.vision_config import VisionConfig
from jgdn.schedule.images import Image, PromptImages, TowerCost
from jgdn.schedule.pool import Pool
from jgdn.schedule.prefix_cache import PrefixCache
from jgdn.schedule.request import Limits, Origin, Request
from jgdn.schedule.sampling_params import SamplingParams
from jgdn.schedule.scheduler import Scheduler

BUDGET = 2048


class Host:
    def __init__(self, rows=32, pages=8000, budget=BUDGET, seed=0, **options):
        pool, self.rng = Pool(rows + 4, pages), np.random.default_rng(seed)
        buckets = make_buckets([(1,)] * rows, budget, 2)
        self.scheduler = Scheduler(pool, PrefixCache(pool, 2), buckets, max_prompt_tokens=budget, **options)
        self.encoded = []  # each step's runs of the tower
        self.steps, self.ended = [], []  # each step's prompt tokens, and the requests in the order that they ended

    def submit(self, prompt, max_tokens=1, n=1, caller=None, priority=0):
        ids = self.rng.integers(1, 1000, prompt) if isinstance(prompt, int) else prompt
        params, origin = SamplingParams(max_tokens=max_tokens, priority=priority), Origin.new(caller)
        requests = [Request(ids, params, Limits(2**20, 1000, ()), origin=origin) for _ in range(n)]
        for request in requests:
            self.scheduler.add(request)
        return requests

    def step(self, count=1):
        for _ in range(count):
            plan = self.scheduler.plan()
            self.encoded.append([each for each in plan.transfers if isinstance(each, EncodeImage)])
            self.steps.append(int(plan.table.rows["length"][plan.table.rows["kind"] == PREFILL].sum()))
            for row, request in plan.live():
                if plan.yields(row):
                    request.append(7)
                    request.in_flight -= request.length < request.limit
                    if request.length == request.limit:
                        self.scheduler.remove(request, remember=True)
                        self.ended.append(request)

    def finish(self, requests):
        """How many steps that takes."""
        before = len(self.steps)
        while any(request.length < request.limit for request in requests):
            self.step()
        return len(self.steps) - before


def test_a_short_prompt_passes_long_ones_in_a_small_step_of_its_own():
    host = Host()
    long = host.submit(65_536) + host.submit(65_536)
    host.step(3)
    assert host.finish(host.submit(100)) == 1 and host.steps[-1] == 100
    assert host.finish(long) == 61 and host.ended[1:] == long  # the long ones lose that step, and keep their order


def test_a_turn_is_short_if_its_history_is_cached():
    host = Host()
    (first,) = host.submit(100_000, max_tokens=3)
    host.finish([first])
    host.submit(65_536), host.submit(65_536), host.step()
    assert host.finish(host.submit(np.r_[first.tokens, 1:500])) == 1 and host.steps[-1] < 600


def test_a_flood_of_short_prompts_leaves_a_long_one_every_second_step():
    host = Host()
    (long,) = host.submit(20 * BUDGET)
    while not long.generated:
        host.submit(900), host.submit(900), host.step()
    assert len(host.steps) <= 40 and len(host.ended) > 30


def test_plain_load_fills_every_step_in_order_of_arrival_and_preempts_nobody():
    host = Host()
    requests = [host.submit(int(length))[0] for length in host.rng.integers(1, 33, 200) * 64]
    host.finish(requests)
    assert host.ended == requests and set(host.steps[:-1]) == {BUDGET} and not host.scheduler.stats.preemptions


@pytest.mark.parametrize("hog", ["one request with n=128", "one caller's 128 requests"])
def test_a_newcomer_takes_a_slot_from_whoever_holds_them_all(hog):
    host = Host()
    many = host.submit(200, 150, n=128) if "n=" in hog else [host.submit(200, 150, caller="a")[0] for _ in range(128)]
    host.step(10)
    assert len(host.scheduler.running) == 32 and host.finish(host.submit(20, max_tokens=4)) == 4
    host.finish(many)
    assert host.scheduler.stats.preemptions == 1


def test_two_busy_callers_get_half_of_the_slots_each():
    host = Host()
    for caller, count in [("a", 500), ("b", 100)]:
        for _ in range(count):
            host.submit(30, max_tokens=20, caller=caller)
        host.step(25)
    assert sum(request.origin.caller == "b" for request in host.scheduler.running) == 16


@pytest.mark.parametrize("scarce", [{"rows": 4}, {"pages": 22}], ids=["slots", "pages"])
def test_priority_preempts_the_least_urgent_and_orders_the_queue(scarce):
    host = Host(**scarce)
    running = [host.submit(200, 50, priority=priority)[0] for priority in (3, 9, 3, 3)]
    host.step(5)
    queued = [host.submit(200, 5, priority=priority)[0] for priority in (10, -1)]
    assert host.finish(queued[1:]) == 5 and [request.was_preempted for request in running] == [
        False,
        True,
        False,
        False,
    ]
    host.finish(running + queued)
    assert running[1].queue_seconds and not queued[0].was_preempted and host.ended.index(queued[0]) > 1


def test_an_urgent_long_prompt_goes_before_one_that_has_begun():
    host = Host()
    host.submit(10 * BUDGET), host.step()
    assert host.finish(host.submit(10 * BUDGET, priority=-1)) == 10


@pytest.mark.parametrize("seed", range(12))
def test_no_request_starves_under_endless_overload(seed):
    """More comes than can be served, for as long as any of the first requests is unfinished."""
    host = Host(rows=4, pages=40, budget=128, seed=seed)

    def arrival():
        prompt, tokens = host.rng.choice([5, 5, 60, 300, 2000]), host.rng.choice([1, 4, 30])
        return host.submit(int(prompt), int(tokens), host.rng.choice([1, 1, 1, 6]), host.rng.choice([*"aaab", None]))

    watched = [request for _ in range(8) for request in arrival()] + host.submit(2400, 30, caller="a")
    while any(request.length < request.limit for request in watched):
        if len(host.scheduler.waiting) < 200:
            arrival(), host.submit(5, caller=f"new {len(host.steps)}" if seed % 2 else "b")
        host.step()
        assert len(host.steps) < 4000
    assert len(host.scheduler.waiting) > 20


@pytest.mark.parametrize("streams", [0, 1])
def test_the_tower_holds_a_stream_up_for_at_most_a_full_step_and_runs_each_block_once(streams):
    config = replace(SHAPES["27B"], vision=VisionConfig())
    cost = TowerCost(config.vision.depth, partial(block_steps, config, image_buckets(16_384, cpu=False), BUDGET))
    host, placed, at = Host(tower=cost), [], 70
    for side in (128, 45, 45, 80, 20, 128):
        placed.append((at, Image(np.zeros(0), side, side, 2, bytes([len(placed)]))))
        at += side * side + 2
    host.submit(5, max_tokens=1000, n=streams), streams and host.step()
    request = Request(np.ones(at + 9), SamplingParams(max_tokens=1), Limits(2**20, 1000, ()), PromptImages(placed))
    host.scheduler.add(request)
    host.finish([request])

    def blocks(run):
        return range(run.first, run.last or cost.depth)

    ran = [block for step in host.encoded for run in step for block in blocks(run)]
    longest = max(
        sum(len(blocks(run)) * cost.block_steps(run.grid[0] ** 2 // 4) for run in step) for step in host.encoded
    )
    assert ran == list(range(cost.depth)) * 6 and (longest <= 1 if streams else longest > 10)


def test_admitting_from_one_large_submission_does_not_look_through_it(monkeypatch):
    looks = []
    monkeypatch.setattr(Request, "awaits_masks", property(looks.append))
    host = Host()
    host.finish(host.submit(10, n=3000))
    assert len(looks) < 3 * 3000
