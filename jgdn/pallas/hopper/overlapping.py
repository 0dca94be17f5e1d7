"""Lets a kernel start while those before it are ending, by CUDA's programmatic dependent launch.

Its launch then costs no time, and it can fetch weights while memory would be idle. Until it has awaited its inputs it
must write nothing, and rely on nothing that its own program computes.
"""

from collections.abc import Callable
from typing import Any

from jgdn.jax_internals import allow_narrow_stores
from jgdn.pallas.cards import is_portable
from jgdn.pallas.hopper.mosaic import inline, plgpu


def await_inputs() -> None:
    """Until all earlier kernels have ended."""
    if not is_portable():
        plgpu.griddepcontrol_wait()


def let_next_start() -> None:
    """The next kernel starts once every block of this one has said so, or has ended."""
    if not is_portable():
        plgpu.griddepcontrol_launch_dependents()


def kernel(
    body: Callable[..., None], *, brief: bool = False, starts_early: bool = False, **options: Any
) -> Callable[..., Any]:
    """`plgpu.kernel`, which awaits its inputs and then lets the next kernel start.

    A `brief` one leaves memory nearly idle, so it lets the next start before it waits. A body that `starts_early`
    awaits its inputs itself and, unless it is brief, says when the next may start.
    """

    def overlapped(*refs: Any, **scratch: Any) -> None:
        inline(lambda context: allow_narrow_stores(context), lambda: None)()
        if brief:
            let_next_start()
        if not starts_early:
            await_inputs()
            if not brief:
                let_next_start()
        body(*refs, **scratch)

    return plgpu.kernel(overlapped, **options)
