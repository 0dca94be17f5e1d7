"""Time decode steps and prefill beside their floors, on random weights made on the device.

    python -m scripts.bench_decode --weights bf16 fp8 --drafts 0 8 --batch 1 8 32 --context 2048 --prefill 2048 8192
    python -m scripts.bench_decode --transformers

A step's time is the wall-clock interval between a request's updates, so it holds sampling, drafting and the host.
"""

import argparse
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that it also runs as a file

from jgdn.common.sizes import pages_for
from jgdn.engine.engine import Engine
from jgdn.model.config import SHAPES
from scripts.bench import floors, measure
from scripts.bench.peer import transformers_seconds
from scripts.bench.profile import profile
from scripts.bench.steps import keep_timed_steps
from scripts.bench.timing import card, ceilings, write_json


@dataclass(frozen=True)
class Result:
    work: str
    weights: str
    drafts: int
    batch: int
    context: int
    seconds: float
    floor: float

    HEADER = f"{'work':<10}{'weights':<9}{'γ':>3}{'batch':>7}{'context':>9}{'ms':>10}{'floor':>10}{'× floor':>9}"

    def __str__(self) -> str:
        case = f"{self.work:<10}{self.weights:<9}{self.drafts:>3}{self.batch:>7}{self.context:>9}"
        times = f"{self.seconds * 1e3:>10.2f}{self.floor * 1e3:>10.2f}{self.seconds / self.floor:>9.2f}"
        rate = f"  {self.context / self.seconds:.0f} tokens/s" if self.work == "prefill" else ""
        return case + times + rate


def measure_engine(engine: Engine, weights: str, arguments: argparse.Namespace) -> Iterator[Result]:
    runner, config, drafts = engine._loop.runner, engine.config, engine.num_speculative_tokens
    kv_bytes = runner.cache.pages.data.dtype.itemsize
    keep_timed_steps(engine, arguments.batch, arguments.prefill)
    print(f"decode and prefill agree within {measure.check_answer(engine):.3f} nats a token")
    for batch, context in itertools.product(arguments.batch, arguments.context):
        floor = floors.decode_work(config, runner.params, runner.head, batch, drafts, context, kv_bytes).floor(
            ceilings()
        )
        with measure.decoding(engine, batch, context) as updates:
            seconds = measure.step_seconds(engine, updates, batch)
        yield Result("decode", weights, drafts, batch, context, seconds, floor)
    for length in arguments.prefill:
        floor = floors.prefill_work(config, runner.params, length).floor(ceilings())
        seconds = measure.prefill_seconds(engine, length, 3 if length <= 8192 else 1)
        yield Result("prefill", weights, drafts, 1, length, seconds, floor)


def print_profiles(engine: Engine, arguments: argparse.Namespace) -> None:
    for batch, context in itertools.product(arguments.batch, arguments.context):
        with measure.decoding(engine, batch, context) as updates:
            seconds = measure.step_seconds(engine, updates, batch, steps=2)
            print(f"batch {batch}, context {context}\n{profile(engine, 12 * seconds)}", flush=True)


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", default="27B", help=f"one of {', '.join(SHAPES)}, or a folder with a config.json")
    parser.add_argument("--weights", nargs="+", choices=("bf16", "fp8", "int4"), default=["bf16", "fp8"])
    parser.add_argument("--drafts", nargs="+", type=int, default=[0, 8])
    parser.add_argument("--batch", nargs="*", type=int, default=[1])
    parser.add_argument("--context", nargs="+", type=int, default=[2048])
    parser.add_argument("--prefill", nargs="*", type=int, default=[2048], help="prompt lengths")
    parser.add_argument("--kernels", choices=("pallas", "portable", "xla"), default="pallas")
    parser.add_argument("--kv-cache-dtype", choices=("auto", "fp8"), default="auto")
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--profile", action="store_true", help="split each step's time by kernel")
    parser.add_argument(
        "--transformers", action="store_true", help="time transformers instead; it needs the whole card"
    )
    parser.add_argument("--json", help="write the results here")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    arguments, results = parse(argv), []
    if arguments.transformers:
        tokens = arguments.context[0]
        prefill, step = transformers_seconds(SHAPES[arguments.shape], tokens)
        print(f"transformers, bf16: {tokens} tokens in {prefill * 1e3:.1f} ms, then {step * 1e3:.1f} ms a token")
        return
    longest, rows = max(arguments.context + arguments.prefill) + 2048, max(arguments.batch, default=1)
    pages = max(pages_for(longest), rows * pages_for(max(arguments.context) + 768))  # the ceilings need memory too
    for weights, drafts in itertools.product(arguments.weights, arguments.drafts):
        with Engine(
            arguments.shape,
            load_format="dummy",
            quantization=None if weights == "bf16" else weights,
            kv_cache_dtype=arguments.kv_cache_dtype,
            num_speculative_tokens=drafts,
            max_num_seqs=rows,
            max_model_len=longest,
            num_gpu_blocks_override=pages,
            enable_prefix_caching=False,
            kernels=arguments.kernels,
            deterministic=arguments.deterministic,
            warmup=False,
        ) as engine:
            rates = f"{ceilings().bandwidth / 1e12:.2f} TB/s, {ceilings().flops / 1e12:.0f} TFLOP/s"
            print(f"{card()} ({rates}), {arguments.shape}, random weights, kernels: {engine.backend}\n{Result.HEADER}")
            for result in measure_engine(engine, weights, arguments):
                print(result, flush=True)
                results.append(result)
            if arguments.profile:
                print_profiles(engine, arguments)
    if arguments.json:
        write_json(arguments.json, results)


if __name__ == "__main__":
    main()
