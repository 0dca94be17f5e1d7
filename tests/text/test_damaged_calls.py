"""Well-formed calls, damaged in the ways in which models damage them and cut at every token."""

import json
import random
from collections import Counter
from itertools import pairwise

import pytest

from jgdn.text.tools import Tool, ToolUse
from tests.text.demo import TOKENIZER, call
from tests.text.replies import CUT_OFF, parse_with

PROPERTIES = {
    "path": {"type": "string"},
    "depth": {"type": "integer"},
    "hidden": {"type": "boolean"},
    "globs": {"type": "array", "items": {"type": "string"}},
}
USE = ToolUse({"find": Tool("find", {"type": "object", "properties": PROPERTIES, "required": ["path"]})})
PATHS = [
    "src",
    "007",
    "",
    "a b/é",
    "if a < b:\n    go()\n",
    'end = "</parameter>" + x',
    "```\ncode",
    "<tool_call> x",
    "None",
]
MENTIONS = ["The <tool_call> tag starts a call.", f"For example:\n```\n{call('find', path='no')}\n```", "I will look."]
DAMAGE = (
    *("no opener", "no >", "no </parameter>", "no </function>", "no </tool_call>", "repeated", "regrouped", "swapped"),
    *("python", "None", "empty", "thinking never closed", "call in thinking", "mention"),
)


def damaged_call(rng, damage):
    """(its text, the arguments that it means)."""
    values = {
        "path": rng.choice(PATHS),
        "depth": rng.randint(0, 99),
        "hidden": rng.random() < 0.5,
        "globs": ["*.py", "é"],
    }
    arguments = {key: values[key] for key in rng.sample(list(values), 4) if key == "path" or rng.random() < 0.6}
    spell = repr if "python" in damage else json.dumps
    written = {key: value if key == "path" else spell(value) for key, value in arguments.items()}
    for kind, text in (("None", "None"), ("empty", "")):
        if kind in damage and (unused := sorted(values.keys() - written.keys())):
            written[rng.choice(unused)] = text

    def tag(text):
        return [text] * (2 if "repeated" in damage and rng.random() < 0.4 else 1)

    lines = [] if "no opener" in damage else tag("<tool_call>")
    lines += tag("<function=find" + ">" * ("no >" not in damage or rng.random() < 0.5))
    for key, text in written.items():
        lines += [*tag(f"<parameter={key}" + ">" * ("no >" not in damage or rng.random() < 0.3)), text]
        if "regrouped" not in damage and ("no </parameter>" not in damage or rng.random() < 0.3):
            lines += tag("</parameter>")
    lines += ["</parameter>"] * len(written) * ("regrouped" in damage)
    if "swapped" in damage and lines[-1] == "</parameter>":
        return "\n".join([*lines[:-1], "</function>", "</parameter>", "</tool_call>"]), arguments
    lines += [] if "no </function>" in damage else tag("</function>")
    if "no </tool_call>" not in damage or not lines[-1].startswith("</"):  # something must show where the value ends
        lines += tag("</tool_call>")
    return "\n".join(lines), arguments


def reply(seed):
    """(its text, its thinking, its answer, its calls' arguments, the kinds of damage)."""
    rng = random.Random(seed)
    damage = {DAMAGE[seed % len(DAMAGE)], *rng.sample(DAMAGE, rng.randint(0, 3))}
    texts, arguments = zip(*(damaged_call(rng, damage) for _ in range(rng.randint(1, 2))), strict=True)
    thinking, answer = "I should look.", rng.choice(MENTIONS) if "mention" in damage else ""
    if "thinking never closed" in damage:
        thinking, answer, start = f"{thinking} {answer}".strip() if "`" not in answer else thinking, "", "\n"
    else:
        thinking += f"\n{call('find', path='idea')}\nOr not." * ("call in thinking" in damage)
        start = "\n</think>\n\n" + (answer and f"{answer}\n\n")
    return thinking + start + "\n".join(texts), thinking, answer, list(arguments), damage


@pytest.mark.parametrize("batch", range(4))
def test_no_call_is_lost_or_invented_and_streamed_equals_whole(batch):
    seen, cut_off = Counter(), 0
    for seed in range(batch * 42, batch * 42 + 42):
        text, thinking, answer, arguments, damage = reply(seed)
        seen.update(damage)
        ids = TOKENIZER.encode(text)
        ends = [len(TOKENIZER.decode(ids[:n])) for n in range(len(ids) + 1)]
        tokens = [text[start:end] for start, end in pairwise(ends)]
        calls = [("find", each) for each in arguments]
        expected = (thinking, answer or None, calls, "tool_calls")
        assert parse_with(USE, tokens, thinking=True) == expected, (text, damage)
        for count, end in enumerate(ends):
            assert parse_with(USE, [text[:end], text[end:]], thinking=True) == expected, (text, end)
            short = parse_with(USE, tokens[:count], "length", thinking=True)
            assert short == parse_with(USE, [text[:end]], "length", thinking=True), (text, end)
            whole = [each for each in short[2] if each[1] != CUT_OFF]
            assert whole == calls[: len(whole)] and len(short[2]) <= len(calls) and short[3] == "length", (text, end)
            assert short[2] or "".join(f"{short[0] or ''}{short[1]}".split()) == "".join(
                text[:end].replace("</think>", "").split()
            ), "text was dropped"
            cut_off += len(short[2]) - len(whole)
    assert set(seen) == set(DAMAGE) and cut_off > 500
