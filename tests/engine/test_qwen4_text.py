"""A real engine on a small Qwen4 checkpoint whose text files are laid out as the published ones are."""

import json

import pytest

pytest.importorskip("torch")

from jgdn.checkpoint.convert import convert
from tests import qwen4, vision
from tests.engine.conftest import start
from tests.pictures import picture, user
from tests.text.qwen4_files import write_text_files

SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "run", "parameters": SCHEMA}}]
SYSTEM = {"role": "system", "content": "Be brief. " * 30}


@pytest.mark.slow
def test_a_converted_copy_thinks_calls_keeps_a_format_and_shares_its_system_prompt(tmp_path):
    model = qwen4.build()
    source = write_text_files(vision.save(model, tmp_path / "source", qwen4.MTPHead(model)), ranks=256)
    with start(convert(source, tmp_path / "converted"), max_num_seqs=2, num_speculative_tokens=2) as engine:

        def ask(question, **fields):
            messages = [SYSTEM, user(question * 100, picture(16, 16))]
            return engine.generate(messages, seed=0, max_tokens=200, thinking_budget=6, **fields)

        assert engine.num_speculative_tokens == 2
        first, second = (ask(question, guided_json=SCHEMA) for question in "ab")
        called = ask("c", tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    assert first.reasoning and engine.tokenizer.added["</think>"] in first.token_ids
    assert json.loads(first.content)["n"] in (1, 2) and first.finish_reason == "stop"
    assert first.usage.cached_tokens == 0 and second.usage.cached_tokens == 320  # the whole pages before the question
    assert [json.loads(call["function"]["arguments"])["n"] for call in called.tool_calls] in ([1], [2])
    assert called.finish_reason == "tool_calls" and not (source / "ran").exists()
