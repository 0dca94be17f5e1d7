"""Known replies, cut at every place, parse to the same message."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jgdn.text.events import Arguments, Text, Thinking
from jgdn.text.reply import ReplyParser
from jgdn.text.tools import Tool, ToolUse
from tests.text.demo import TOKENIZER, call, render_chat
from tests.text.replies import CUT_OFF, parse_with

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
    "words": {"type": "array", "items": {"type": "string"}},
    "point": {"type": "object", "properties": {"x": {"type": "integer"}, "on": {"type": "boolean"}}},
    "limit": {"type": ["integer", "null"]},
}
TOOL = Tool("run", {"type": "object", "properties": PROPERTIES, "$defs": {"Code": {"enum": ["007", "12"]}}})
USE = ToolUse({"run": TOOL})


def parse(pieces, finish="stop", *, use=USE, **options):
    return parse_with(use, pieces, finish, **options)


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
        ("flag", " TRUE ", True),
        ("flag", '"true"', True),
        ("flag", "0", False),
        ("flag", "perhaps", "perhaps"),
        *(("count", written, 7) for written in ("007", "+7", "7.0", '"7"', "'7'", " 7\n")),
        ("count", "7.5", 7.5),
        ("count", "1e999", "1e999"),
        ("ratio", ".5", 0.5),
        ("limit", "None", None),
        ("words", "['*.py', '*.md']", ["*.py", "*.md"]),
        ("words", '["a", "b",]', ["a", "b"]),
        ("words", "('a', 2)", ["a", "2"]),
        ("words", '"[\\"a\\"]"', ["a"]),
        ("words", "*.py", ["*.py"]),
        ("words", "a, b", "a, b"),
        ("words", "['\\ud800']", "['\\ud800']"),
        ("words", "[__import__('os')]", "[__import__('os')]"),
        ("point", "{'x': '3', 'on': true, 'z': None}", {"x": 3, "on": True, "z": None}),
        ("text", "True", "True"),
        ("text", 'end = "</parameter>"', 'end = "</parameter>"'),
        ("text", "<a><parameter>1</parameter>", "<a><parameter>1</parameter>"),
        ("text", "<function>\nf\n</function>", "<function>\nf\n</function>"),
        ("text", "Close with\n</tool_call>\nand stop.", "Close with\n</tool_call>\nand stop."),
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


@pytest.mark.parametrize("written", ["", " ", "None", "null"])
def test_an_optional_argument_with_no_value_is_left_out(written):
    assert parse_at_every_cut(call(count=written, flag="true"))[2] == [("run", {"flag": True})]


def test_any_branch_of_a_union_at_the_root_types_its_arguments():
    branches = [{"properties": {"id": {"type": "integer"}}}, {"properties": {"zip": {"type": "string"}}}]
    use = ToolUse({"run": Tool("run", {"oneOf": branches})})
    assert parse([call(id="007"), call(zip="12")], use=use)[2] == [("run", {"id": 7}), ("run", {"zip": "12"})]


def test_a_schema_that_refers_to_itself_without_end_is_read():
    loop = {"anyOf": [{"$ref": "#/properties/a"}] * 50}
    assert Tool("run", {"properties": {"a": loop}}).argument_json("a", "1") == "1"
    nested = {"type": "array", "items": {"$ref": "#/properties/a"}}
    assert Tool("run", {"properties": {"a": nested}}).argument_json("a", "[[1]]") == "[[1]]"


def test_under_a_grammar_only_its_own_closing_tag_ends_a_value():
    value = "a</parameter>\n<parameter=count>\n</function>\n</tool_call>\n</parameter> b"
    assert parse_at_every_cut(call(text=value), exact=True)[2] == [("run", {"text": value})]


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
        "<function=run>\n<parameter=count>\n1\n</parameter>\n</function>\n</tool_call>",
        "<tool_call>\n<function=run>\n<parameter=count\n1\n</parameter>\n</function>\n</tool_call>",
        "<tool_call>\n<function=run>\n<parameter=count>\n1</parameter></function></tool_call>",
        '<tool_call>\n<function="run">\n<parameter="count">\n1\n</parameter>\n</function>\n</tool_call>',
        "<tool_call>\n<function=run>\n<parameter=count>\n1\n</parameter>",
        call(count=1).replace("</function>", "<parameter=count>\n1\n</parameter>\n</function>"),
        '<tool_call>\n{"name": "run", "arguments": {"count": 1}}\n</tool_call>',
        '<tool_call>\n{"name": "run", "arguments": {"count": "1"}\n</tool_call>',
        "<tool_call>\n{'name': 'run', 'parameters': {'count': 1}}\n</tool_call>",
        '<tool_call>\n{"arguments": "{\\"count\\": 1}", "name": "run"}',
    ],
)
def test_other_ways_to_write_a_call(text):
    assert parse_at_every_cut(text) == (None, None, [("run", {"count": 1})], "tool_calls")


def test_a_json_call_may_quote_its_closing_tag():
    text = '<tool_call>\n{"name": "run", "arguments": {"text": "\\"</tool_call>"}}\n</tool_call>'
    assert parse_at_every_cut(text)[2] == [("run", {"text": '"</tool_call>'})]


def test_what_is_no_call_is_content():
    for text in ("<tool_call>\nno idea\n</tool_call>", '<tool_call>{"name": 3}', "<function=other>\n</function>"):
        assert parse_at_every_cut(text) == (None, text, [], "stop")
    assert parse_at_every_cut(call(), use=ToolUse()) == (None, call(), [], "stop")
    answer = json.dumps({"example": call()})
    assert parse_at_every_cut(answer, verbatim=True) == (None, answer, [], "stop")
    assert parse_at_every_cut(call(), verbatim=True)[2] == [("run", {})]


@pytest.mark.parametrize(
    "text",
    [
        "The <tool_call> tag starts a call.",
        "Write <tool_call><function=run> and then the arguments.",
        'JSON starts with <tool_call>{" and goes on.',
        f"Like this:\n```xml\n{call()}\n```",
        f"Like this: ```\n{call()}```",
        f"1. ~~~\n{call()}\n   ~~~",
        f"````\n```\n{call()}\n```\n````",
        f"Like `{call().replace(chr(10), '')}` here.",
        "Like this:\n\n    " + call().replace("\n", "\n    "),
        'Use ``` to open a block, or ` for a span.\n```\nprint("```")\n```',
    ],
)
def test_a_call_that_is_only_mentioned_or_quoted_is_text_and_a_real_one_after_it_counts(text):
    assert parse_at_every_cut(text) == (None, text, [], "stop")
    assert parse_at_every_cut(f"{text}\n\n{call(count=1)}") == (None, text, [("run", {"count": 1})], "tool_calls")


def test_text_on_both_sides_of_a_call_stays_apart():
    assert parse_at_every_cut(f"One.\n\n{call()}\nTwo.")[1] == "One.\n\nTwo."


def test_a_call_ends_thinking_that_is_never_closed():
    text = f"I should look.\n{call(count=1)}"
    assert parse_at_every_cut(text, thinking=True) == ("I should look.", None, [("run", {"count": 1})], "tool_calls")
    assert parse_at_every_cut(text, "length", thinking=True) == (text, "", [], "length")


def test_a_call_that_ends_early_is_reported_as_cut_off():
    text = "<tool_call>\n<function=run>\n<parameter=text>\nhalf a fi"
    assert parse_at_every_cut(text) == (None, None, [("run", CUT_OFF)], "length")
    between = "<tool_call>\n<function=run>\n<parameter=text>\na\n</parameter>\n"
    assert parse([between], interrupted=True)[2:] == ([("run", CUT_OFF)], "length")
    assert parse([between + "</function>\n"], interrupted=True)[2:] == ([("run", {"text": "a"})], "tool_calls")


def test_a_long_string_argument_streams():
    parser = ReplyParser(thinking=False, use=USE)
    parser.feed("<tool_call>\n<function=run>\n<parameter=text>\nA ")
    assert parser.feed("line") == [Arguments("line")]


def test_only_the_real_token_ends_the_thinking():
    end = TOKENIZER.added["</think>"]
    parser = ReplyParser(thinking=True, use=USE, end_think=end)
    pieces = [("say </", 1), ("think> here\n", 2), ("</think>", end), ("\n\nok", 3)]
    *thoughts, answer = [event for piece in pieces for event in parser.feed(*piece)]
    assert ("".join(event.text for event in thoughts), answer) == ("say </think> here", Text("ok"))
    assert {type(event) for event in thoughts} == {Thinking}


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
    rendered = render_chat(TOKENIZER, [{"role": "user", "content": "go"}, reply], add_generation_prompt=False)
    written = rendered.partition("assistant\n")[2].removesuffix("<|im_end|>\n")
    assert parse_at_every_cut(written)[2] == [("run", arguments)]
