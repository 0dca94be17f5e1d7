"""`./run test` gets a CPU build of PyTorch if it can, and the suite says what it left out."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(("statuses", "installs"), [([0], 0), ([1, 0], 1), ([1, 1, 0], 2), ([1, 1, 1], 2)])
def test_only_a_cpu_build_is_asked_for_and_only_until_there_is_one(monkeypatch, statuses, installs):
    commands = []
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(
        subprocess, "call", lambda command, **_: commands.append(command) or statuses[len(commands) - 1]
    )
    runpy.run_path(str(ROOT / "run"))["add_torch"]()
    assert [command[-1] for command in commands[1:]] == ["torch==2.13.0+cpu"] * installs
    assert ["--find-links" in command for command in commands[1:]] == [False, True][:installs]


def test_without_torch_one_line_says_what_was_left_out():
    program = "import sys, pytest; sys.modules['torch'] = None; pytest.main(['-q', 'tests/engine/test_reference.py'])"
    output = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True).stdout
    (line,) = (line for line in output.splitlines() if line.startswith("Left out"))
    assert "transformers" in line and "pip install torch" in line
