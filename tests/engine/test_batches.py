"""Many replies from one call: n, options for each prompt, arrays, tools and formats, and asyncio."""

import asyncio
import json

import jax.numpy as jnp
import numpy as np
import pytest

import jgdn
from tests.engine.conftest import HOT
from tests.engine.driver import assert_all_memory_is_back, forget_prefixes, on_its_thread, prompt_of, submit
from tests.serve.scripted import ScriptedEngine

SAMPLING = HOT | {"seed": 1, "max_tokens": 10}
ASK = [{"role": "user", "content": "Weather in Oslo?"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
CALL = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"


def ids(replies):
    return [ids(reply) if isinstance(reply, list) else reply.token_ids for reply in replies]


def test_n_replies_are_those_of_the_next_seeds_and_read_the_prompt_once(crowded, solo):
    forget_prefixes(crowded)
    replies = crowded.generate(prompt_of(200), n=6, **SAMPLING)
    assert ids(replies) == [solo.generate(prompt_of(200), **SAMPLING | {"seed": 1 + i}).token_ids for i in range(6)]
    assert [reply.usage.cached_tokens for reply in replies] == [0] + [192] * 5
    assert ids(solo.generate(prompt_of(200), n=2, **SAMPLING)) == ids(replies[:2])  # with no cache to share it through
    assert_all_memory_is_back(crowded)


def test_equal_prompts_go_on_when_the_one_that_they_wait_for_is_cancelled(crowded, solo):
    def send():
        first, *others = [submit(crowded, prompt_of(150), **SAMPLING) for _ in range(3)]
        first.cancel()
        return others

    assert [reply.wait().ids for reply in on_its_thread(crowded, send)] == 2 * ids(
        [solo.generate(prompt_of(150), **SAMPLING)]
    )
    assert_all_memory_is_back(crowded)


def test_each_prompt_may_have_its_own_options(crowded):
    first, second, equal = crowded.generate(["ab"] * 3, [{"max_tokens": 3}, {"n": 2}, {}], **SAMPLING)
    assert first.token_ids == equal.token_ids[:3] and second[0].token_ids == equal.token_ids != second[1].token_ids
    assert ids(crowded.generate(["ab"], {"n": 1}, **SAMPLING)) == [[equal.token_ids]]


def test_arrays_of_ids(crowded):
    rows = np.array([[1, 2, 3], [4, 5, 6]])
    want = ids(crowded.generate(rows.tolist(), **SAMPLING))
    for many in (rows, jnp.array(rows), list(jnp.array(rows)), rows.astype(np.uint16)):
        assert ids(crowded.generate(many, **SAMPLING)) == want
    for one in (jnp.array(rows)[1], list(jnp.array(rows)[1])):
        assert crowded.generate(one, **SAMPLING).token_ids == want[1]
    assert crowded.generate(rows[:0], **SAMPLING) == []


@pytest.mark.parametrize(
    ("prompts", "options", "words"),
    [
        ("a", {"n": 0}, "n"),
        (["a", "b"], {"sampling_params": [{}]}, "each of the 2 prompts"),
        (np.ones((2, 2, 2), int), {}, "integers"),
        (jnp.ones(3), {}, "integers"),
        (np.array(3), {}, "not ndarray"),
        ("a", {"tools": TOOLS}, "needs a prompt of messages"),
        ("a", {"structured_outputs": {"json": "{"}}, "not JSON"),
        ("a", {"structured_outputs": {"regex": "("}}, "structured_outputs cannot be enforced"),
    ],
)
def test_bad_calls(crowded, prompts, options, words):
    with pytest.raises(jgdn.RequestError, match=words):
        crowded.generate(prompts, **options)
    assert_all_memory_is_back(crowded)


def test_formats_hold_more_replies_than_there_are_slots(crowded):
    formats = [{"structured_outputs": {"choice": [f"yes {i // 5}", "no"]}} for i in range(12)]
    replies = crowded.generate(["a"] * 12, formats, seed=3, max_tokens=20)
    assert all(reply.content in (f"yes {i // 5}", "no") for i, reply in enumerate(replies))
    schema = {
        "type": "object",
        "properties": {"a": {"type": "boolean"}},
        "required": ["a"],
        "additionalProperties": False,
    }
    asked = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    assert json.loads(crowded.generate(ASK, response_format=asked, temperature=0, max_tokens=200).content).keys() == {
        "a"
    }


def test_a_reply_to_messages_comes_in_its_parts():
    engine = ScriptedEngine(f"It may rain.\n</think>\n\nOne moment.\n{CALL}")
    reply = engine.generate(ASK, tools=TOOLS)
    assert "weather" in engine.prompt and reply.text.endswith(CALL)
    assert (reply.reasoning, reply.content, reply.finish_reason) == ("It may rain.", "One moment.", "tool_calls")
    (call,) = reply.tool_calls
    assert call["function"]["name"] == "weather" and json.loads(call["function"]["arguments"]) == {"city": "Oslo"}

    cut = engine.generate(ASK, tools=TOOLS, max_tokens=len(reply.token_ids) - 14)
    assert (cut.tool_calls, cut.finish_reason) == ([], "length") and "<function=weather>" in cut.content
    plain = engine.generate(ASK)
    assert (plain.tool_calls, plain.finish_reason) == ([], "stop") and plain.content.endswith(CALL)
    engine.generate(
        [*ASK, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Rain"}], tools=TOOLS
    )
    assert CALL in engine.prompt
    engine.closed = True


def test_a_refused_prompt_in_a_list_is_named_by_its_index():
    with ScriptedEngine(context=64) as engine:
        for prompts, options, index, param in (
            (["a", "b", "word " * 99], {"n": 2}, 2, "prompt"),
            (["a", "b"], [{}, {"top_p": 9}], 1, "top_p"),
            (["a", "b", "c"], [{"n": 3}, {"guided_regex": "("}, {}], 1, "guided_regex"),
        ):
            with pytest.raises(jgdn.RequestError, match=rf"^prompts\[{index}\]: ") as refused:
                engine.generate(prompts, options)
            assert (refused.value.index, refused.value.param) == (index, param)
        with pytest.raises(jgdn.RequestError, match=r"^The prompt is empty"):
            engine.generate("")


def test_progress_is_shown_when_asked_for(crowded, capsys):
    crowded.generate(["a", "b"], **SAMPLING)
    assert not capsys.readouterr().err
    crowded.generate(["a", "b"], use_tqdm=True, **SAMPLING)
    assert "2/2" in capsys.readouterr().err


def test_asyncio(crowded):
    async def main():
        async def streamed():
            return [token.id async for token in crowded.astream("ab", **SAMPLING)]

        endless = asyncio.create_task(crowded.agenerate("ab", n=2, **HOT))
        whole, tokens = await asyncio.gather(crowded.agenerate(["ab", "c"], **SAMPLING), streamed())
        assert not endless.done()
        endless.cancel()
        with pytest.raises(asyncio.CancelledError):
            await endless
        return whole, tokens

    whole, tokens = asyncio.run(main())
    assert on_its_thread(crowded, lambda: len(crowded._loop.scheduler.running)) == 0
    assert ids(whole) == ids(crowded.generate(["ab", "c"], **SAMPLING)) and tokens == whole[0].token_ids
