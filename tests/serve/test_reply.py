"""Known replies, cut at every place, parse to the same message."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serve.api.chat import join_deltas
from serve.reply import ReplyParser
from serve.tools import Tool, ToolUse
from tests.serve.scripted import TOKENIZER

PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "flag": {"type": "boolean"},
    "items": {"type": "array"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "either": {"type": ["string", "integer"]},
    "code": {"$ref": "#/$defs/Code"},
    "level": {"enum": [1, 2]},
}
TOOL = Tool("run", {"type": "object", "properties": PROPERTIES, "$defs": {"Code": {"enum": ["007", "12"]}}})
USE = ToolUse({"run": TOOL})


def call(name="run", **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def parse(pieces, finish="stop", *, thinking=False, use=USE, **options):
    """(reasoning, content, [(name, arguments)], finish reason)."""
    parser = ReplyParser(thinking=thinking, use=use, **options)
    deltas = [parser.feed(piece) for piece in pieces[:-1]] + [parser.feed(pieces[-1], finish_reason=finish)]
    seen = set()
    for piece in (piece for delta in deltas for piece in delta.get("tool_calls", ())):
        assert ("id" in piece) == ("name" in piece["function"]) == (piece["index"] not in seen)
        seen.add(piece["index"])
    message = join_deltas(deltas)
    functions = [entry["function"] for entry in message.get("tool_calls", ())]
    calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
    return message["reasoning"], message["content"], calls, parser.finish_reason


def parse_at_every_cut(text, *args, **options):
    whole = parse([text], *args, **options)
    for at in range(len(text) + 1):
        assert parse([text[:at], text[at:]], *args, **options) == whole, at
    assert parse([*text, ""], *args, **options) == whole
    return whole


@pytest.mark.parametrize(
    ("text", "thinking", "reasoning", "content"),
    [
        ("Let me see.\n\nYes.\n</think>\n\nIt is 4.\n", True, "Let me see.\n\nYes.", "It is 4.\n"),
        ("\n</think>\n\n    indented", True, None, "    indented"),
        ("never closed", True, "never closed", ""),
        ("a </thin b\n</think>\n\nx < y </think>", True, "a </thin b", "x < y </think>"),
        ("\n plain <", False, None, "\n plain <"),
        ("<think>\nown idea\n</think>\n\nanswer", False, "own idea", "answer"),
        ("<thing>", False, None, "<thing>"),
        (f"perhaps {call()}\n</think>\n\nno", True, f"perhaps {call()}", "no"),
    ],
)
def test_thinking_is_split_from_the_answer(text, thinking, reasoning, content):
    assert parse_at_every_cut(text, thinking=thinking) == (reasoning, content, [], "stop")


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("text", "007", "007"),
        ("text", "", ""),
        ("text", "\n    x = 1\n\n", "\n    x = 1\n\n"),
        ("text", '"quoted" \\ é 😀\t', '"quoted" \\ é 😀\t'),
        ("text", "a\n</parameter>\nb</function> <parameter=c>", "a\n</parameter>\nb</function> <parameter=c>"),
        ("count", "7", 7),
        ("count", "seven", "seven"),
        ("count", "NaN", "NaN"),
        ("ratio", "2", 2),
        ("flag", "true", True),
        ("flag", "False", False),
        ("items", '[1, {"a": "</b>"}]', [1, {"a": "</b>"}]),
        ("maybe", "null", None),
        ("maybe", "12", "12"),
        ("maybe", '"x"', '"x"'),
        ("either", "12", 12),
        ("either", "true", "true"),
        ("code", "12", "12"),
        ("level", "2", 2),
        ("undeclared", '{"a": 1}', {"a": 1}),
        ("undeclared", "word", "word"),
    ],
)
def test_an_argument_is_typed_by_its_schema(key, written, value):
    ((name, arguments),) = parse_at_every_cut(call(**{key: written}))[2]
    assert (name, arguments, type(arguments[key])) == ("run", {key: value}, type(value))


def test_parallel_calls_after_thinking_and_text():
    text = f"hm\n</think>\n\nOn it.\n\n{call(text='a', count=1)}\n{call('other')}\n"
    calls = [("run", {"text": "a", "count": 1}), ("other", {})]
    assert parse_at_every_cut(text, thinking=True) == ("hm", "On it.", calls, "tool_calls")
    one = ToolUse(USE.tools, parallel=False)
    assert parse_at_every_cut(text, thinking=True, use=one) == ("hm", "On it.", calls[:1], "tool_calls")


@pytest.mark.parametrize(
    "text",
    [
        "<tool_call><function=run><parameter=count>1</parameter></function></tool_call>",
        "<tool_call>\n<function=run>\n<parameter=count>\n1\n</function>\n</tool_call>",
        "<tool_call>\n<function=run>\n<parameter=count>\n1\n</parameter>\n\n</tool_call>",
        "<tool_call>\n<function=run>\n<parameter=count>\n1\n</parameter>\n</function>\n",
        '<tool_call>\n{"name": "run", "arguments": {"count": 1}}\n</tool_call>',
        '<tool_call>\n{"arguments": "{\\"count\\": 1}", "name": "run"}',
    ],
)
def test_other_ways_to_write_a_call(text):
    assert parse_at_every_cut(text) == (None, None, [("run", {"count": 1})], "tool_calls")


def test_a_json_call_may_quote_its_closing_tag():
    text = '<tool_call>\n{"name": "run", "arguments": {"text": "\\"</tool_call>"}}\n</tool_call>'
    assert parse_at_every_cut(text)[2] == [("run", {"text": '"</tool_call>'})]


def test_what_is_no_call_is_content():
    assert parse_at_every_cut("<tool_call>\nno idea\n</tool_call>") == (None, "no idea", [], "stop")
    assert parse_at_every_cut(call(), use=ToolUse()) == (None, call(), [], "stop")
    answer = json.dumps({"example": call()})
    assert parse_at_every_cut(answer, verbatim=True) == (None, answer, [], "stop")
    assert parse_at_every_cut(call(), verbatim=True)[2] == [("run", {})]


@pytest.mark.parametrize("body", [call(text="abc", count=12), '<tool_call>\n{"name": "run", "arguments": {}}\n'])
def test_a_reply_cut_off_anywhere_leaks_no_tag(body):
    text = f"idea\n</think>\n\nSure.\n\n{body}"
    for end in range(len(text)):
        reasoning, content, calls, finish = result = parse([text[:end]], "length", thinking=True)
        assert result == parse([*text[:end], ""], "length", thinking=True)
        assert finish == "length" and "<" not in json.dumps([reasoning, content, calls])


def test_a_call_that_ends_early_is_reported_as_cut_off():
    text = "<tool_call>\n<function=run>\n<parameter=text>\nhalf a fi"
    assert parse_at_every_cut(text) == (None, None, [("run", {"text": "half a fi"})], "length")


def test_a_long_string_argument_streams():
    parser = ReplyParser(thinking=False, use=USE)
    parser.feed("<tool_call>\n<function=run>\n<parameter=text>\n")
    assert parser.feed("line") == {"tool_calls": [{"index": 0, "function": {"arguments": "line"}}]}


def test_only_the_real_token_ends_the_thinking():
    end = TOKENIZER.added["</think>"]
    parser = ReplyParser(thinking=True, use=USE, end_think=end)
    pieces = [("say </", 1), ("think> here\n", 2), ("</think>", end), ("\n\nok", 3)]
    message = join_deltas([parser.feed(*piece) for piece in pieces])
    assert (message["reasoning"], message["content"]) == ("say </think> here", "ok")


FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<function=run>", "</function>", "</parameter>"),
    *(
        "<parameter=text>",
        "<parameter=count>",
        '{"name": "run"}',
        "\n",
        "\n\n",
        " ",
        "<",
        "</",
        ">",
        '"',
        "\\",
        "7",
        "é",
    ),
]


@settings(max_examples=400, deadline=None, derandomize=True)
@given(
    st.sampled_from(["", "<tool_call>\n<function=run>\n", "<tool_call><function=run><parameter=text>"]),
    st.lists(st.sampled_from(FRAGMENTS), max_size=12),
    st.sampled_from(["stop", "length"]),
    st.booleans(),
)
def test_any_jumble_of_tags_parses_the_same_at_every_cut(start, fragments, finish, thinking):
    parse_at_every_cut(start + "".join(fragments), finish, thinking=thinking and not start)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.text(max_size=30), st.lists(st.integers() | st.text(max_size=5) | st.none(), max_size=3))
def test_arguments_survive_the_template_and_the_parser(text, items):
    arguments = {"text": text, "items": items}
    reply = {"role": "assistant", "tool_calls": [{"function": {"name": "run", "arguments": json.dumps(arguments)}}]}
    rendered = TOKENIZER.render_chat([{"role": "user", "content": "go"}, reply], add_generation_prompt=False)
    written = rendered.partition("assistant\n")[2].removesuffix("<|im_end|>\n")
    assert parse_at_every_cut(written)[2] == [("run", arguments)]
