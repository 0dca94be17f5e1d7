"""vLLM's sampling fields: each gives the right tokens, with and without drafts."""

import random

import numpy as np
import pytest

import jgdn
from jgdn.engine.repetition import RepetitionDetector
from jgdn.schedule.sampling_params import RepetitionDetection
from tests.engine.conftest import HOT, PLAIN, start
from tests.text.demo import TOKENIZER

CODE = "def __init__(self, name, value):\n        self.name = name\n"
GREEDY = {"temperature": 0, "max_tokens": 24}


@pytest.fixture
def both(demo, demo_solo):
    """The reply with drafts, once it is known to be the reply without."""

    def generate(prompt=CODE, **fields):
        drafted, plain = (engine.generate(prompt, **GREEDY | fields) for engine in (demo, demo_solo))
        assert (drafted.token_ids, drafted.finish_reason) == (plain.token_ids, plain.finish_reason)
        return drafted

    return generate


def test_only_allowed_tokens_are_drawn_and_the_likeliest_of_them_wins(both):
    allowed = sorted({*both().token_ids[2:], 7, 4000})
    reply = both(allowed_token_ids=allowed, logprob_token_ids=allowed)
    assert reply.token_ids == [max(scores.top, key=lambda entry: entry[1])[0] for scores in reply.logprobs]
    assert set(both(allowed_token_ids=[7, 4000], seed=1, temperature=50).token_ids) == {7, 4000}


def test_a_bad_word_inside_an_accepted_run_is_cut_at_its_last_token(demo, both):
    tokens = list(demo.stream(CODE, **GREEDY))
    ids = [token.id for token in tokens]

    def is_a_drafted_word(end):
        word = TOKENIZER.decode(pair := ids[end - 1 : end + 1])
        drafted = tokens[end - 1].drafted and tokens[end].drafted
        return drafted and word.strip() == word and TOKENIZER.encode(word) == pair

    end = next(filter(is_a_drafted_word, range(2, len(ids))))
    pair = ids[end - 1 : end + 1]
    first = next(at for at in range(1, end + 1) if ids[at - 1 : at + 1] == pair)
    reply = both(bad_words=[TOKENIZER.decode(pair)])
    runner_up = both(logprobs=2).logprobs[first].top[1][0]
    assert first == end and reply.token_ids[: end + 1] == [*ids[:end], runner_up] and reply.usage.accepted_drafts
    assert all(reply.token_ids[at : at + 2] != pair for at in range(len(ids)))


def test_a_bad_word_is_banned_after_a_space_too(both):
    forced = {"logit_bias": dict.fromkeys(TOKENIZER.encode(" self") + TOKENIZER.encode("self"), 50)}
    assert "self" in both(**forced).text and "self" not in both(**forced, bad_words=["self"]).text


def test_both_restrictions_narrow_a_format(demo, demo_solo, both):
    choice = {"guided_choice": ["a", "b", "c"]}
    assert both(**choice, bad_words=["a", "b"]).text == "c"
    reply = both(**choice, allowed_token_ids=TOKENIZER.encode("b"))
    assert (reply.text, reply.finish_reason) == ("b", "stop")
    for engine in (demo, demo_solo):
        with pytest.raises(jgdn.RequestError, match="No token is allowed"):
            engine.generate(CODE, guided_regex="xy", allowed_token_ids=TOKENIZER.encode("x"))


def repeats(tokens, wanted):
    sizes = range(max(wanted.min_pattern_size, 1), wanted.max_pattern_size + 1)
    return any(tokens[-size * wanted.min_count :] == tokens[-size:] * wanted.min_count for size in sizes)


def test_the_detector_agrees_with_the_definition():
    rng = random.Random(0)
    for _ in range(200):
        least = rng.randrange(4)
        wanted = RepetitionDetection(least + rng.randrange(4), least, rng.randrange(2, 4))
        tokens, detector = rng.choices(range(2), k=30), RepetitionDetector(wanted)
        assert all(detector.push(np.array(tokens[:n])) == repeats(tokens[:n], wanted) for n in range(1, 31))


def test_a_repetition_ends_the_reply_on_the_token_that_completes_it(both):
    prompt, wanted = "x = [1, 1, 1, 1, 1, 1, 1, 1,", {"max_pattern_size": 4, "min_count": 3}
    ids = both(prompt).token_ids
    end = next(n for n in range(1, len(ids)) if repeats(ids[:n], RepetitionDetection(**wanted)))
    reply = both(prompt, repetition_detection=wanted)
    assert (reply.token_ids, reply.finish_reason) == (ids[:end], "repetition") and reply.usage.accepted_drafts
    assert len(both(prompt, repetition_detection=wanted, min_tokens=end + 2).token_ids) == end + 2


def test_truncation_keeps_the_prompts_end_or_its_start(demo, both):
    ids = TOKENIZER.encode(CODE)
    assert both(truncate_prompt_tokens=5).token_ids == both(ids[-5:]).token_ids != both(ids[:5]).token_ids
    assert both(ids, truncate_prompt_tokens=5, truncation_side="right").token_ids == both(ids[:5]).token_ids
    long, fields = "word " * 70_000 + CODE, {"truncate_prompt_tokens": -1, "max_tokens": 9}
    (request,) = demo.builder.completions([long], fields)
    assert request.prompt.tolist() == TOKENIZER.encode(long)[1 - demo.max_model_len :]
    assert request.params.max_tokens == 1


def test_named_tokens_have_their_place_in_the_whole_distribution(tiny, crowded, solo):
    fields, named = HOT | {"max_tokens": 12, "seed": 3}, [[5, 9, 200], [17]]
    with start(tiny, **PLAIN, max_logprobs=-1) as engine:
        whole = engine.generate([1, 2, 3], logprobs=-1, prompt_logprobs=30, **fields)
    for scores in whole.logprobs:
        assert len(scores.top) == engine.config.vocab_size
        assert np.exp([value for _, value in scores.top]).sum() == pytest.approx(1, abs=1e-5)
    assert [len(scores.top) for scores in whole.prompt_logprobs[1:]] == [30, 30]
    *replies, top = crowded.generate(
        [[1, 2, 3]] * 3, [*({"logprob_token_ids": ids} for ids in named), {"logprobs": 2}], **fields
    )
    for ids, reply in zip([*named, None], [*replies, top], strict=True):
        assert reply.token_ids == whole.token_ids and reply.usage.accepted_drafts
        for scores, all_scores in zip(reply.logprobs, whole.logprobs, strict=True):
            expected = {id: dict(all_scores.top)[id] for id in ids} if ids else dict(all_scores.top[:2])
            assert dict(scores.top) == pytest.approx(expected, abs=1e-4)


def test_only_a_request_that_has_options_runs_their_programs(demo, monkeypatch):
    runner, ran = demo._loop.runner, set()
    monkeypatch.setattr(runner, "program", lambda *key, run=runner.program: ran.add(key[0]) or run(*key))
    demo.generate(CODE, repetition_detection={"max_pattern_size": 2, "min_count": 9}, **GREEDY)
    assert "draw" in ran and not ran & {"logprobs", "draw_with_options"}
    demo.generate(CODE, logprob_token_ids=[1], **GREEDY)
    assert "logprobs" in ran and "draw_with_options" not in ran


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        *((name, {name: [4096]}) for name in ("allowed_token_ids", "logprob_token_ids")),
        *((name, {name: count}) for name in ("logprobs", "prompt_logprobs") for count in (21, -1)),
        *(("truncate_prompt_tokens", {"truncate_prompt_tokens": count}) for count in (0, 10**6)),
        ("bad_words", {"bad_words": [" "]}),
        ("thinking_token_budget", {"thinking_token_budget": 2, "allowed_token_ids": [1]}),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(demo, name, fields):
    with pytest.raises(jgdn.RequestError) as refusal:
        demo.generate(CODE, **fields)
    assert refusal.value.param == name
