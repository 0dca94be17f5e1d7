"""Where the device's time goes, from JAX's profiler."""

import re
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import jax

from jgdn.engine.engine import Engine
from jgdn.pallas.xla import GPU_OPTIONS
from scripts.bench import Row

# By default XLA gives up its graphs under a profiler, which would time another engine than the one that users run.
GPU_OPTIONS["xla_enable_command_buffers_during_profiling"] = True
GAP = 10e3  # nanoseconds; a longer pause between kernels is the host's doing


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


def profile(engine: Engine, seconds: float) -> tuple[float, list[Row]]:
    """The fraction of the time in which a busy engine's GPU has work, and a row for each kernel, the slowest first.

    A kernel that overlaps the one before it is charged only from that one's end.
    """
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with _paused(engine):
            jax.profiler.start_trace(folder, profiler_options=options)
        time.sleep(seconds)
        with _paused(engine):
            jax.profiler.stop_trace()
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    lines = [line for plane in data.planes if plane.name == "/device:GPU:0" for line in plane.lines]
    events = sorted(
        (event.start_ns, event.start_ns + event.duration_ns, re.sub(r"[_.]\d+$", "", event.name))
        for line in lines
        if line.name.startswith("Stream")
        for event in line.events
    )
    if not events:
        raise RuntimeError("The profiler saw no kernels: it needs an NVIDIA GPU, and a CUPTI as new as jax wants.")
    events = events[len(events) // 5 : -len(events) // 10]  # the engine was paused at both ends
    launches, spent = Counter(name for *_, name in events), Counter[str]()
    clock, idle = events[0][0], 0.0
    for start, end, name in events:
        idle += start - clock if start - clock > GAP else 0
        spent[name] += max(end - max(start, clock), 0)
        clock = max(clock, end)
    layers = engine.config.layer_types.count("linear_attention")
    steps = sum(count for name, count in launches.items() if "delta_decode" in name) / layers or 1
    rows = [
        {"Kernel": name[:60], "Launches a step": launches[name] / steps, "ms a step": nanoseconds / steps / 1e6}
        for name, nanoseconds in spent.most_common()
    ]
    return 1 - idle / (clock - events[0][0]), rows
