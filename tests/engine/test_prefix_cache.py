"""A hit gives the tokens and the acceptance of a miss."""

import argparse
import inspect

import pytest

from tests.checkpoints import IM_START
from tests.engine.conftest import HOT, start
from tests.engine.driver import forget_prefixes, prompt_of, submit

SAMPLING = HOT | {"seed": 1, "max_tokens": 40}


def cached_tokens(engine, solo, prompt):
    hit = submit(engine, prompt, **SAMPLING).wait()
    forget_prefixes(engine)
    miss = submit(engine, prompt, **SAMPLING).wait()
    assert miss.updates[-1].usage.cached_tokens == 0
    assert hit.ids == miss.ids == solo.generate(prompt, **SAMPLING).token_ids
    assert hit.runs == miss.runs and max(hit.runs) > 3
    return hit.updates[-1].usage.cached_tokens


@pytest.fixture(autouse=True)
def empty(crowded):
    forget_prefixes(crowded)


def test_a_turn_goes_on_from_the_end_of_the_reply(crowded, solo):
    history = prompt_of(100) + crowded.generate(prompt_of(100), **SAMPLING).token_ids
    assert cached_tokens(crowded, solo, history + prompt_of(9)) == len(history) - 1


def test_after_a_stop_inside_an_accepted_run(crowded, solo):
    whole = submit(crowded, prompt_of(100), **SAMPLING).wait()
    stop = next(t.id for i, t in enumerate(whole.tokens) if i > 10 and t.drafted and t.id not in whole.ids[:i])
    forget_prefixes(crowded)
    history = prompt_of(100) + crowded.generate(prompt_of(100), **SAMPLING, stop_token_ids=[stop]).token_ids
    assert cached_tokens(crowded, solo, history + prompt_of(9)) == len(history) - 1


def test_a_turn_that_drops_the_reply_goes_on_from_the_last_message_boundary(crowded, solo):
    messages = [IM_START, *prompt_of(30), IM_START, *prompt_of(170), IM_START]
    crowded.generate(messages + prompt_of(70), **SAMPLING)
    assert cached_tokens(crowded, solo, messages + prompt_of(20)) == 192


def test_a_system_prompt_is_kept_from_its_first_use(crowded, solo):
    system = [IM_START, *prompt_of(140), IM_START]
    crowded.generate([*system, *prompt_of(100), IM_START, 1], **SAMPLING)
    assert cached_tokens(crowded, solo, [*system, *prompt_of(50), IM_START, 1]) == 128


def test_plain_prompts_are_kept_where_two_of_them_parted(crowded, solo):
    for ending in (60, 61):
        crowded.generate(prompt_of(140) + prompt_of(ending), max_tokens=1)
    assert cached_tokens(crowded, solo, prompt_of(140) + prompt_of(5)) == 128


def test_the_token_after_a_snapshot_must_match_too(crowded, solo):
    crowded.generate([*prompt_of(128), 1], **SAMPLING)  # its last MTP entry is made with this 1
    assert cached_tokens(crowded, solo, [*prompt_of(128), 2]) == 0


def test_with_the_cache_off_nothing_is_kept(solo):
    solo.generate([prompt_of(200), prompt_of(200)], **SAMPLING)
    assert solo._memory.slots == 1 and solo._loop.scheduler.cache is None
    assert solo.stats().prefix_cache_queries == 0


def test_the_second_turn_of_a_long_conversation_computes_under_a_tenth(demo, demo_solo):
    source = demo.tokenizer.decode(demo.tokenizer.encode(inspect.getsource(argparse))[:8000])
    messages = [{"role": "user", "content": source}]
    answer = demo.generate(messages, max_tokens=30).text.rpartition("</think>")[2]
    messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": "Write a parser."}]
    second = demo.generate(messages, max_tokens=30)
    assert second.usage.prompt_tokens > 8000
    assert second.usage.prompt_tokens - second.usage.cached_tokens < second.usage.prompt_tokens / 10
    assert second.token_ids == demo_solo.generate(messages, max_tokens=30).token_ids


def test_salts_keep_prompts_apart(crowded):
    def cached(salt):
        return crowded.generate(prompt_of(100), max_tokens=1, cache_salt=salt).usage.cached_tokens

    assert [bool(cached(salt)) for salt in ("a", "b", None, "a")] == [False, False, False, True]


def test_a_turn_that_went_to_the_host_comes_back_whole(tiny, solo):
    with start(tiny, max_num_seqs=1, num_gpu_blocks_override=10, kv_offloading_size=0.01) as engine:
        prompts = [[IM_START, *prompt_of(200, user), IM_START, 1] for user in range(5)]
        engine.generate(prompts, **SAMPLING)
        for prompt in prompts[:2]:
            assert engine._loop.runner._on_host
            hit = engine.generate(prompt + prompt_of(30), **SAMPLING)
            assert hit.usage.cached_tokens == 192
            assert hit.token_ids == solo.generate(prompt + prompt_of(30), **SAMPLING).token_ids
