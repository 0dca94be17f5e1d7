"""Qwen4's format on every route, with the real clients and a scripted model."""

import asyncio
import json

import pytest

from jgdn.text.tokenizer import Tokenizer
from serve.batch import answer
from serve.batch_files import BatchFiles
from serve.settings import Settings
from tests.serve.scripted import ScriptedEngine, scripted_server
from tests.text.demo import call
from tests.text.qwen4_files import write_text_files

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"], "additionalProperties": False}
FUNCTION = {"name": "run", "parameters": SCHEMA}
MESSAGES = [{"role": "user", "content": "\nGo <think>"}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    engine = ScriptedEngine(tokenizer=Tokenizer(write_text_files(tmp_path_factory.mktemp("qwen4"))), context=4096)
    with scripted_server(engine) as server:
        server.engine = engine
        yield server


def chat_fields(tools, shaped):
    fields = {"tools": [{"type": "function", "function": FUNCTION}], "tool_choice": tools} if tools else {}
    format = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}
    return fields | {"reasoning_effort": "minimal"} | ({"response_format": format} if shaped else {})


def parts_of(message):
    calls = [json.loads(each["function"]["arguments"]) for each in message.get("tool_calls") or ()]
    return message["reasoning"], message["content"] or "", calls


def by_python(server, tools, shaped, folder):
    return parts_of(vars(server.engine.generate(MESSAGES, **chat_fields(tools, shaped))))


def by_chat(server, tools, shaped, folder):
    with server.client().chat.completions.stream(
        model="demo", messages=MESSAGES, **chat_fields(tools, shaped)
    ) as stream:
        return parts_of(stream.get_final_completion().choices[0].message.model_dump())


def by_batch(server, tools, shaped, folder):
    body = {"messages": MESSAGES, **chat_fields(tools, shaped)}
    (folder / "in").write_text(
        json.dumps({"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body})
    )
    files = BatchFiles(folder / "in", folder / "out", "demo")
    asyncio.run(answer(server.engine, Settings(model_names=("demo",)), files))
    files.close()
    return parts_of(json.loads((folder / "out").read_text())["response"]["body"]["choices"][0]["message"])


def by_responses(server, tools, shaped, folder):
    fields = {"tools": [{"type": "function", **FUNCTION}], "tool_choice": tools} if tools else {}
    fields |= {"text": {"format": {"type": "json_schema", "name": "n", "schema": SCHEMA}}} if shaped else {}
    response = server.client().responses.create(model="demo", input=MESSAGES, reasoning={"effort": "low"}, **fields)
    calls = [json.loads(item.arguments) for item in response.output if item.type == "function_call"]
    return response.output[0].content[0].text, response.output_text, calls


def by_messages(server, tools, shaped, folder):
    choice = {"type": "any" if tools == "required" else "auto"}
    fields = {"tools": [{"name": "run", "input_schema": SCHEMA}], "tool_choice": choice} if tools else {}
    config = {"effort": "low"} | ({"format": {"type": "json_schema", "schema": SCHEMA}} if shaped else {})
    fields |= {"thinking": {"type": "adaptive"}, "output_config": config}
    blocks = server.anthropic().messages.create(model="demo", messages=MESSAGES, max_tokens=200, **fields).content
    text = "".join(block.text for block in blocks if block.type == "text")
    return blocks[0].thinking, text, [block.input for block in blocks if block.type == "tool_use"]


@pytest.mark.parametrize(
    ("tools", "shaped", "script", "text", "calls"),
    [
        ("auto", False, f"Now.{call(n=1)}{call(n=2)}", "Now.", [{"n": 1}, {"n": 2}]),
        ("required", False, call(n=1) + call(n=2), "", [{"n": 1}, {"n": 2}]),
        (None, True, '{"n": 1}', '{"n": 1}', []),
    ],
)
def test_every_route_gives_the_same_prompt_thinking_calls_and_format(
    server, tmp_path, tools, shaped, script, text, calls
):
    engine = server.engine
    engine.script, engine.submitted = f"Hm.</think>{script}", []
    for route in (by_python, by_chat, by_batch, by_responses, by_messages):
        assert route(server, tools, shaped, tmp_path) == ("Hm.", text, calls), route
    counted = server.call("/tokenize", {"messages": MESSAGES, **chat_fields(tools, shaped)}).json["tokens"]
    assert [each.prompt for each in engine.submitted] == [counted] * 5
    assert {each.constraint is not None for each in engine.submitted} == {tools != "auto"}
    assert engine.prompt.startswith("<|im_start|>system\nReasoning effort is set to low.")
    assert counted.count(engine.tokenizer.added["<think>"]) == 1


def test_a_completion_takes_the_special_thinking_tags_and_keeps_them_in_its_text(server):
    server.engine.script = "Hm.</think><|im_start|>Yes."
    assert server.call("/v1/completions", {"prompt": "<think>"}).json["choices"][0]["text"] == "Hm.</think>Yes."
    assert server.engine.submitted[-1].prompt == [server.engine.tokenizer.added["<think>"]]


def test_anthropics_defaults_turn_thinking_off_and_continue_a_last_message(server):
    server.engine.script = " two"
    messages = [*MESSAGES, {"role": "assistant", "content": "One,"}]
    assert server.anthropic().messages.create(model="demo", messages=messages, max_tokens=9).content[0].text == " two"
    assert "set to off." in server.engine.prompt and server.engine.prompt.endswith("assistant\n<think></think>One,")
