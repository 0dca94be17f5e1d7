"""/v1/responses through the openai client."""

import json

import jsonschema
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from serve import delivery
from tests.text.demo import TOKENIZER, call

RESPONSES = "/v1/responses"
QUESTION = [{"role": "user", "content": "Return the sum of two numbers."}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "maxLength": 8}}, "required": ["a"]}
RUN = {"type": "function", "name": "run", "parameters": SCHEMA, "strict": False}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"}}
TOOLS = [RUN, PATCH, {"type": "namespace", "name": "mcp", "description": "", "tools": [RUN]}, {"type": "web_search"}]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def items(response):
    return [
        (item.type, item.content[0].text)
        if item.type in ("reasoning", "message")
        else (item.namespace, item.name, getattr(item, "input", None) or item.arguments)
        for item in response.output
    ]


def ask(server, input=QUESTION, **fields):
    """The streamed response, having checked that the whole one is the same, and valid under the client's own type."""
    fields = {"model": "demo", "input": input, "store": False, **fields}
    with server.client() as client:
        with client.responses.stream(**fields) as stream:
            events = list(stream)
        whole = Response.model_validate(json.loads(client.responses.with_raw_response.create(**fields).text))
    streamed = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (items(streamed), streamed.status) == (items(whole), whole.status)
    assert events[-1].type == f"response.{whole.status}" and streamed.usage.output_tokens == whole.usage.output_tokens
    done = [event.item.id for event in events if event.type == "response.output_item.done"]
    assert done == [item.id for item in streamed.output]
    return streamed


def sent_back(response):
    return [item.model_dump(exclude_none=True) for item in response.output]


def test_the_real_model_thinks_calls_a_tool_and_goes_on_from_the_cache(server):
    fields = {"tools": [RUN], "instructions": "You write Python. " * 30, "extra_body": {"thinking_token_budget": 6}}
    first = ask(server, tool_choice={"type": "function", "name": "run"}, **fields)
    assert [item.type for item in first.output] == ["reasoning", "function_call"] and first.status == "completed"
    jsonschema.validate(json.loads(first.output[1].arguments), SCHEMA)
    assert 0 < first.usage.output_tokens_details.reasoning_tokens <= 7

    result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "done"}
    usage = ask(server, [*QUESTION, *sent_back(first), result], max_output_tokens=4, **fields).usage
    assert 128 <= usage.input_tokens_details.cached_tokens < usage.input_tokens == usage.total_tokens - 4


def test_the_real_model_follows_a_schema(server):
    closed = SCHEMA | {"additionalProperties": False}
    text = {"format": {"type": "json_schema", "name": "reply", "schema": closed}}
    jsonschema.validate(
        json.loads(ask(server, "Describe in JSON.", text=text, reasoning={"effort": "none"}).output_text), closed
    )


LINES = "*** é\n+1"
FIRST = f"Hm.\n</think>\n\nThree.\n\n{call(a='007')}\n{call('patch', input=LINES)}\n{call('mcp__run', a='x')}"


def test_a_streamed_tool_loop_with_every_kind_of_tool(scripted):
    scripted.engine.script = lambda prompt: "</think>\n\nDone." if "<tool_response>" in prompt else FIRST
    first = ask(scripted, tools=TOOLS, include=["reasoning.encrypted_content"])
    calls = [(None, "run", '{"a": "007"}'), (None, "patch", LINES), ("mcp", "run", '{"a": "x"}')]
    assert items(first) == [("reasoning", "Hm."), ("message", "Three."), *calls]
    assert "start: X" in scripted.engine.prompt and "web_search" not in scripted.engine.prompt

    results = [
        {"type": f"{item.type}_output", "call_id": item.call_id, "output": [{"type": "input_text", "text": str(index)}]}
        for index, item in enumerate(first.output[2:])
    ]
    developer = {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Two."}]}
    last = ask(
        scripted, [developer, *QUESTION, *sent_back(first), *reversed(results)], tools=TOOLS, instructions="One."
    )
    assert (last.output_text, last.status) == ("Done.", "completed")
    responses = "".join(f"\n<tool_response>\n{index}\n</tool_response>" for index in range(3))
    assert f"<think>\n{FIRST}<|im_end|>\n<|im_start|>user{responses}<|im_end|>" in scripted.engine.prompt
    assert "One.\n\nTwo.<|im_end|>" in scripted.engine.prompt


def test_every_event_is_valid_and_in_order_and_a_silent_stream_is_kept_alive(scripted, monkeypatch):
    monkeypatch.setattr(delivery, "KEEP_ALIVE_SECONDS", 0.02)
    scripted.engine.script, scripted.engine.run, scripted.engine.step_seconds = FIRST, 40, 0.1
    events = scripted.call(RESPONSES, {"input": "x", "tools": TOOLS, "stream": True}).named_events
    names = [EVENT.validate_python(event).type.removeprefix("response.") for event in events]
    assert names[:2] == ["created", "in_progress"] and names.count("in_progress") > 2
    names = [name for name in names if name != "in_progress"]
    steps = [name for name, before in zip(names, [None, *names], strict=False) if name != before]

    def item(name, part=()):
        inner = (
            [f"{each}.added" for each in part] + [f"{name}.delta", f"{name}.done"] + [f"{each}.done" for each in part]
        )
        return ["output_item.added", *inner, "output_item.done"]

    prose = item("reasoning_text", ["content_part"]) + item("output_text", ["content_part"])
    function = item("function_call_arguments")
    assert steps == ["created", *prose, *function, *item("custom_tool_call_input"), *function, "completed"]


def test_a_call_that_is_cut_off_cannot_be_run(scripted):
    for name, key in (("run", "a"), ("patch", "input")):
        scripted.engine.script = f"</think>{call(name, **{key: 'rm -r build/tmp'})}"
        ids = TOKENIZER.encode(scripted.engine.script)[:-10]
        response = ask(scripted, tools=TOOLS, max_output_tokens=len(ids))
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        (item,) = response.output
        if name == "run":
            assert item.status == "incomplete" and item.arguments.startswith('{"a": "rm') and "}" not in item.arguments
        else:
            assert response.output_text == TOKENIZER.decode(ids[1:])


def test_allowed_tools_restricts_the_calls(scripted):
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "patch"}]}
    scripted.engine.script = f"</think>\n\n{call('patch', input='x')}"
    assert items(ask(scripted, tools=TOOLS, tool_choice=choice)) == [(None, "patch", "x")]
    scripted.engine.script = f"</think>\n\n{call(a='x')}"
    assert scripted.call(RESPONSES, {"input": "x", "tools": TOOLS, "tool_choice": choice}).status == 400


def test_a_full_context_is_reported_as_codex_expects(scripted):
    with scripted.client() as client:
        *_, last = client.responses.create(model="demo", input="x " * 5000, stream=True)
        with pytest.raises(openai.BadRequestError) as refusal:
            client.responses.create(model="demo", input="x " * 5000)
    assert (
        last.type == "response.failed" and last.response.error.code == refusal.value.code == "context_length_exceeded"
    )
    assert not scripted.engine.submitted

    body = {"input": "x " * 4000, "ignore_eos": True, "max_output_tokens": 9000, "stream": True}
    response = scripted.call(RESPONSES, body).named_events[-1]["response"]
    assert (response["error"]["code"], response["usage"]["total_tokens"]) == ("context_length_exceeded", 4096)


@pytest.mark.parametrize(
    ("fields", "status", "param"),
    [
        ({"previous_response_id": "resp_1"}, 404, "previous_response_id"),
        ({"background": True}, 400, "background"),
        ({"input": None}, 400, "input"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, 400, "input"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, 400, "input[0].content[0]"),
        ({"tools": [{"type": "function"}]}, 400, "tools[0].name"),
        ({"tools": [RUN], "tool_choice": {"type": "function", "name": "walk"}}, 400, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "schema": {"uniqueItems": True}}}}, 400, "text.format"),
    ],
)
def test_errors_name_the_field(scripted, fields, status, param):
    reply = scripted.call(RESPONSES, {"input": "x", **fields})
    assert (reply.status, reply.json["error"]["param"]) == (status, param)
