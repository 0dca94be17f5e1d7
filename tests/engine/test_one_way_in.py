"""Python and every HTTP dialect are one way in: the same request gives the same tokens, and the same failures."""

import contextlib
import json

import pytest

import jgdn
from serve.app import serving
from serve.settings import Settings
from tests.serve.process import Server
from tests.text.demo import TOKENIZER

ASK = [{"role": "user", "content": "Return the sum of two numbers."}]
SAMPLING = {"temperature": 0.7, "seed": 5, "logit_bias": {"11": -2}}
LIMIT = 12
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
ON, OFF = {"enable_thinking": True}, {"enable_thinking": False}  # always said, since /v1/messages defaults to off


def switches(on):
    return [
        {"enable_thinking": on},
        {"thinking": on},
        {"think": on},
        {"think": "low" if on else "none"},
        {"reasoning": {"enabled": on}},
        {"reasoning_effort": "low" if on else "none"},
        {"reasoning": {"effort": "max" if on else "none"}},
        {"chat_template_kwargs": {"enable_thinking": on}},
        {"chat_template_kwargs": {"thinking": on}},
        *({"thinking": {"type": kind}} for kind in (("enabled", "adaptive") if on else ("disabled", "between_tools"))),
    ]


BUDGETS = [
    ON | {"thinking_token_budget": 2},
    ON | {"thinking_budget": 2},
    ON | {"chat_template_kwargs": {"thinking_budget": 2}},
    {"thinking": {"type": "enabled", "budget_tokens": 2}},
    {"reasoning": {"max_tokens": 2}},
]
SCHEMAS = [
    {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": CITY}}},
    {"structured_outputs": {"json": CITY}},
    {"structured_outputs": {"json": json.dumps(CITY)}},
    {"guided_json": CITY},
    {"output_config": {"format": {"type": "json_schema", "schema": CITY}}},
    {"output_format": {"type": "json_schema", "schema": CITY}},
]
OBJECTS = [{"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}]
CHOICES = [
    {"guided_choice": ["red"]},
    {"guided_regex": "red"},
    {"structured_outputs": {"choice": ["red"]}},
    {"structured_outputs": {"regex": "red"}},
]


@pytest.fixture(scope="module")
def server(demo):
    with serving(demo, Settings(shutdown_timeout=0.1)) as url:
        yield Server(url)


@pytest.fixture
def ways(demo, server, monkeypatch):
    """Sends a request each way, checks that the engine had the same tokens each time, and gives them as text."""
    queued, enqueue = [], demo.client.enqueue
    monkeypatch.setattr(demo.client, "enqueue", lambda *given: queued.append(enqueue(*given)) or queued[-1])

    def send(fields, *, messages=ASK, anthropic=None, responses=None, as_text=True):
        queued.clear()
        reply = demo.generate(messages, max_tokens=LIMIT, **SAMPLING, **fields)
        prompt = queued[0].tokens[: reply.usage.prompt_tokens].tolist()
        bodies = {
            "chat/completions": fields | {"messages": messages, "max_completion_tokens": LIMIT},
            "messages": fields | {"messages": messages, "max_tokens": LIMIT} | (anthropic or {}),
            "responses": fields | {"input": messages, "max_output_tokens": LIMIT} | (responses or {}),
        }
        if as_text:
            bodies["completions"] = fields | {"prompt": prompt, "max_tokens": LIMIT}
        for route, body in bodies.items():
            assert (answer := server.call(f"/v1/{route}", SAMPLING | body)).status == 200, (route, answer.data)
            assert queued[-1].tokens.tolist() == prompt + reply.token_ids, (route, fields)
        assert len(queued) == 1 + len(bodies)
        return TOKENIZER.decode(prompt), reply.text

    return send


def test_every_spelling_gives_the_same_token_ids_in_python_and_each_dialect(ways):
    def one_outcome(spellings, **how):
        (outcome,) = {ways(fields, **how) for fields in spellings}
        return outcome

    assert one_outcome(switches(True))[0].endswith("<think>\n")
    assert one_outcome(switches(False))[0].endswith("</think>\n\n")
    assert "</think>" in one_outcome(BUDGETS)[1] and "</think>" not in ways(ON)[1]

    history = [*ASK, {"role": "assistant", "content": "Yes.", "reasoning": "Hm."}, *ASK]
    blocks = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Yes."}]
    items = [{"type": "reasoning", "content": "Hm."}, {"role": "assistant", "content": "Yes."}]
    kept = [{"preserve_thinking": True}, {"clear_thinking": False}, {"thinking": {"clear_thinking": False}}]
    anthropic = {"messages": [*ASK, {"role": "assistant", "content": blocks}, *ASK]}
    translated = {"messages": history, "anthropic": anthropic, "responses": {"input": [*ASK, *items, *ASK]}}
    assert "Hm." in one_outcome([OFF | fields for fields in kept], **translated)[0]

    schema = one_outcome([OFF | fields for fields in SCHEMAS])
    own = {"guided_json": None, "text": {"format": {"type": "json_schema", "schema": CITY}}}
    assert '"city"' in schema[1] and ways(OFF | {"guided_json": CITY}, responses=own) == schema
    assert one_outcome([OFF | fields for fields in OBJECTS])[1].startswith("{")
    assert one_outcome([OFF | fields for fields in CHOICES])[1] == "red"

    function = {"name": "weather", "description": "Today's.", "parameters": CITY}
    named = {"type": "function", "function": {"name": "weather"}}
    flat = {"type": "function", "name": "weather"}
    for chat, anthropic, responses, calls in [
        ("auto", {"type": "auto"}, "auto", None),
        ("none", {"type": "none"}, "none", False),
        ("required", {"type": "any"}, "required", True),
        (named, {"type": "tool", "name": "weather"}, flat, True),
        (
            {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}},
            {"type": "any"},
            {"type": "allowed_tools", "mode": "required", "tools": [flat]},
            True,
        ),
    ]:
        tool = {"name": "weather", "description": "Today's.", "input_schema": CITY}
        prompt, text = ways(
            OFF | {"tools": [{"type": "function", "function": function}], "tool_choice": chat},
            anthropic={"tools": [tool], "tool_choice": anthropic},
            responses={"tools": [{"type": "function", **function}], "tool_choice": responses},
            as_text=False,
        )
        assert "Today's." in prompt and calls in (None, text.startswith("<tool_call>"))


def test_vllms_sampling_fields_give_the_same_token_ids_in_python_and_each_dialect(ways):
    prompt, plain = ways(ON)
    assert ways(ON | {"allowed_token_ids": [40]})[1] == TOKENIZER.decode([40] * LIMIT)
    assert not ways(ON | {"bad_words": [word := plain.split()[0]]})[1].startswith(word)
    detection = {"repetition_detection": {"max_pattern_size": 1, "min_count": 3}}
    assert ways(ON | detection | {"allowed_token_ids": [40]})[1] == TOKENIZER.decode([40] * 3)
    assert ways(ON | {"truncate_prompt_tokens": 5})[0] == TOKENIZER.decode(TOKENIZER.encode(prompt)[-5:])


def test_both_routes_report_the_named_tokens_beside_the_sampled_one(demo, server):
    fields = {"logprob_token_ids": [7, 9], "allowed_token_ids": [40], "max_tokens": 1}
    (scores,) = demo.generate(ASK, **fields).logprobs
    expected = pytest.approx({f"token_id:{id}": value for id, value in ((40, scores.logprob), *scores.top)}, abs=1e-5)
    fields |= {"return_tokens_as_token_ids": True, "return_token_ids": True}
    chat = server.call("/v1/chat/completions", fields | {"messages": ASK, "logprobs": True, "top_logprobs": 5}).json
    top = chat["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    assert len(top) == 3 and {entry["token"]: entry["logprob"] for entry in top} == expected
    fields["prompt"] = chat["prompt_token_ids"]
    completion = server.call("/v1/completions", fields | {"logprobs": 0}).json
    assert completion["choices"][0]["logprobs"]["top_logprobs"] == [expected]
    assert server.call("/v1/completions", fields).json["error"]["param"] == "logprob_token_ids"


def test_python_hides_thinking_and_logs_what_the_template_lacks(demo, caplog):
    shown, hidden = demo.generate([ASK] * 2, [{}, {"include_reasoning": False}], max_tokens=4, reasoning_effort="low")
    assert shown.reasoning and hidden.reasoning is None and caplog.text.count("no reasoning effort") == 1


def test_each_key_has_its_own_prefix_cache_unless_it_is_shared(demo):
    def cached(server, key, prompt, **fields):
        body = {"prompt": prompt, "max_tokens": 1, **fields}
        return server.call("/v1/completions", body, {"X-Api-Key": key}).json["usage"]["prompt_tokens_details"]

    for token, shared in enumerate((False, True)):
        prompt = [20 + token] * 200
        with serving(demo, Settings(api_keys=("a", "b"), shared_prefix_cache=shared)) as url:
            counts = [cached(Server(url), key, prompt)["cached_tokens"] for key in "aab"]
            salted = cached(Server(url), "a", prompt, cache_salt="x")["cached_tokens"]
        assert (counts, salted) == ([0, 192, 192 * shared], 0)


def test_the_scheduler_knows_each_requests_key_and_submission_even_with_a_shared_cache(demo, monkeypatch):
    origins, add = [], demo._loop.scheduler.add
    monkeypatch.setattr(demo._loop.scheduler, "add", lambda request: origins.append(request.origin) or add(request))
    with serving(demo, Settings(api_keys=("a", "b"), shared_prefix_cache=True)) as url:
        for key, fields in [("a", {"n": 2}), ("a", {"cache_salt": "x"}), ("b", {"priority": 0})]:
            body = {"prompt": "x", "max_tokens": 1, **fields}
            assert Server(url).call("/v1/completions", body, {"X-Api-Key": key}).status == 200
        refused = Server(url).call("/v1/completions", {"prompt": "x", "priority": -1}, {"X-Api-Key": "a"})
    first, twin, later, other = origins
    assert first == twin < later and first.caller == later.caller != other.caller
    assert (refused.status, refused.json["error"]["param"]) == (400, "priority")


def test_health_fails_exactly_while_requests_get_503(demo, server):
    def statuses():
        return server.call("/health").status, server.call("/v1/completions", {"prompt": "x", "max_tokens": 1}).status

    with contextlib.ExitStack() as stack:
        demo.sleep()
        stack.callback(demo.wake_up)
        assert statuses() == (503, 503) and "asleep" in server.call("/health").json["error"]["message"]
        with pytest.raises(jgdn.EngineError, match="asleep"):
            demo.generate("x", guided_choice=["a"])
    assert statuses() == (200, 200)
