"""Starts an engine on random weights, and times it by the wall clock, as a Python client sees it."""

import argparse
import contextlib
import itertools
import logging
import queue
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jgdn.engine import options
from jgdn.engine.engine import Engine
from jgdn.engine.prompts import build
from jgdn.engine.results import Update
from jgdn.model.config import SHAPES
from scripts.bench.timing import card

log = logging.getLogger(__name__)

SAMPLING: dict[str, Any] = {"temperature": 1.0, "top_k": 20, "top_p": 0.95, "ignore_eos": True}  # Qwen's defaults
WARMUP_STEPS = 32  # in which XLA records its CUDA graphs, and multi-step decode settles on its step count
SECONDS = 0.3  # quick steps are timed for this long
Updates = queue.SimpleQueue[tuple[float, Update]]  # each with its time of arrival
_seeds = itertools.count()


def add_engine_arguments(parser: argparse.ArgumentParser, **defaults: Any) -> None:
    parser.add_argument("--shape", default="27B", help=f"one of {', '.join(SHAPES)}, or a folder with a config.json")
    options.add_arguments(parser)
    parser.set_defaults(load_format="dummy", kernels="pallas", **defaults)


def start(args: argparse.Namespace, kind: type[Engine] = Engine, **overrides: Any) -> Any:
    engine = kind(args.shape, **options.from_arguments(args) | overrides)
    log.info("%s, jax %s, random weights, kernels: %s", card(), jax.__version__, engine.backend)
    return engine


def random_prompt(engine: Engine, length: int) -> list[int]:
    return np.random.default_rng(next(_seeds)).integers(engine.config.vocab_size, size=length).tolist()


def check_answer(engine: Engine) -> None:
    """Decodes some tokens and then prefills them: the two sets of kernels must give the same log-probabilities.

    With random weights a broken path is off by about 4 nats, and rounding by a few hundredths.
    """
    prompt = random_prompt(engine, 100)
    decoded = engine.generate(prompt, max_tokens=24, temperature=0, ignore_eos=True, logprobs=0)
    read = engine.generate(prompt + decoded.token_ids, max_tokens=0, prompt_logprobs=0).prompt_logprobs[len(prompt) :]
    error = np.mean([abs(a.logprob - b.logprob) for a, b in zip(decoded.logprobs, read, strict=True)])
    log.info("Decode and prefill differ by %.3f nats a token", error)
    assert error < 0.25, "a wrong answer is not worth timing"


def _wait_until_idle(engine: Engine) -> None:
    steps = -1
    while steps != (steps := engine.stats().steps) or engine.stats().running:
        time.sleep(0.05)


@contextlib.contextmanager
def submitted(engine: Engine, context: int, max_tokens: Sequence[int | None], **sampling: Any) -> Iterator[Updates]:
    """Runs a request for each of `max_tokens` during the block, which gets the last one's updates. If the engine has
    adapters, the requests take them in turn."""
    updates, adapters = Updates(), itertools.cycle(engine.builder.adapters or [None])
    fields = [SAMPLING | sampling | {"max_tokens": n, "lora_request": next(adapters)} for n in max_tokens]
    requests = [build(engine.builder, random_prompt(engine, context), own) for own in fields]
    numbered = enumerate(requests, 1 - len(requests))  # the last is 0
    submission = engine.client.submit(numbered, lambda i, new: None if i else updates.put((time.perf_counter(), new)))
    try:
        yield updates
    finally:
        engine.client.cancel(submission)
        _wait_until_idle(engine)


def update_interval(updates: Updates, steps: int = 30) -> float:
    """Seconds a step. Multi-step decode delivers several updates at once, so it is the slope of their times."""
    times: list[float] = []
    while len(times) < WARMUP_STEPS + steps or (times[-1] - times[WARMUP_STEPS] < SECONDS and len(times) < 10 * steps):
        arrival, update = updates.get()
        if update.error or update.finish_reason:
            raise RuntimeError("a request ended while it was being timed") from update.error
        times.append(arrival)
    return statistics.linear_regression(range(WARMUP_STEPS, len(times)), times[WARMUP_STEPS:]).slope


def step_seconds(engine: Engine, rows: int, context: int, **sampling: Any) -> float:
    with submitted(engine, context, [None] * rows, **sampling) as updates:
        seconds = update_interval(updates)
        assert engine.stats().running == rows, f"fewer than {rows} requests fit"
    return seconds


def prefill_seconds(engine: Engine, length: int) -> float:
    """The time to first token on an idle engine: the median of three after a warm-up, or one run of a long prompt."""
    times = []
    for _ in range(4 if length <= 8192 else 1):
        prompt = random_prompt(engine, length)
        start = time.perf_counter()
        engine.generate(prompt, max_tokens=1, **SAMPLING)
        times.append(time.perf_counter() - start)
        _wait_until_idle(engine)
    return statistics.median(times[-3:])
