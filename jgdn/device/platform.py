"""Starts JAX with the settings that an engine needs, and says how much of each device's memory the engine may use."""

import logging
import math
import os
from dataclasses import dataclass
from typing import Any

import jax

from jgdn.common import machine
from jgdn.common.sizes import GIB
from jgdn.errors import FORKED, EngineError
from jgdn.jax_internals import backends_are_initialized

log = logging.getLogger("jgdn")

MOST_OF_A_CARD = 0.95  # the driver and the kernels' code need the rest
_CONTEXT_BYTES = GIB  # an idle card shows up to this much in use, for the driver and this process's own context
_FRACTION = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


@dataclass(frozen=True)
class Platform:
    process: int  # the one that JAX's threads live in
    fraction: float  # of each GPU's memory, which JAX's allocator may take

    def available(self, devices: list[Any], utilization: float) -> tuple[int, bool]:
        """The bytes that the engine may use on each device, and whether a higher `utilization` could give more."""
        if devices[0].platform == "cpu":
            return int(machine.available_host_memory() * utilization) // len(devices), True
        budgets, free = [], 1.0
        for device in devices:
            stats = device.memory_stats()
            card, in_use = stats["bytes_limit"] / self.fraction, stats["bytes_in_use"]
            free = min(free, _free_fraction(device.local_hardware_id, own=stats.get("pool_bytes", in_use)))
            budgets.append(min(card * utilization, min(stats["bytes_limit"], card * free) - in_use))
        if free < utilization:
            log.warning("Other programs hold part of the GPU, which leaves the engine %.1f GiB.", min(budgets) / GIB)
        # Rounded, so that each start gets the same shapes and finds its programs stored.
        return max(0, int(min(budgets))) >> 26 << 26, free >= MOST_OF_A_CARD


_started: Platform | None = None


def _free_fraction(ordinal: int, own: int = 0) -> float:
    """How much of a GPU JAX's allocator can have, counting the `own` bytes that it holds already."""
    free, total = machine.gpu_memory(ordinal) or (1, 1)
    others = total - free - own - _CONTEXT_BYTES
    return max(0.01, math.floor(100 * (MOST_OF_A_CARD - others / total)) / 100) if others > 0 else 1.0


def start_jax(utilization: float, devices: int = 1, host_gib: float = 0) -> Platform:
    """JAX reads these settings once, as it starts. If it has started already, or the user has set one, that holds. The
    process's environment is left as it was."""
    global _started
    if _started is None:
        # XLA walks all of a program's kernels before it replays their graph. This has it do so on a thread of its own.
        settings = {
            "PJRT_GPU_ENABLE_ASYNC_DISPATCH": "1",
            "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB": f"{math.ceil(host_gib) + 64}",
        }
        if not backends_are_initialized() and not any(name in os.environ for name in _FRACTION):
            gpus = 0 if jax.config.values["jax_platforms"] == "cpu" else devices
            settings[_FRACTION[1]] = str(min([utilization, *map(_free_fraction, range(gpus))]))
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
