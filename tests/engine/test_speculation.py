"""Drafts change how fast tokens come, never which."""

from concurrent.futures import Future
from functools import cache

import jax.numpy as jnp
import numpy as np
import pytest

from jgdn import EngineError
from jgdn.common.sizes import MAX_ACCEPTED
from tests.checkpoints import END_THINK, THINK, TWO_LAYERS, write_checkpoint
from tests.engine.conftest import HOT, start, start_optimised
from tests.engine.driver import assert_all_memory_is_back, on_its_thread, prompt_of, submit

CODE = [
    "class Point:\n    def __init__(self, x, y):\n",
    "import os\nimport sys\n\n\ndef main(argv):\n",
    "def read(path):\n    try:\n",
    "    if not isinstance(value, str):\n",
]


@cache
def answer(plain, prompt, **sampling):
    return plain.generate(list(prompt), **sampling).token_ids


def compare(engine, plain, prompts, samplings):
    runs = set()
    for prompt in prompts:
        for sampling in samplings:
            reply = submit(engine, prompt, **sampling, max_tokens=100).wait()
            assert reply.ids == answer(plain, tuple(prompt), **sampling, max_tokens=100)
            runs |= set(reply.runs)
    bucket = engine._loop.scheduler.buckets[0]
    assert runs >= set(range(1, bucket.passes + 2)) and max(runs) <= min(bucket.width, MAX_ACCEPTED)


@pytest.mark.parametrize("drafts", [1, 8, None])
def test_random_weights(tiny, solo, crowded, drafts):
    engine = crowded if drafts is None else start(tiny, num_speculative_tokens=drafts, max_num_seqs=1)
    samplings = [{"temperature": 0, "ignore_eos": True}, HOT | {"seed": 1}, HOT | {"seed": -5}]
    compare(engine, solo, [prompt_of(length) for length in (1, 20, 150)], samplings)


@pytest.mark.parametrize(
    "drafts", [pytest.param(1, marks=pytest.mark.slow), pytest.param(4, marks=pytest.mark.slow), None]
)
def test_demo(demo, demo_solo, drafts):
    engine = demo if drafts is None else start("demo", num_speculative_tokens=drafts, max_num_seqs=1, max_model_len=512)
    samplings = [{"temperature": 0, "ignore_eos": True}, {"temperature": 0.7, "seed": 1, "ignore_eos": True}]
    compare(engine, demo_solo, [engine.tokenizer.encode(text) for text in CODE], samplings)


def tokens_per_step(engine, **sampling):
    usages = [engine.generate(text, **sampling, max_tokens=100, ignore_eos=True).usage for text in CODE]
    return 100 * len(CODE) / sum(usage.steps for usage in usages)


@pytest.mark.parametrize("only_the_best", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}], ids=str)
def test_a_filter_that_leaves_the_greedy_reply_accepts_drafts_as_greedy_decoding_does(demo, only_the_best):
    greedy = tokens_per_step(demo, temperature=0)
    assert greedy > 3 and tokens_per_step(demo, temperature=1, seed=0, **only_the_best) > 0.95 * greedy


@pytest.mark.parametrize(
    "penalty",
    [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"logit_bias": dict.fromkeys(range(0, 512, 2), -100)}],
    ids=lambda penalty: next(iter(penalty)),
)
def test_drafts_are_drawn_under_the_rows_penalties(crowded, solo, penalty):
    """A drafter that has them is right as often as without them. One that ignores them loses 15% or more."""
    sampling = HOT | {"temperature": 2.5, "seed": 3, "max_tokens": 600}
    free, penalised = crowded.generate([1], **sampling), crowded.generate([1], **sampling, **penalty)
    assert penalised.token_ids[:80] == solo.generate([1], **sampling | {"max_tokens": 80}, **penalty).token_ids
    assert penalised.token_ids != free.token_ids and penalised.tokens_per_step > 0.92 * free.tokens_per_step


def test_a_copy_is_drafted_further_than_the_head_reaches(crowded, solo):
    """Random weights copy nothing, so the reply itself is the prediction. Cold, the head is seldom right."""
    sampling = {"temperature": 0.3, "seed": 0, "max_tokens": 200, "allowed_token_ids": range(97, 123)}
    plain = solo.generate([1], **sampling)
    unaided = crowded.generate([1], **sampling)
    predicted = submit(crowded, [1], **sampling, prediction=plain.text).wait()
    assert predicted.ids == unaided.token_ids == plain.token_ids
    assert max(predicted.runs) == MAX_ACCEPTED and len(predicted.runs) < unaided.usage.steps / 2
    assert crowded.generate([1], **sampling).usage.steps == unaided.usage.steps  # the next finds nothing of it
    assert crowded.generate([1], **sampling, prediction="wrong " * 9999).token_ids == plain.token_ids


def test_each_node_of_a_tree_gets_the_grammars_mask_for_its_own_path(crowded, solo):
    """Each letter decides what may follow it. Lookup learns the pairs, so long paths are accepted."""
    fields = {"temperature": 5, "seed": 2, "structured_outputs": {"regex": "(ab|cde|f[gh]i){60}"}}
    reply = crowded.generate([1], **fields)
    assert reply.token_ids == solo.generate([1], **fields).token_ids
    assert set(reply.text) == set("abcdefghi") and reply.tokens_per_step > 1.5


def test_logits_that_are_not_finite_end_their_own_request_with_an_error(crowded, solo):
    sampling, params = HOT | {"seed": 9, "max_tokens": 40}, crowded._loop.runner.params
    healthy, whole = solo.generate([2], **sampling).token_ids, solo.generate([1], **sampling).token_ids
    end = next(i for i in range(9, 40) if whole[i] not in [1, 2, *whole[:i], *healthy])
    bad, embed = whole[end], params["embed"]
    params["embed"] = embed.at[bad].set(jnp.nan)  # as if that token's activations overflowed
    try:
        in_reply, other = submit(crowded, [1], **sampling), submit(crowded, [2], **sampling)
        assert other.wait().ids == healthy
        assert in_reply.wait().ids == whole[: end + 1] and "not finite" in str(in_reply.updates[-1].error)
        for options in ({"max_tokens": 5}, {"max_tokens": 0, "prompt_logprobs": 0}):
            with pytest.raises(EngineError, match="not finite"):
                crowded.generate([3, bad, 4], **options)
    finally:
        params["embed"] = embed
    assert crowded.error is None and crowded.generate([1], **sampling).token_ids == whole
    assert_all_memory_is_back(crowded)


def test_a_stop_inside_an_accepted_run_ends_text_logprobs_and_usage(crowded):
    sampling = HOT | {"seed": 6, "max_tokens": 200, "logprobs": 0}
    whole = submit(crowded, [3], **sampling).wait()
    inside = next(
        index
        for index, token in enumerate(whole.tokens)
        if token.drafted and token.id < 128 and token.text == chr(token.id) and token.id not in whole.ids[:index]
    )
    before = "".join(token.text for token in whole.tokens[:inside])
    for stop in ({"stop_token_ids": [whole.ids[inside]]}, {"stop": chr(whole.ids[inside])}):
        cut = crowded.generate([3], **sampling, **stop)
        assert (cut.token_ids, cut.text, cut.finish_reason) == (whole.ids[: inside + 1], before, "stop")
        assert len(cut.logprobs) == cut.usage.completion_tokens == inside + 1


class EvenAfterOdd:
    """A grammar under which parities alternate."""

    last = 0

    def masks(self, taken, drafts):
        self.last = [self.last, *taken][-1]
        done = Future()
        last = [self.last, *(path[-1] for path in drafts)]
        done.set_result(np.int32([[0x55555555 if token % 2 else ~0x55555555] * 16 for token in last]))
        return done


def test_drafts_are_checked_against_a_grammar(crowded, solo):
    sampling = HOT | {"seed": 7, "max_tokens": 80}
    free, bound = submit(crowded, [4], **sampling), submit(crowded, [3], EvenAfterOdd(), **sampling)
    assert [token % 2 for token in bound.wait().ids] == [1, 0] * 40
    assert bound.ids == submit(solo, [3], EvenAfterOdd(), **sampling).wait().ids
    assert max(bound.runs) > 2
    assert free.wait().ids == solo.generate([4], **sampling).token_ids


def test_a_grammar_that_is_late_holds_up_its_own_row_alone(crowded, solo):
    class Late(EvenAfterOdd):
        """Its third answer comes only when the other request has ended."""

        asked, held = 0, Future()

        def masks(self, taken, drafts):
            self.asked, self.answer = self.asked + 1, super().masks(taken, drafts)
            return self.held if self.asked == 3 else self.answer

    sampling, late = HOT | {"seed": 7, "max_tokens": 200}, Late()
    bound, free = on_its_thread(
        crowded, lambda: (submit(crowded, [3], late, **sampling), submit(crowded, [4], **sampling))
    )
    assert free.wait().ids == solo.generate([4], **sampling).token_ids and len(bound.updates) == 2
    late.held.set_result(late.answer.result())
    assert bound.wait().ids == submit(solo, [3], EvenAfterOdd(), **sampling).wait().ids


@pytest.mark.parametrize("budget", [0, 1, 5, 13])
def test_a_thinking_budget_is_exact_inside_an_accepted_run(crowded, solo, budget):
    unasked = {THINK: -100, END_THINK: -100}
    sampling = HOT | {"seed": 8, "max_tokens": 30, "thinking_token_budget": budget, "logit_bias": unasked}
    reply = crowded.generate([1, THINK], **sampling)
    assert [i for i, token in enumerate(reply.token_ids) if token == END_THINK] == [budget]
    assert reply.token_ids == solo.generate([1, THINK], **sampling).token_ids and reply.tokens_per_step > 2
    assert END_THINK not in crowded.generate([1, THINK, END_THINK], **sampling).token_ids


def test_drafts_come_from_the_whole_vocabulary(tmp_path):
    folder = write_checkpoint(tmp_path, vocab_size=131_072, **TWO_LAYERS)
    with start_optimised(folder, max_num_seqs=1, num_speculative_tokens=2) as engine:
        drafted = [token.id for token in engine.stream([1], **HOT, seed=0, max_tokens=150) if token.drafted]
    assert {token // 16_384 for token in drafted} == set(range(8))
