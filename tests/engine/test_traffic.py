"""Whatever else the engine is doing, a request gets the answer that it would get alone without drafts."""

import random
import threading

import jax
import pytest

from tests.checkpoints import IM_START, TWO_LAYERS, write_checkpoint
from tests.engine.conftest import HOT, PLAIN, start
from tests.engine.driver import (
    assert_all_memory_is_back,
    before_each_plan,
    enqueue,
    on_its_thread,
    poisoner,
    prompt_of,
    submit,
)

OPTIONS = [
    {"temperature": 0},
    {"top_k": 20, "top_p": 0.95},
    {"top_k": 300},
    {"top_p": 0.9},
    {"min_p": 0.3},
    {"presence_penalty": 1.5, "frequency_penalty": 0.5},
    {"repetition_penalty": 1.5, "logit_bias": {7: 20.0, 9: -100.0}},
    {"stop_token_ids": list(range(40, 52)), "min_tokens": 5},
    {"stop": list("abcdefgh")},
    {"logprobs": 2},
    {"prompt_logprobs": 1},
]


def random_request(rng, history):
    prompt = prompt_of(rng.choice([rng.randint(1, 11), rng.randint(12, 250)]), rng.randrange(1000))
    if history and rng.random() < 0.5:  # go on from an earlier request, or leave it part way
        earlier = rng.choice(history)
        prompt = [*earlier[: rng.choice([len(earlier), rng.randint(1, len(earlier))])], IM_START, *prompt[:20]][:400]
    sampling = HOT | {"seed": rng.randrange(2**64), "max_tokens": rng.choice([5, 6, 30, 90, 240, 240])}
    for option in rng.sample(OPTIONS, rng.choice([0, 0, 1, 2])):
        sampling |= option
    return prompt, sampling


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
def test_random_traffic(crowded, solo, seed):
    send_random_traffic(crowded, solo, seed)


@pytest.mark.slow
def test_random_traffic_on_experts_with_trees_and_chains_in_turn(tmp_path):
    folder = write_checkpoint(tmp_path, moe=True, **TWO_LAYERS)
    options = {"max_num_seqs": 4, "num_gpu_blocks_override": 10, "num_speculative_tokens_per_batch_size": [[3, 4, 8]]}
    with start(folder, **PLAIN) as solo, start(folder, warmup=True, **options) as engine:
        assert [b.is_tree for b in engine._loop.scheduler.buckets if not b.prefill] == [True, True, False]
        send_random_traffic(engine, solo, seed=0)


def send_random_traffic(crowded, solo, seed):
    rng, poison, before = random.Random(seed), poisoner(crowded), crowded.stats()
    sent, cancelled, compiled, done = [], set(), [], threading.Event()
    assert_all_memory_is_back(crowded)  # what earlier tests left cached would change the schedule

    def meddle(scheduler):
        scheduler.max_prompt_tokens = rng.choice([rng.randint(1, 9), rng.randint(10, 128), 128])
        poison()
        going = [reply for *_, reply in sent if not reply.ended.is_set() and reply not in cancelled]
        if going and rng.random() < 0.015:
            cancelled.add(leaving := rng.choice(going))
            leaving.cancel()
            going.remove(leaving)
        while len(sent) < 60 and (rng.random() < 0.12 or not going):
            prompt, sampling = random_request(rng, [p + r.ids for p, _, r in sent[-8:]])
            going.append(submit(crowded, prompt, **sampling))
            sent.append((prompt, sampling, going[-1]))
        if not going:
            done.set()

    def record(event, duration_secs, **_):
        if event.startswith("/jax/core/compile/"):
            compiled.append(event)

    jax.monitoring.register_event_duration_secs_listener(record)
    with before_each_plan(crowded, meddle):
        on_its_thread(crowded, lambda: None)
        assert done.wait(600)
    jax.monitoring.unregister_event_duration_listener(record)

    after = crowded.stats()
    assert compiled == [] and after.compilations_after_ready == 0
    assert cancelled and after.preemptions > before.preemptions and after.prefix_cache_hits > before.prefix_cache_hits
    assert {run for *_, reply in sent for run in reply.runs} >= set(range(1, 10))
    assert_all_memory_is_back(crowded)
    for prompt, sampling, reply in sent:
        alone = solo.generate(prompt, **sampling)
        if reply in cancelled:
            assert reply.ids == alone.token_ids[: len(reply.ids)]
            continue
        assert reply.ids == alone.token_ids
        assert "".join(token.text for token in reply.tokens) == alone.text
        assert reply.updates[-1].finish_reason == alone.finish_reason
        got = [token.logprobs for token in reply.tokens] + list(reply.updates[0].prompt_logprobs or [])
        want = (alone.logprobs or []) + (alone.prompt_logprobs or [])
        assert [s.logprob for s in got if s] == pytest.approx([s.logprob for s in want if s], abs=1e-3)


def test_prompts_as_short_as_a_decode_row_and_such_last_chunks(crowded, solo):
    prompts = [prompt_of(chunk + length) for chunk in (0, 128) for length in range(1, 11)]
    sampling = HOT | {"seed": 1, "max_tokens": 12}
    want = [completion.token_ids for completion in solo.generate(prompts, **sampling)]
    assert [crowded.generate(prompt, **sampling).token_ids for prompt in prompts] == want
    assert [completion.token_ids for completion in crowded.generate(prompts, **sampling)] == want


def test_a_slot_full_of_nan_gives_the_same_answer(crowded, solo):
    assert_all_memory_is_back(crowded)
    on_its_thread(crowded, poisoner(crowded))
    sampling = HOT | {"seed": 2, "max_tokens": 30}
    assert crowded.generate([5], **sampling).token_ids == solo.generate([5], **sampling).token_ids


def test_streams_move_while_a_long_prompt_is_read_and_dead_rows_spare_slot_and_page_zero(crowded, solo):
    assert_all_memory_is_back(crowded)
    pool, sampling = crowded._loop.scheduler.pool, HOT | {"seed": 3, "max_tokens": 120}
    pool.free_slots.sort(reverse=True), pool.free_pages.sort(reverse=True)
    steps_at_first_token = []

    def begin():
        first = submit(crowded, prompt_of(9), **sampling)
        enqueue(crowded, prompt_of(400), lambda _: steps_at_first_token.append(len(first.runs)), max_tokens=1)
        return first

    first = on_its_thread(crowded, begin).wait()
    assert first.ids == solo.generate(prompt_of(9), **sampling).token_ids
    assert steps_at_first_token == [3]  # 400 tokens take four chunks of 128, and the stream moved beside each


def test_finish_cancel_and_admit_in_one_step(crowded, solo):
    sampling, later = HOT | {"seed": 4, "max_tokens": 40}, []

    def begin():
        others = [submit(crowded, prompt_of(3, seed), **HOT, max_tokens=100) for seed in range(3)]

        def on_update(update):
            if update.finish_reason:  # the next step, with all four rows, is already on the device
                for other in others:
                    other.cancel()
                later.extend(submit(crowded, prompt_of(2, seed), **sampling) for seed in range(4))
                done.set()

        enqueue(crowded, [1], on_update, **HOT, max_tokens=25)

    done = threading.Event()
    on_its_thread(crowded, begin)
    assert done.wait(120)
    for seed, reply in enumerate(later):
        assert reply.wait().ids == solo.generate(prompt_of(2, seed), **sampling).token_ids


def test_a_request_that_just_fits_runs_to_its_last_position(crowded, solo):
    assert crowded.max_model_len == 640
    for seed in range(2):  # the second time from a checkpoint, with no page to spare
        reply = submit(crowded, prompt_of(600), **HOT, seed=seed).wait()
        assert reply.ids == solo.generate(prompt_of(600), **HOT, seed=seed, max_tokens=40).token_ids
        assert reply.updates[-1].finish_reason == "length"
    assert len(crowded.generate(prompt_of(639), **HOT).token_ids) == 1


def test_every_accepted_length_crosses_a_page_boundary_and_the_last_step_may_have_no_drafts(crowded, solo):
    crossing, ends_bare = set(), False
    for seed in range(200):
        prompt, sampling = prompt_of(59 + seed % 5, seed), HOT | {"seed": seed, "max_tokens": 10 + seed % 7}
        sampling["temperature"] /= 1 + seed % 3 * 4  # a tree that is hot nearly always has its first draft right
        reply, position = submit(crowded, prompt, **sampling).wait(), len(prompt)
        assert reply.ids == solo.generate(prompt, **sampling).token_ids
        for run in reply.runs:
            if position <= 64 < position + run:
                crossing.add(run)
            position += run
        ends_bare |= reply.runs[-1] == 1 and 1 < reply.runs[-2] < 9
        if crossing >= set(range(1, 10)) and ends_bare:
            return
    pytest.fail(f"only runs of {crossing} crossed")
