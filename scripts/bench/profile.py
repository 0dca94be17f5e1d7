"""Where the device's time goes, from JAX's profiler."""

import re
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jgdn.engine.engine import Engine
from jgdn.pallas.xla import GPU_OPTIONS
from scripts.bench import Row

# By default XLA gives up its graphs under a profiler, which would time another engine than the one that users run.
GPU_OPTIONS["xla_enable_command_buffers_during_profiling"] = True
GAP = 10e3  # nanoseconds; a longer pause between kernels is the host's doing


class Launch(NamedTuple):
    start: float  # nanoseconds
    end: float
    kernel: str


@contextmanager
def _paused(engine: Engine) -> Iterator[None]:
    """Holds the engine between steps, since the profiler must not start or stop under a running CUDA graph."""
    meeting = threading.Barrier(2, timeout=60)

    def wait() -> None:
        jax.block_until_ready(engine._loop.runner.cache)
        meeting.wait()
        meeting.wait()

    engine._loop.call(wait)
    meeting.wait()
    try:
        yield
    finally:
        meeting.wait()


def _record(call: Callable[[], Any], pause: Callable[[], AbstractContextManager[None]] = nullcontext) -> list[Launch]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    options.enable_hlo_proto = False  # a whole engine's programs would pass the 2 GB that a profile can hold
    with tempfile.TemporaryDirectory() as folder:
        with pause():
            jax.profiler.start_trace(folder, profiler_options=options)
        jax.block_until_ready(call())
        with pause():
            jax.profiler.stop_trace()
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    lines = [line for plane in data.planes if plane.name == "/device:GPU:0" for line in plane.lines]
    events = [event for line in lines if line.name.startswith("Stream") for event in line.events]
    if not events:
        raise RuntimeError("The profiler saw no kernels: it needs an NVIDIA GPU, and a CUPTI as new as jax wants.")
    return sorted(Launch(event.start_ns, event.start_ns + event.duration_ns, event.name) for event in events)


def _by_kernel(launches: list[Launch], steps: float = 1) -> tuple[float, list[Row]]:
    """The fraction of the time in which the GPU has work, and a row for each kernel, the slowest first.

    A kernel that overlaps the one before it is charged only from that one's end.
    """
    counts, spent = Counter[str](), Counter[str]()
    clock, idle = launches[0].start, 0.0
    for start, end, kernel in launches:
        name = re.sub(r"[_.]\d+$", "", kernel)
        idle += start - clock if start - clock > GAP else 0
        counts[name] += 1
        spent[name] += int(max(end - max(start, clock), 0))
        clock = max(clock, end)
    rows = [
        {"Kernel": name[:60], "Launches": counts[name] / steps, "ms": nanoseconds / steps / 1e6}
        for name, nanoseconds in spent.most_common()
    ]
    return 1 - idle / (clock - launches[0].start), rows


def profile_steps(engine: Engine, seconds: float) -> tuple[float, list[Row]]:
    """As `_by_kernel`, for one step of a busy engine."""
    launches = _record(lambda: time.sleep(seconds), lambda: _paused(engine))
    launches = launches[len(launches) // 5 : -len(launches) // 10]  # the engine was paused at both ends
    layers = engine.config.layer_types.count("linear_attention")
    steps = sum(each.kernel.startswith(("delta_decode", "recurrence_decode")) for each in launches) / layers
    return _by_kernel(launches, steps or 1)


def profile_call(call: Callable[[], Any]) -> list[Row]:
    return _by_kernel(_record(call))[1]
