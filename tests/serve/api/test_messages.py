"""/v1/messages through the anthropic client."""

import json

import anthropic
import jsonschema
import pytest

from serve import delivery
from tests.text.demo import TOKENIZER, call

MESSAGES = "/v1/messages"
QUESTION = [{"role": "user", "content": "Return the sum of two numbers."}]
THINK = {"type": "enabled", "budget_tokens": 1024}
SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "maxLength": 8}}, "required": ["a"]}
TOOLS = [{"name": "run", "description": "Run it.", "input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}]


def blocks(message):
    return [
        (b.type, b.thinking if b.type == "thinking" else b.text if b.type == "text" else b.input)
        for b in message.content
    ]


def ask(server, messages=QUESTION, **fields):
    """The streamed message, having checked that the whole one is the same, and valid under the client's own type."""
    fields = {"model": "demo", "max_tokens": 200, "messages": messages, **fields}
    with server.anthropic() as client:
        with client.messages.stream(**fields) as stream:
            streamed = stream.get_final_message()
        whole = anthropic.types.Message.model_validate(client.messages.with_raw_response.create(**fields).json())
    assert (blocks(streamed), streamed.stop_reason) == (blocks(whole), whole.stop_reason)
    assert (streamed.stop_sequence, streamed.usage.output_tokens) == (whole.stop_sequence, whole.usage.output_tokens)
    return streamed


def test_the_real_model_thinks_calls_a_tool_and_goes_on_from_the_cache(server):
    def system(conversation):
        billing = f"x-anthropic-billing-header: cc_version=2.1; cch={conversation};"
        return [{"type": "text", "text": billing}, {"type": "text", "text": "You write Python. " * 30}]

    fields = {"tools": TOOLS, "thinking": {"type": "enabled", "budget_tokens": 6}}
    first = ask(server, system=system("a1"), tool_choice={"type": "tool", "name": "run"}, **fields)
    assert [block.type for block in first.content] == ["thinking", "tool_use"] and first.stop_reason == "tool_use"
    jsonschema.validate(first.content[1].input, SCHEMA)

    result = {"type": "tool_result", "tool_use_id": first.content[1].id, "content": "done"}
    messages = [*QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    usage = ask(server, messages, system=system("b2"), max_tokens=4, **fields).usage
    with server.anthropic() as client:
        counted = client.messages.count_tokens(model="demo", messages=messages, system=system("c3"), **fields)
    assert usage.cache_read_input_tokens >= 128
    assert usage.input_tokens + usage.cache_read_input_tokens == counted.input_tokens


def test_the_real_model_follows_a_schema(server):
    closed = SCHEMA | {"additionalProperties": False}
    message = ask(server, output_config={"format": {"type": "json_schema", "schema": closed}})
    jsonschema.validate(json.loads(message.content[0].text), closed)


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_streamed_tool_loop_brings_its_thinking_back(scripted, display):
    first = f"Hm.\n</think>\n\nTwo.\n\n{call(a='007')}\n{call(a='é', b=2)}"
    scripted.engine.script = lambda prompt: "</think>\n\nDone." if "<tool_response>" in prompt else first
    fields = {"tools": TOOLS, "thinking": {"type": "adaptive", "display": display}}
    message = ask(scripted, **fields)
    thinking = ("thinking", "Hm." if display == "summarized" else "")
    assert blocks(message) == [thinking, ("text", "Two."), ("tool_use", {"a": "007"}), ("tool_use", {"a": "é", "b": 2})]

    results = [
        {"type": "tool_result", "tool_use_id": message.content[3].id, "content": "no", "is_error": True},
        {"type": "tool_result", "tool_use_id": message.content[2].id, "content": [{"type": "text", "text": "yes"}]},
    ]
    messages = [*QUESTION, {"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    last = ask(scripted, messages, **fields)
    assert (blocks(last), last.stop_reason) == ([("text", "Done.")], "end_turn")
    responses = "<tool_response>\nyes\n</tool_response>\n<tool_response>\nError: no\n</tool_response>"
    assert f"<think>\n{first}<|im_end|>\n<|im_start|>user\n{responses}<|im_end|>" in scripted.engine.prompt


def test_a_stream_has_its_events_in_order_and_pings_while_it_waits(scripted, monkeypatch):
    monkeypatch.setattr(delivery, "KEEP_ALIVE_SECONDS", 0.02)
    scripted.engine.script, scripted.engine.run, scripted.engine.step_seconds = f"a</think>b{call(a='x')}", 12, 0.1
    body = {"messages": QUESTION, "tools": TOOLS, "thinking": THINK, "stream": True}
    events = scripted.call(f"{MESSAGES}?beta=true", body).named_events
    steps = [(e.get("delta", {}).get("type", e["type"]), e.get("index")) for e in events if e["type"] != "ping"]
    deltas = [["thinking_delta", "signature_delta"], ["text_delta"], ["input_json_delta"]]
    middle = [(s, i) for i, each in enumerate(deltas) for s in ("content_block_start", *each, "content_block_stop")]
    assert steps == [("message_start", None), *middle, ("message_delta", None), ("message_stop", None)]
    assert len(events) > len(steps) and events[0]["type"] == "message_start"


def test_a_call_that_is_cut_off_is_text(scripted):
    scripted.engine.script = call(a="rm -r build/tmp")
    ids = TOKENIZER.encode(scripted.engine.script)
    message = ask(scripted, tools=TOOLS, max_tokens=len(ids) - 8)
    assert (blocks(message), message.stop_reason) == ([("text", TOKENIZER.decode(ids[:-8]))], "max_tokens")


def test_a_stop_sequence_applies_to_the_answer_alone(scripted):
    scripted.engine.script = "One. Two</think>Three. Four"
    message = ask(scripted, thinking=THINK, stop_sequences=["."])
    assert blocks(message) == [("thinking", "One. Two"), ("text", "Three")]
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", ".")


def test_a_later_system_message_stays_in_place_and_a_last_reply_is_continued(scripted):
    reply = [{"type": "redacted_thinking", "data": "x"}, {"type": "text", "text": "It is"}]
    messages = [*QUESTION, {"role": "system", "content": "Late."}, {"role": "assistant", "content": reply}]
    ask(scripted, messages, system="x-anthropic-billing-header: cch=1;\nEarly.")
    prompt = scripted.engine.prompt
    assert prompt.startswith("<|im_start|>system\nEarly.<") and prompt.index("numbers") < prompt.index("Late.")
    assert prompt.endswith("</think>\n\nIt is")


def test_a_full_context_is_reported_as_claude_code_expects(scripted):
    long = [{"role": "user", "content": "x " * 5000}]
    with scripted.anthropic() as client:
        count = client.messages.count_tokens(model="demo", messages=long).input_tokens
        with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long: {count} tokens > 4095 maximum"):
            client.messages.create(model="demo", messages=long, max_tokens=1, stream=True)
    scripted.engine.run = 100
    message = ask(
        scripted, [{"role": "user", "content": "x " * 4000}], max_tokens=9000, extra_body={"ignore_eos": True}
    )
    assert message.stop_reason == "model_context_window_exceeded"
    assert message.usage.input_tokens + message.usage.output_tokens == 4096


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.mark.parametrize(
    ("fields", "headers", "status", "kind", "words"),
    [
        ({}, {"X-Api-Key": "wrong"}, 401, "authentication_error", "key"),
        ({"model": "other"}, None, 404, "not_found_error", "other"),
        ({"max_tokens": 0}, None, 400, "invalid_request_error", "max_tokens"),
        ({"messages": []}, None, 400, "invalid_request_error", "messages"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, None, 400, "invalid_request_error", "content[0]: "),
        (
            {"messages": [{"role": "user", "content": [{"type": "tool_result", "content": [IMAGE]}]}]},
            *(None, 400, "invalid_request_error", "'image' is not supported"),
        ),
        (
            {"tools": [{"type": "web_search_20250305", "name": "w"}]},
            None,
            400,
            "invalid_request_error",
            "'web_search_20250305' is not supported",
        ),
        ({"system": "[" * 600_000}, None, 413, "request_too_large", "500000 brackets"),
    ],
)
def test_errors_are_in_anthropics_form(scripted, fields, headers, status, kind, words):
    reply = scripted.call(MESSAGES, {"messages": QUESTION, **fields}, headers)
    assert (reply.status, reply.json["type"], reply.json["error"]["type"]) == (status, "error", kind)
    assert words in reply.json["error"]["message"] and reply.headers["Request-Id"]
