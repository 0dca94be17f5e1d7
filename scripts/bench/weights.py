"""Times what a training loop asks of an engine, on random weights: `update_weights`, `sleep` and `wake_up`."""

import argparse
from collections.abc import Iterator
from functools import partial
from timeit import timeit

import jax

from scripts.bench import Row, measure


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sizes = {"max_num_batched_tokens": 128, "max_model_len": 8192, "num_gpu_blocks_override": 1024}
    measure.add_engine_arguments(parser, shape="4B", warmup=False, **sizes)


def run(args: argparse.Namespace) -> Iterator[Row]:
    with measure.start(args) as engine:
        reply = partial(engine.generate, [1, 2, 3], max_tokens=8, temperature=0, ignore_eos=True)
        for _ in range(3):
            before = reply().token_ids
            trained = jax.tree.map(lambda x: -x if x.ndim > 1 else x.copy(), engine._loop.runner.params)
            row = {
                "update_weights, s": timeit(partial(engine.update_weights, jax.block_until_ready(trained)), number=1)
            }
            del trained
            after = reply().token_ids
            row |= {f"{call.__name__}, s": timeit(call, number=1) for call in (engine.sleep, engine.wake_up)}
            assert before != after == reply().token_ids, "an update must change the reply, and a sleep must not"
            yield row
