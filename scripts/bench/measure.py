"""Wall-clock times of a running engine, as a client of its Python interface sees them."""

import contextlib
import itertools
import queue
import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from jgdn.engine.engine import Engine
from jgdn.engine.results import Update

SAMPLING: dict[str, Any] = {"temperature": 1.0, "top_k": 20, "top_p": 0.95, "ignore_eos": True}  # Qwen's defaults
SETTLING = 32  # steps in which XLA records its graphs, and the engine finds how many steps to take in a call
SECONDS = 0.3  # quick steps are timed for this long
_seeds = itertools.count()


def random_prompt(engine: Engine, length: int) -> list[int]:
    return np.random.default_rng(next(_seeds)).integers(engine.config.vocab_size, size=length).tolist()


def check_answer(engine: Engine) -> float:
    """Decode some tokens, then read them as a prompt: two sets of kernels must give them the same log-probabilities.

    With random weights a broken path is off by about 4 nats, and rounding by a few hundredths.
    """
    prompt = random_prompt(engine, 100)
    decoded = engine.generate(prompt, max_tokens=24, temperature=0, ignore_eos=True, logprobs=0)
    read = engine.generate(prompt + decoded.token_ids, max_tokens=0, prompt_logprobs=0).prompt_logprobs[len(prompt) :]
    error = float(np.mean([abs(a.logprob - b.logprob) for a, b in zip(decoded.logprobs, read, strict=True)]))
    if not error < 0.25:
        raise AssertionError(f"decode and prefill differ by {error:.3g} nats a token")
    return error


def _settle(engine: Engine) -> None:
    steps = -1
    while steps != (steps := engine.stats().steps) or engine.stats().running:
        time.sleep(0.05)


@contextlib.contextmanager
def decoding(engine: Engine, rows: int, context: int) -> Iterator[queue.SimpleQueue[tuple[float, Update]]]:
    """Keeps `rows` requests decoding. Gives the last one's updates, each with its time of arrival."""
    updates: queue.SimpleQueue[tuple[float, Update]] = queue.SimpleQueue()
    sinks: list[Any] = [lambda _: None] * (rows - 1) + [lambda update: updates.put((time.perf_counter(), update))]
    requests = [engine.submit(random_prompt(engine, context), engine.params(**SAMPLING), sink) for sink in sinks]
    try:
        yield updates
    finally:
        for request in requests:
            engine.cancel(request)
        _settle(engine)


def step_seconds(engine: Engine, updates: queue.SimpleQueue[tuple[float, Update]], rows: int, steps: int = 30) -> float:
    """Over at least so many steps. Updates may come in bursts, so it is the slope of a line through their times."""
    times: list[float] = []
    while len(times) < SETTLING + steps or (times[-1] - times[SETTLING] < SECONDS and len(times) < 10 * steps):
        arrival, update = updates.get()
        if update.error or update.finish_reason:
            raise RuntimeError("a request ended while it was being timed") from update.error
        times.append(arrival)
    if engine.stats().running != rows:
        raise RuntimeError(f"only {engine.stats().running} of {rows} requests fit")
    return statistics.linear_regression(range(SETTLING, len(times)), times[SETTLING:]).slope


def prefill_seconds(engine: Engine, length: int, repeats: int = 3) -> float:
    """From submitting a prompt to an idle engine until its first token."""
    times = []
    for _ in range(repeats + (length <= 8192)):
        prompt = random_prompt(engine, length)
        start = time.perf_counter()
        engine.generate(prompt, max_tokens=1, **SAMPLING)
        times.append(time.perf_counter() - start)
        _settle(engine)
    return statistics.median(times[-repeats:])
