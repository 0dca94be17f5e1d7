"""Limits an engine to the steps that a benchmark times, so that it need not compile the whole ladder."""

from collections.abc import Iterable
from typing import Any

from jgdn.common.table import Bucket
from jgdn.device.runner import Runner
from jgdn.engine.engine import Engine


def timed_buckets(ladder: list[Bucket], batches: Iterable[int], prompts: Iterable[int]) -> list[Bucket]:
    """Those that the whole ladder would give this work. Any other step fits the last of its kind."""
    decode, mixed = ([b for b in ladder if b.prefill == prefill] for prefill in (False, True))
    kept = {decode[0], decode[-1], mixed[0], mixed[-1]}
    kept |= {next(b for b in decode if b.rows >= rows) for rows in batches}
    kept |= {next(b for b in mixed if b.tokens > (length - 1) % mixed[-1].tokens) for length in prompts}
    return [bucket for bucket in ladder if bucket in kept]


def compile_steps(runner: Runner, buckets: list[Bucket]) -> None:
    """Side by side. The optional programs that no timed request needs are left until they are called."""
    sizes = {(bucket.rows, bucket.width) for bucket in buckets}

    def is_wanted(name: str, *rest: Any) -> bool:
        return rest in sizes if name == "short_floor" else name != "score" and any(b in rest for b in buckets)

    for program in [runner.compile(*key) for key in runner._programs if is_wanted(*key)]:
        program.result()


def keep_timed_steps(engine: Engine, batches: Iterable[int], prompts: Iterable[int]) -> None:
    """For an idle engine."""
    scheduler = engine._loop.scheduler
    scheduler.buckets = timed_buckets(scheduler.buckets, batches, prompts)
    compile_steps(engine._loop.runner, scheduler.buckets)
