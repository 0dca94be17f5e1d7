"""A real engine on a checkpoint that has Qwen4's text files."""

import json

import pytest

from jgdn.checkpoint.convert import convert
from tests.checkpoints import TWO_LAYERS, write_checkpoint
from tests.engine.conftest import start
from tests.text.qwen4_files import write_text_files

SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "run", "parameters": SCHEMA}}]
SYSTEM = {"role": "system", "content": "Be brief. " * 30}


@pytest.mark.slow
def test_a_converted_copy_thinks_calls_keeps_a_format_and_shares_its_system_prompt(tmp_path):
    source = write_text_files(write_checkpoint(tmp_path / "source", **TWO_LAYERS), ranks=256)
    with start(convert(source, tmp_path / "converted"), max_num_seqs=2, num_speculative_tokens=2) as engine:

        def ask(question, **fields):
            messages = [SYSTEM, {"role": "user", "content": question * 100}]
            return engine.generate(messages, seed=0, max_tokens=200, thinking_budget=6, **fields)

        first, second = (ask(question, guided_json=SCHEMA) for question in "ab")
        called = ask("c", tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    assert first.reasoning and engine.tokenizer.added["</think>"] in first.token_ids
    assert json.loads(first.content)["n"] in (1, 2) and first.finish_reason == "stop"
    assert first.usage.cached_tokens == 0 and second.usage.cached_tokens == 320  # the whole pages before the question
    assert [json.loads(call["function"]["arguments"])["n"] for call in called.tool_calls] in ([1], [2])
    assert called.finish_reason == "tool_calls" and not (source / "ran").exists()
