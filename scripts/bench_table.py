"""The table of `docs/performance.md`: `bench_decode` for each model, in a process of its own.

python -m scripts.bench_table [--only 27B 0.8B] [--small-cards]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple


class Case(NamedTuple):
    shape: str
    weights: str
    drafts: int
    batch: tuple[int, ...]
    prefill: tuple[int, ...] = ()
    context: int = 2048
    kernels: str = "pallas"
    kv_cache_dtype: str = "auto"

    @property
    def flags(self) -> list[str]:
        values = {name: value if isinstance(value, tuple) else [value] for name, value in self._asdict().items()}
        return [str(word) for name, value in values.items() for word in (f"--{name.replace('_', '-')}", *value)]


PROMPTS = 100, 2048, 8192
CASES = [
    Case("27B", "fp8", 0, (1, 32, 128), PROMPTS, context=1024),
    Case("27B", "fp8", 8, (1, 8, 32)),
    Case("35B-A3B", "fp8", 0, (1, 8, 32), PROMPTS),
    Case("35B-A3B", "fp8", 8, (1, 8, 32)),
    Case("4B", "bf16", 0, (1, 32)),
    Case("0.8B", "bf16", 0, (1, 32)),
]
SMALL_CARDS = [
    *(
        Case("27B", weights, drafts, (1, 8), () if drafts else (8192,), kernels=kernels)
        for weights in ("int4", "bf16")
        for kernels in ("pallas", "portable")
        for drafts in (0, 8)
    ),
    *(Case("27B", "int4", 0, (8,), context=32_768, kv_cache_dtype=kind) for kind in ("auto", "fp8")),
]


def rows(case: Case) -> list[str]:
    with tempfile.NamedTemporaryFile() as report:
        command = [sys.executable, str(Path(__file__).with_name("bench_decode.py")), *case.flags, "--json", report.name]
        subprocess.run(command, check=True, stdout=sys.stderr)
        results = json.load(report)["rows"]

    unusual = ["portable kernels"] * (case.kernels == "portable") + ["FP8 cache"] * (case.kv_cache_dtype == "fp8")

    def row(work: str, title: str) -> str:
        own = [result for result in results if result["work"] == work]
        cells = [", ".join(f"{result[name] * 1e3:.3g}" for result in own) for name in ("seconds", "floor")]
        return f"| {', '.join([f'{case.shape} {case.weights}', *unusual, title])} | {' | '.join(cells)} |"

    steps = row("decode", f"γ={case.drafts}: {', '.join(map(str, case.batch))} requests")
    return [steps, row("prefill", f"first token: {', '.join(map(str, case.prefill))} tokens in")][
        : 1 + bool(case.prefill)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    shapes = list(dict.fromkeys(case.shape for case in CASES))
    parser.add_argument("--only", nargs="+", choices=shapes, default=shapes)
    parser.add_argument("--small-cards", action="store_true", help="time int4, the portable kernels and the FP8 cache")
    arguments = parser.parse_args()
    cases = SMALL_CARDS if arguments.small_cards else CASES
    lines = [line for case in cases if case.shape in arguments.only for line in rows(case)]
    print("| Work, on random weights | ms | Floor |", "|---|---|---|", *lines, sep="\n")


if __name__ == "__main__":
    main()
