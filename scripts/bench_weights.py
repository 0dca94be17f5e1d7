"""Times what a training loop asks of an engine, on random weights: `update_weights`, `sleep` and `wake_up`."""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that it also runs as a file

import jax

from jgdn.engine.engine import Engine
from scripts.bench.timing import card

ROUNDS = 3


def timed(what: str, call: Callable[..., Any], *arguments: Any) -> None:
    start = time.perf_counter()
    call(*arguments)
    seconds, held = time.perf_counter() - start, (jax.devices()[0].memory_stats() or {}).get("bytes_in_use", 0)
    print(f"{what}: {seconds:.2f} s, and then the device holds {held / 1e9:.1f} GB", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="4B", help="as for bench_decode")
    options: dict[str, Any] = {
        "load_format": "dummy",
        "warmup": False,
        "max_num_batched_tokens": 128,
        "max_model_len": 8192,
        "num_gpu_blocks_override": 1024,
    }
    with Engine(parser.parse_args(argv).shape, **options) as engine:

        def reply() -> list[int]:
            return engine.generate([1, 2, 3], max_tokens=8, temperature=0, ignore_eos=True, logprobs=0).token_ids

        before = reply()
        print(f"{card()}, kernels: {engine.backend}")
        for _ in range(ROUNDS):
            trained = jax.block_until_ready(
                jax.tree.map(lambda x: -x if x.ndim > 1 else x.copy(), engine._loop.runner.params)
            )
            timed("update_weights", engine.update_weights, trained)
            del trained
            after = reply()
            timed("sleep", engine.sleep)
            timed("wake_up", engine.wake_up)
            if not before != after == reply():
                raise AssertionError("an update must change the reply, and a sleep must not")
            before = after


if __name__ == "__main__":
    main()
