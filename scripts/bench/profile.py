"""Where the device's time goes, from JAX's profiler."""

import re
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import jax

from jgdn.device.compiler import GPU_OPTIONS
from jgdn.engine.engine import Engine

# By default XLA gives up its graphs under a profiler, which would time another engine than the one that users run.
GPU_OPTIONS["xla_enable_command_buffers_during_profiling"] = True


@dataclass(frozen=True)
class Profile:
    busy: float  # the share of the time in which the device had work: gaps between launches in a graph aside
    in_kernels: float  # the share in which a kernel was running
    kernels: dict[str, tuple[float, float]]  # by name, launches and seconds a step

    def __str__(self) -> str:
        lines = [
            f"    {name[:60]:<60}{n:>8.1f} ×{s / n * 1e6:>9.1f} µs{s * 1e3:>9.3f} ms"
            for name, (n, s) in self.kernels.items()
        ]
        return "\n".join([f"    busy {self.busy:.1%}, in kernels {self.in_kernels:.1%}", *lines[:28]])


GAP = 10e3  # nanoseconds; a longer pause than this is the host's doing


@contextmanager
def _paused(engine: Engine) -> Iterator[None]:
    """The profiler must not start or stop under a running CUDA graph."""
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


def profile(engine: Engine, seconds: float, once_a_step: str = "delta_decode") -> Profile:
    """Watches a busy engine. A kernel that overlaps the one before it is charged only from that one's end."""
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
    launches: dict[str, int] = defaultdict(int)
    spent: dict[str, float] = defaultdict(float)
    clock, idle = events[0][0], 0.0
    for start, end, name in events:
        idle += start - clock if start - clock > GAP else 0
        launches[name] += 1
        spent[name] += max(end - max(start, clock), 0)
        clock = max(clock, end)
    span = clock - events[0][0]
    steps = sum(n for name, n in launches.items() if once_a_step in name) / engine.config.layer_types.count(
        "linear_attention"
    )
    steps = steps or 1
    by_time = sorted(spent, key=lambda name: -spent[name])
    kernels = {name: (launches[name] / steps, spent[name] / steps / 1e9) for name in by_time}
    return Profile(1 - idle / span, sum(spent.values()) / span, kernels)
