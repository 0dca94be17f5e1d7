"""Lets a kernel start while those before it are ending, by CUDA's programmatic dependent launch.

Its launch then costs no time, and it can fetch weights while memory would be idle. Until it has awaited its inputs it
must write nothing, and rely on nothing that its own program computes.
It takes jax 0.12: an earlier one wraps each kernel in a CUDA graph of its own, so there all are launched as usual.
"""

from collections.abc import Callable
from typing import Any

import jax

from jgdn.pallas.cards import is_portable
from jgdn.pallas.hopper.mosaic import plgpu


def _overlaps() -> bool:
    return jax.__version_info__ >= (0, 12) and not is_portable()


def await_inputs() -> None:
    """Until all earlier kernels have ended."""
    if _overlaps():
        plgpu.griddepcontrol_wait()


def let_next_start() -> None:
    """The next kernel starts once every block of this one has said so, or has ended."""
    if _overlaps():
        plgpu.griddepcontrol_launch_dependents()


def kernel(
    body: Callable[..., None], *, brief: bool = False, starts_early: bool = False, **options: Any
) -> Callable[..., Any]:
    """`plgpu.kernel`, which awaits its inputs and then lets the next kernel start.

    A `brief` one leaves memory nearly idle, so it lets the next start before it waits. A body that `starts_early`
    awaits its inputs itself and, unless it is brief, says when the next may start.
    """

    def overlapped(*refs: Any, **scratch: Any) -> None:
        if brief:
            let_next_start()
        if not starts_early:
            await_inputs()
            if not brief:
                let_next_start()
        body(*refs, **scratch)

    return plgpu.kernel(overlapped, **options)
