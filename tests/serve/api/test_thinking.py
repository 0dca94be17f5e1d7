"""Every spelling of thinking on, off, limited, kept and hidden, on every route that takes a conversation."""

import pytest

from jgdn.text.tokenizer import Tokenizer
from tests.serve.scripted import ScriptedEngine, scripted_server
from tests.text.demo import DEMO

CHAT, ROUTES = "/v1/chat/completions", ["/v1/chat/completions", "/v1/messages", "/v1/responses"]
HELLO = {"messages": [{"role": "user", "content": "Hi"}], "input": "Hi"}


def spellings(on):
    return [
        {"enable_thinking": on},
        {"think": on},
        {"reasoning": {"enabled": on}},
        {"reasoning_effort": "low" if on else "none"},
        {"reasoning": {"effort": "max" if on else "none"}},
        {"chat_template_kwargs": {"enable_thinking": on}},
        {"chat_template_kwargs": {"thinking": on}},
        {"enable_thinking": on, "chat_template_kwargs": {"reasoning_effort": "none" if on else "low"}},
        {"enable_thinking": not on, "chat_template_kwargs": {"enable_thinking": on}},
        *({"thinking": {"type": kind}} for kind in (("enabled", "adaptive") if on else ("disabled", "between_tools"))),
    ]


@pytest.mark.parametrize("on", [True, False])
def test_each_spelling_overrides_the_servers_default(on):
    engine = ScriptedEngine()
    with scripted_server(engine, template_defaults={"enable_thinking": not on}) as server:
        for route in ROUTES:
            for fields in [{}, *spellings(on)]:
                assert server.call(route, HELLO | fields).status == 200
                assert engine.prompt.endswith("<think>\n") == (on if fields else not on), (route, fields)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("fields", "budget"),
    [
        ({"thinking_token_budget": 5}, 5),
        ({"thinking_budget": 0}, 0),
        ({"thinking_token_budget": -1}, None),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, 1024),
        ({"reasoning": {"max_tokens": 7}}, 7),
        ({"chat_template_kwargs": {"thinking_budget": 9}}, 9),
    ],
)
def test_each_spelling_of_a_budget_reaches_the_engine(scripted, route, fields, budget):
    scripted.call(route, HELLO | fields)
    assert scripted.engine.submitted[-1].params.thinking_token_budget == budget


@pytest.mark.parametrize(
    "fields",
    [
        {"preserve_thinking": True},
        {"chat_template_kwargs": {"preserve_thinking": True}},
        {"thinking": {"clear_thinking": False}},
    ],
)
def test_earlier_thinking_is_kept_when_asked(scripted, fields):
    messages = [*HELLO["messages"], {"role": "assistant", "content": "Yes.", "reasoning": "Hm."}, *HELLO["messages"]]
    for asked in (fields, {}):
        scripted.call(CHAT, {"messages": messages, **asked})
        assert ("<think>\nHm.\n</think>\n\nYes." in scripted.engine.prompt) == bool(asked)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("fields", [{"include_reasoning": False}, {"reasoning": {"exclude": True}}])
def test_thinking_can_be_hidden(scripted, route, fields):
    scripted.engine.script = "private</think>public"
    for stream in (False, True):
        data = scripted.call(route, HELLO | fields | {"enable_thinking": True, "stream": stream}).data
        assert b"lic" in data and b"private" not in data


@pytest.mark.parametrize(
    ("fields", "param"),
    [({"thinking": {"type": "maybe"}}, "thinking.type"), ({"thinking_budget": "some"}, "thinking_budget")],
)
def test_a_value_that_is_not_understood_is_refused(scripted, fields, param):
    assert scripted.call(CHAT, HELLO | fields).json["error"]["param"] == param


def test_an_effort_reaches_a_template_that_has_one_and_what_a_template_lacks_is_said():
    engine = ScriptedEngine(tokenizer=Tokenizer(DEMO, "{{ messages[0].content }} {{ reasoning_effort }}"))
    with scripted_server(engine) as server:
        reply = server.call("/v1/messages", HELLO | {"output_config": {"effort": "high"}})
        assert engine.prompt == "Hi xhigh" and "X-Jgdn-Warning" not in reply.headers
        assert (
            "cannot turn thinking on" in server.call(CHAT, HELLO | {"enable_thinking": True}).headers["X-Jgdn-Warning"]
        )
    with scripted_server(ScriptedEngine()) as server:
        assert "no reasoning effort" in server.call(CHAT, HELLO | {"reasoning_effort": "low"}).headers["X-Jgdn-Warning"]
