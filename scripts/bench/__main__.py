"""jgdn's benchmarks. Each prints a Markdown table, and has its own --help."""

import argparse
import importlib
import json
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from scripts.bench import Row

SUBCOMMANDS = "table", "decode", "kernels", "engine", "serve", "images", "weights", "training", "demo"


def cell(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {cell(each)}" for name, each in value.items())
    if isinstance(value, list):
        return ", ".join(map(cell, value))
    return f"{float(f'{value:.4g}'):,g}" if isinstance(value, float) else "-" if value is None else str(value)


def main(argv: Sequence[str]) -> list[Row]:
    parser = argparse.ArgumentParser("python -m scripts.bench", description=__doc__)
    parser.add_argument("subcommand", choices=SUBCOMMANDS)
    name = parser.parse_args(argv[:1]).subcommand
    module = importlib.import_module(f"scripts.bench.{name}")  # only now, since `serve` needs no jax
    parser = argparse.ArgumentParser(
        f"{parser.prog} {name}", description=module.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")
    module.add_arguments(parser)
    args, rows = parser.parse_args(argv[1:]), list[Row]()
    for row in module.run(args):
        if not rows or row.keys() != rows[-1].keys():
            print(f"\n| {' | '.join(row)} |\n{'|---' * len(row)}|")
        print(f"| {' | '.join(map(cell, row.values()))} |", flush=True)
        rows.append(row)
        if args.json:  # after each row, so that a run that fails keeps what it has measured
            args.json.write_text(json.dumps(rows, indent=1) + "\n")
    return rows


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("scripts").setLevel(logging.INFO)
    main(sys.argv[1:])
