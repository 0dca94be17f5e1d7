"""Seeded traffic for `deterministic`, and the replies that differ in any bit from their runs alone."""

import random
import threading
from typing import NamedTuple

from tests.checkpoints import IM_START
from tests.engine.driver import before_each_plan, on_its_thread, prompt_of, submit

# So hot that the noise, which the drafter shares, decides most draws: random weights then accept runs of any length.
HOT = {"temperature": 5.0, "ignore_eos": True}
PENALTIES = {"presence_penalty": 1.5, "frequency_penalty": -0.3, "repetition_penalty": 1.1}
OPTIONS = [{}, {}, {"temperature": 0}, {"top_k": 20, "top_p": 0.95}, {"top_p": 0.9}, PENALTIES]
ALONE = {"num_speculative_tokens": 0, "max_num_seqs": 1, "enable_prefix_caching": False, "max_num_batched_tokens": 64}


class Case(NamedTuple):
    prompt: list[int]
    sampling: dict
    ids: list[int]
    logprobs: list


def cases_alone(engine, count, seed=0):
    """Half of them go on from an earlier one, or leave it part way."""
    rng, cases = random.Random(seed), []
    while len(cases) < count:
        prompt = prompt_of(rng.choice([rng.randint(1, 11), 63, 64, 65, 128, rng.randint(12, 250)]), len(cases))
        if cases and rng.random() < 0.5:
            earlier = rng.choice([case.prompt + case.ids for case in cases[-6:]])
            shared = rng.choice([len(earlier), rng.randint(1, len(earlier))])
            prompt = [*earlier[: min(shared, 330)], IM_START, *prompt[:20]]
        sampling = HOT | rng.choice(OPTIONS) | {"seed": rng.randrange(2**64), "max_tokens": rng.choice([5, 30, 90])}
        sampling["logprobs"] = rng.choice([2, 2, 2, None])
        out = engine.generate(prompt, **sampling)
        cases.append(Case(prompt, sampling, out.token_ids, out.logprobs or []))
    return cases


def differing(engine, cases, seed=0, meddle=lambda: None):
    """Those that come out otherwise when they arrive and are preempted at random, with chunks of random sizes."""
    rng, replies, all_sent, before = random.Random(seed), [], threading.Event(), engine.stats()
    most = engine._loop.scheduler.max_prompt_tokens

    def arrive(scheduler):
        scheduler.max_prompt_tokens = rng.choice([rng.randint(1, most), most])
        meddle()
        if scheduler.running and rng.random() < 0.05:
            scheduler._preempt(scheduler.running[-1])
        while len(replies) < len(cases) and (rng.random() < 0.15 or all(r.ended.is_set() for r in replies)):
            replies.append(submit(engine, cases[len(replies)].prompt, **cases[len(replies)].sampling))
        if len(replies) == len(cases):
            all_sent.set()

    with before_each_plan(engine, arrive):
        on_its_thread(engine, lambda: None)
        assert all_sent.wait(600)
        for reply in replies:
            assert not reply.wait().updates[-1].error

    longest = max(cases, key=lambda case: len(case.prompt))  # twice more, so that one prefix hit is certain
    cases = [*cases, longest, longest]
    replies += [submit(engine, longest.prompt, **longest.sampling).wait() for _ in range(2)]

    after = engine.stats()
    assert after.preemptions > before.preemptions
    assert after.prefix_cache_hits > before.prefix_cache_hits
    assert max(run for r in replies for run in r.runs) > max(b.passes for b in engine._loop.scheduler.buckets)
    got = [(reply.ids, [token.logprobs for token in reply.tokens if token.logprobs]) for reply in replies]
    return [case for case, mine in zip(cases, got, strict=True) if mine != (case.ids, case.logprobs)]


def differing_when_scored(engine, cases):
    def scored(case):
        return engine.generate(case.prompt + case.ids, max_tokens=0, prompt_logprobs=2).prompt_logprobs

    return [case for case in cases if case.logprobs and scored(case)[len(case.prompt) :] != case.logprobs]
