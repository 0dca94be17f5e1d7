"""The table of `docs/performance.md`: `bench_decode` for each model, and vLLM on the same work if it is there.

    python -m scripts.bench_table [--only 27B 0.8B] [--vllm ~/vllm/bin/python] [--small-cards]

Each engine runs in a process of its own, one at a time. Only the results go to standard output.
"""

import argparse
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that it also runs as a file

from jgdn.checkpoint import open_checkpoint
from scripts.bench.peer import vllm_report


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
    *(Case("27B", "fp8", drafts, (1, 8, 32)) for drafts in (3, 8)),
    Case("35B-A3B", "fp8", 0, (1, 8, 32), PROMPTS),
    *(Case("35B-A3B", "fp8", drafts, (1, 8, 32)) for drafts in (3, 8)),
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


@dataclass(frozen=True)
class Vllm:
    python: str
    options: dict[str, Any]

    def version(self) -> str:
        """Empty if that Python has no vLLM."""
        code = "import importlib.metadata as m; print(m.version('vllm'))"
        return subprocess.run([self.python, "-c", code], capture_output=True, text=True).stdout.strip()

    def report(self, case: Case) -> dict[str, Any]:
        config = open_checkpoint(case.shape, load_format="dummy").config
        job = {name: getattr(case, name) for name in ("drafts", "batch", "prefill", "context")}
        return vllm_report(self.python, config, case.weights == "fp8", **job, options=self.options)


def _report(script: str, flags: list[str], environment: dict[str, str] | None = None) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile() as report:
        command = [sys.executable, str(Path(__file__).with_name(script)), *flags, "--json", report.name]
        subprocess.run(command, env=environment, check=True, stdout=sys.stderr)
        return json.load(report)


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _figures(values: Iterable[float | None], factor: float = 1) -> str:
    return ", ".join("no room" if value is None else f"{float(f'{value * factor:.3g}'):,g}" for value in values)


def rows(case: Case, vllm: Vllm | None = None) -> Iterator[str]:
    results, theirs = _report("bench_decode.py", case.flags)["rows"], vllm.report(case) if vllm else None
    unusual = ["portable kernels"] * (case.kernels == "portable") + ["FP8 cache"] * (case.kv_cache_dtype == "fp8")
    titles = {"decode": f"γ={case.drafts}: {', '.join(map(str, case.batch))} requests"}
    if case.prefill:
        titles["prefill"] = f"first token: {', '.join(map(str, case.prefill))} tokens in"
    for work, title in titles.items():
        seconds, floors = ([r[name] for r in results if r["work"] == work] for name in ("seconds", "floor"))
        cells = [_figures(seconds, 1e3), _figures(floors, 1e3)]
        if theirs:
            ratios = [their and their / our for their, our in zip(theirs[work], seconds, strict=True)]
            cells += [_figures(theirs[work], 1e3), _figures(ratios)]
        yield _line(", ".join([f"{case.shape} {case.weights}", *unusual, title]), *cells)


def ready_seconds(flags: list[str]) -> list[float]:
    """Of an engine on its defaults, with no stored programs and then with them."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"XDG_CACHE_HOME": cache}
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
        return [_report("bench_engine.py", [*flags, "--only"], environment)["ready"] for _ in ("cold", "warm")]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    shapes = list(dict.fromkeys(case.shape for case in CASES))
    parser.add_argument("--only", nargs="+", choices=shapes, default=shapes)
    parser.add_argument("--small-cards", action="store_true", help="time int4, the portable kernels and the FP8 cache")
    parser.add_argument(
        "--vllm",
        metavar="PYTHON",
        default=sys.executable if importlib.util.find_spec("vllm") else "",
        help="a Python that has vLLM; by default this one, if it does. An empty name leaves vLLM out",
    )
    parser.add_argument("--vllm-options", metavar="JSON", type=json.loads, default={}, help="arguments of vllm.LLM")
    arguments = parser.parse_args(argv)
    cases, vllm = SMALL_CARDS if arguments.small_cards else CASES, None
    columns = ["Work, on random weights", "jgdn, ms", "Floor"]
    if arguments.vllm and not arguments.small_cards:
        python = shutil.which(arguments.vllm)
        vllm = Vllm(os.path.abspath(python), arguments.vllm_options) if python else None
        if not vllm or not (version := vllm.version()):
            parser.error(f"--vllm: {arguments.vllm} is not a Python that has vLLM")
        columns += [f"vLLM {version}", "vLLM / jgdn"]

    print(_line(*columns), "|---" * len(columns) + "|", sep="\n", flush=True)
    for case in cases:
        if case.shape in arguments.only:
            print(*rows(case, vllm), sep="\n", flush=True)
    if "27B" in arguments.only and not arguments.small_cards:
        print(f"\njgdn is ready with 27B fp8, cold and warm, after {_figures(ready_seconds(['--shape', '27B']))} s.")


if __name__ == "__main__":
    main()
