"""Starts JAX with the settings that an engine needs, and leaves the process's environment as it was."""

import math
import os
from dataclasses import dataclass

import jax

from jgdn.errors import FORKED, EngineError
from jgdn.jax_internals import backends_are_initialized

_FRACTION = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


@dataclass(frozen=True)
class Platform:
    process: int  # the one that JAX's threads live in
    fraction: float  # of each GPU's memory, which JAX has taken


_started: Platform | None = None


def start_jax(share: float, host_gib: float = 0) -> Platform:
    """JAX reads these settings once, as it starts. If it has started already, or the user has set one, that stands."""
    global _started
    if _started is None:
        # XLA walks all of a program's kernels before it replays their graph. This has it do so on a thread of its own.
        settings = {
            "PJRT_GPU_ENABLE_ASYNC_DISPATCH": "1",
            "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB": f"{math.ceil(host_gib) + 64}",
        }
        if not backends_are_initialized() and not any(name in os.environ for name in _FRACTION):
            settings[_FRACTION[1]] = str(share)
        added = {name: value for name, value in settings.items() if name not in os.environ}
        os.environ.update(added)
        try:
            jax.local_devices()
            fraction = next((os.environ[name] for name in _FRACTION if name in os.environ), 0.75)
        finally:
            for name in added:
                del os.environ[name]
        _started = Platform(os.getpid(), float(fraction))
    if _started.process != os.getpid():
        raise EngineError(FORKED)
    return _started
