"""The benchmarks. Each subcommand is a module with `add_arguments(parser)`, and `run(args)`, which yields rows."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from typing import Any

Row = dict[str, Any]  # a row of a table, by the titles of its columns


def in_subprocess(*arguments: str, environment: Mapping[str, str] | None = None) -> list[Row]:
    """Runs a subcommand in a process of its own, and returns its rows."""
    with tempfile.NamedTemporaryFile() as report:
        command = [sys.executable, "-m", "scripts.bench", *arguments, "--json", report.name]
        subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
        return json.load(report)
