"""Check each kernel's answer, then time it beside its floor and its peers. Needs a Hopper GPU."""

import argparse
import importlib
import os
import pkgutil
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the PyTorch peers need memory too

import jax

from scripts.bench import kernels
from scripts.bench.timing import Row, card, ceilings, print_table, write_json


def main() -> None:
    subjects = [module.name for module in pkgutil.iter_modules(kernels.__path__)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=subjects, help="run this subject alone; may be repeated")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")
    args = parser.parse_args()
    if jax.default_backend() != "gpu":
        parser.exit(1, f"The kernels need a Hopper GPU, and JAX found only: {card()}\n")

    failed = []

    def measure() -> Iterator[Row]:
        for subject in args.only or subjects:
            try:
                yield from importlib.import_module(f"{kernels.__name__}.{subject}").run()
            except Exception:  # the other subjects are still worth their minutes
                traceback.print_exc()
                failed.append(subject)

    limits = ceilings()
    print(f"{card()}: copies {limits.bandwidth / 1e12:.2f} TB/s, multiplies {limits.flops / 1e12:.0f} TFLOP/s in bf16")
    rows = print_table(measure())
    missing = sorted({f"{peer} ({row.name})" for row in rows for peer, time in row.peers.items() if time is None})
    print(f"Peers not available: {', '.join(missing) or 'none'}")
    if args.json:
        write_json(args.json, rows)
    if failed:
        parser.exit(1, f"Failed: {', '.join(failed)}\n")


if __name__ == "__main__":
    main()
