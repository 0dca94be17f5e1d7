"""Whatever a client puts in its history, its session goes on. The types are those of the installed clients."""

import logging
import types
from collections.abc import Iterable
from typing import Annotated, Literal, NotRequired, Required, Union, get_args, get_origin

import pytest
from anthropic.types import MessageParam
from anthropic.types.beta import BetaMessageParam
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam
from typing_extensions import get_type_hints, is_typeddict

from serve import delivery
from tests.serve.process import eventually
from tests.text.demo import call

HELLO = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Yes?"}]
MORE = {"role": "user", "content": "Go on."}
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}


def examples(kind, field="", depth=0):
    """Values of a client's type, in which every member of every union appears. A string names its field."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Required, NotRequired, Annotated):
        return examples(arguments[0], field, depth)
    if origin in (Union, types.UnionType):
        return [value for member in arguments for value in examples(member, field, depth)]
    if origin in (list, Iterable) or "SequenceNotStr" in str(origin):
        return [[value] for value in examples(arguments[0], field, depth)]
    if origin is Literal:
        return list(arguments if field in ("type", "role") else arguments[:1])
    if is_typeddict(kind) and depth < 5:
        hints = get_type_hints(kind).items()
        options = {name: values for name, hint in hints if (values := examples(hint, name, depth + 1))}
        first = {name: values[0] for name, values in options.items()}
        varied = [first | {name: value} for name, values in options.items() for value in values[1:]]
        required = {name: first[name] for name in first if name in ("type", "role") or "Required" in raw(kind, name)}
        return [first, required, *varied]
    if origin is dict or kind is object:
        return [{"a": f"the_{field}"}]
    return {str: [f"the_{field}"], int: [1], float: [1.0], bool: [False]}.get(kind, [])


def raw(kind, name):
    return str(kind.__annotations__[name]).replace("NotRequired", "")


def kinds_in(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    own = {value["type"]} if isinstance(value, dict) and "type" in value else set()
    return own.union(*map(kinds_in, inner))


@pytest.mark.parametrize(
    ("route", "kind", "some"),
    [
        ("messages", MessageParam, {"document", "search_result", "web_fetch_result"}),
        ("messages", BetaMessageParam, {"compaction", "mcp_tool_result", "tool_definition"}),
        ("chat/completions", BetaMessageParam, {"tool_use"}),
        ("chat/completions", ChatCompletionMessageParam, {"file", "input_audio", "custom", "refusal"}),
        ("responses", ResponseInputItemParam, {"item_reference", "computer_screenshot", "namespace", "input_file"}),
    ],
)
def test_no_type_of_the_clients_ends_a_session(scripted, route, kind, some):
    values = examples(kind)
    assert some <= kinds_in(values)
    for start in range(0, len(values), 12):
        history = [*HELLO, *values[start : start + 12], MORE]
        body = {"input" if route == "responses" else "messages": history, "max_tokens": 1, "max_output_tokens": 1}
        reply = scripted.call(f"/v1/{route}", body)
        assert reply.status == 200, (reply.json, history)


# vLLM's own, and some that no package has.
@pytest.mark.parametrize("role", ["user", "assistant", "system", "tool"])
def test_no_part_of_vllms_ends_a_session(scripted, role):
    kinds = "image_embeds audio_embeds video_embeds prompt_embeds audio_url input_audio video_url image_pil thinking"
    parts = [{"type": kind, kind: "x"} for kind in kinds.split()]
    parts += [{"image_url": "x"}, {"audio_url": "x"}, {"type": "tool_reference", "name": "x"}]
    parts += [{"type": "hologram", "text": 1, "source": [], "content": 2}, {"type": "text", "text": "Kept."}]
    history = [*HELLO, {"role": role, "content": parts}, MORE]
    assert scripted.client().chat.completions.create(model="demo", messages=history).choices
    assert "Kept." in scripted.engine.prompt


def test_what_is_passed_over_has_one_short_line_in_the_log(scripted, caplog):
    caplog.set_level(logging.INFO, "jgdn")
    unknown = {"type": "new\nkind\u202e" + "x" * 999, "content": "Private."}
    scripted.client().responses.create(model="demo", input=[MORE, *[unknown] * 500])
    (line,) = eventually(lambda: [each for each in caplog.messages if "Left out" in each])
    assert "input[500] (the type 'new" in line and line.endswith("and 495 more.") and "Private" not in line
    assert line.isascii() and line.isprintable() and len(line) < 800 and "Private" not in scripted.engine.prompt


def test_a_providers_own_tools_become_calls_and_results(scripted):
    found = {"type": "web_search_result", "title": "Birds", "url": "u", "encrypted_content": "OPAQUE"}
    reply = [
        {"type": "compaction", "content": "Summary."},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "pelican"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [found]},
        {"type": "text", "text": "Found."},
    ]
    quoted = {"type": "search_result", "title": "T", "source": "S", "content": [{"type": "text", "text": "Quote."}]}
    history = [HELLO[0], {"role": "assistant", "content": reply}, {"role": "user", "content": [quoted]}]
    scripted.anthropic().messages.create(model="demo", max_tokens=1, messages=history)
    result = '<tool_response>\n{"type": "web_search_result", "title": "Birds", "url": "u"}\n</tool_response>'
    wanted = ["Summary.", call("web_search", query="pelican"), result, "Found.", '"source": "S"}\nQuote.']
    assert sorted(wanted, key=scripted.engine.prompt.index) == wanted


def test_codexs_items_are_in_the_prompt(scripted):
    task = [{"type": "input_text", "text": "Task: "}, {"type": "encrypted_content", "encrypted_content": "count."}]
    tools = [{"type": "namespace", "name": "mcp", "tools": [{"type": "function", "name": "run", "parameters": SCHEMA}]}]
    items = [
        {"type": "additional_tools", "role": "developer", "tools": tools},
        {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": task},
        {"type": "shell_call", "call_id": "c", "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "call_id": "c", "output": [{"stdout": "a.txt"}]},
    ]
    scripted.engine.script = f"</think>\n\n{call('mcp__run', a='007')}"
    (made,) = scripted.client().responses.create(model="demo", input=items).output
    assert (made.namespace, made.name, made.arguments) == ("mcp", "run", '{"a": "007"}')
    wanted = ["user\nTask: count.<", call("shell", action='{"commands": ["ls"]}'), '\n[{"stdout": "a.txt"}]\n']
    assert sorted(wanted, key=scripted.engine.prompt.index) == wanted


@pytest.mark.parametrize("flat", [{"input_schema": SCHEMA}, {"type": "function", "parameters": SCHEMA}])
def test_cursors_chat_gives_the_prompt_that_openais_form_does(scripted, flat):
    use = {"type": "tool_use", "id": "c", "name": "run", "input": {"a": "1"}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "Done."}]}
    cursor = [HELLO[0], {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    calls = [{"id": "c", "type": "function", "function": {"name": "run", "arguments": '{"a": "1"}'}}]
    plain = [HELLO[0], {"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": "Done."}]
    chat, scripted.engine.script = scripted.client().chat.completions.create, f"</think>\n\n{call(a='007')}"
    chat(model="demo", messages=plain, tools=[{"type": "function", "function": {"name": "run", "parameters": SCHEMA}}])
    wanted = scripted.engine.prompt
    reply = chat(model="demo", messages=cursor, tools=[{"name": "run", **flat}], tool_choice={"type": "auto"})
    assert scripted.engine.prompt == wanted
    assert reply.choices[0].message.tool_calls[0].function.arguments == '{"a": "007"}'


def test_a_refusal_and_older_and_custom_calls_are_in_the_prompt(scripted):
    custom = {"id": "c", "type": "custom", "custom": {"name": "patch", "input": "+1"}}
    history = [
        *(HELLO[0], {"role": "assistant", "content": None, "refusal": "I cannot."}, MORE),
        {"role": "assistant", "function_call": {"name": "run", "arguments": '{"a": "1"}'}, "tool_calls": [custom]},
        {"role": "function", "name": "run", "content": "Done."},
    ]
    grammar = {"syntax": "lark", "definition": "start: X"}
    tools = [{"type": "custom", "custom": {"name": "patch", "format": {"type": "grammar", "grammar": grammar}}}]
    scripted.client().chat.completions.create(model="demo", messages=history, tools=tools)
    for words in ("start: X", "I cannot.<|im_end|>", call("patch", input="+1"), call(a="1")):
        assert words in scripted.engine.prompt


@pytest.mark.parametrize(("regex", "ending"), [("one.*", b"[DONE]"), ("(", b"error")])
def test_a_stream_whose_grammar_is_queued_is_kept_alive(scripted, monkeypatch, regex, ending):
    client = scripted.engine.client
    monkeypatch.setattr(delivery, "KEEP_ALIVE_SECONDS", 0.02)
    monkeypatch.setattr(client, "_window", 0)  # as if every grammar were taken
    body = {"prompt": "x", "stream": True, "structured_outputs": {"regex": regex}}
    with scripted.open("/v1/completions", body).getresponse() as response:
        assert response.readline() == b": keep-alive\n" and client.held_back == 1
        client._window = 1
        client._compile_next()
        assert ending in response.read()


def test_a_queued_chat_or_completion_is_kept_alive(scripted, monkeypatch):
    monkeypatch.setattr(delivery, "KEEP_ALIVE_SECONDS", 0.02)
    scripted.engine.run, scripted.engine.step_seconds = 99, 0.15
    for route, body in [("chat/completions", {"messages": [MORE]}), ("completions", {"prompt": "x"})]:
        scripted.call("/v1/completions", {"prompt": "x"})  # so that the next step is a whole one away
        assert scripted.call(f"/v1/{route}", body | {"stream": True}).data.startswith(b": keep-alive\n\n")
    stream = scripted.client().chat.completions.create(model="demo", messages=[MORE], stream=True)
    assert "".join(getattr(event.choices[0].delta, "reasoning", "") for event in stream) == "one two three"
