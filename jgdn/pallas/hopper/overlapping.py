"""Lets a kernel start while the one before it is ending, by CUDA's programmatic dependent launch.

Its launch then costs no time, and it can fetch weights while memory would be idle. Until it has awaited its inputs it
must write nothing, and rely on nothing that its own program computes.
It takes jax 0.12: an earlier one wraps each kernel in a CUDA graph of its own, so there all are launched as usual.
"""

from collections.abc import Callable
from typing import Any

import jax

from jgdn.pallas.cards import is_portable
from jgdn.pallas.hopper.mosaic import plgpu


def await_inputs() -> None:
    """Until all earlier kernels have ended. Then the next may start, so no more than two run at once."""
    if jax.__version_info__ >= (0, 12) and not is_portable():
        plgpu.griddepcontrol_wait()
        plgpu.griddepcontrol_launch_dependents()


def kernel(body: Callable[..., None], *, starts_early: bool = False, **options: Any) -> Callable[..., Any]:
    """`plgpu.kernel`. A body that `starts_early` calls `await_inputs` itself."""

    def after_inputs(*refs: Any, **scratch: Any) -> None:
        await_inputs()
        body(*refs, **scratch)

    return plgpu.kernel(body if starts_early else after_inputs, **options)
