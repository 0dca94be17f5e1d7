"""Ten times the input costs about ten times as much. The cost is counted, and not timed."""

import sys
import tracemalloc

import pytest

from jgdn.schedule.sampling_params import SamplingParams
from jgdn.text import schema
from jgdn.text.detokenizer import Detokenizer
from jgdn.text.lark import Format, Writer
from jgdn.text.messages import normalise
from jgdn.text.tools import Tool, ToolUse
from tests.text.demo import TOKENIZER, call, spelt
from tests.text.replies import parse_with


def cost(work):
    """Each call that `work` makes counts one, and each stretch between calls the bytes that it allocates."""
    total = before = 0

    def count(*_):
        nonlocal total, before
        now, peak = tracemalloc.get_traced_memory()
        total, before = total + 1 + max(0, peak - before), now
        tracemalloc.reset_peak()

    tracemalloc.start()
    sys.setprofile(count)
    try:
        work()
    finally:
        sys.setprofile(None)
        tracemalloc.stop()
    return total


def is_linear(work, size):
    return cost(lambda: work(10 * size)) < 13 * cost(lambda: work(size))


def test_the_count_sees_text_that_is_copied_again_and_again():
    def join(count):
        held = [""]
        for _ in range(count):
            held[0] = " ".join((held[0], "a"))

    assert not is_linear(join, 100)


@pytest.mark.parametrize("piece", ["\n" * 64, " " * 64, "<", "```", "<tool_call>", "</parameter>\n", '<tool_call>{"'])
@pytest.mark.parametrize(
    "start", ["a", call(), "</think>b", "</think><tool_call>", f"</think>{call(a='b')[:-25]}", f"</think>{call()}"]
)
def test_a_long_run_of_one_token_in_a_reply(start, piece):
    use = ToolUse({"run": Tool("run")})
    assert is_linear(lambda count: parse_with(use, [start, *[piece] * count], thinking=True), 15)


def test_leading_system_messages():
    assert is_linear(lambda count: normalise([{"role": "system", "content": "word " * 100}] * count), 100)


def test_references_in_a_tools_parameters():
    def write(count):
        properties = {f"p{i}": {"items": {"$ref": f"#/$defs/d{i}"}} for i in range(count)}
        tool = Tool("run", {"properties": properties, "$defs": {f"d{i}": {"enum": [i]} for i in range(count)}})
        Writer(TOKENIZER.added, lambda _: True).grammar(Format("tools", None, ToolUse({"run": tool}), "xml"))

    assert is_linear(write, 30)


def test_a_reply_that_nearly_matches_its_stop_strings():
    def stream(length):
        text = Detokenizer(TOKENIZER, SamplingParams(stop=["a" * length + f"b{i}" for i in range(8)]))
        for token in spelt("a" * 1000 + "c"):
            text.push(token)

    assert is_linear(stream, 100)


def test_many_arguments_whose_schema_branches_without_end_share_one_limit(monkeypatch):
    monkeypatch.setattr(schema, "_MAX_WORK", 2000)

    def read(count):
        properties = {f"p{i}": {"$ref": "#/$defs/loop"} for i in range(count)}
        tool = Tool("run", {"properties": properties, "$defs": {"loop": {"anyOf": [{"$ref": "#/$defs/loop"}] * 9}}})
        assert [tool.argument_json(key, "1") for key in properties] == ["1"] * count

    assert cost(lambda: read(20)) < 2 * cost(lambda: read(2))
