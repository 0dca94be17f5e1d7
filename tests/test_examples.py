"""Each program in examples/ runs on `demo`, and prints what it promises."""

import json
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def is_structured(output):
    answer, call = map(json.loads, output.splitlines())
    return call["name"] == "describe" and answer.keys() == json.loads(call["arguments"]).keys() == {"name", "public"}


CHECKS = {
    "generate": lambda output: output.count("tokens a step]") == 2 and "</think>" in output,
    "structured_output": is_structured,
    "openai_client": lambda output: output.startswith("```python\ndef "),
    "lora": lambda output: output.split() == ["return", "'forty-two'", "return", "'octarine'"],
    "fine_tune": lambda output: ["forty-two" in line for line in output.splitlines()] == [False, True],
}


@pytest.mark.slow
@pytest.mark.parametrize("file", sorted(EXAMPLES.glob("*.py")), ids=lambda file: file.stem)
def test_an_example(file, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(file)])
    runpy.run_path(str(file), run_name="__main__")
    output = capsys.readouterr().out
    assert CHECKS[file.stem](output), output
