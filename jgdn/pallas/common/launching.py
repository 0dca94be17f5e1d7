"""Launches kernels, on Hopper with programmatic dependent launch: each starts while the one before it is ending.

Its launch then costs no time, and it can load weights while memory would be idle. Until it has awaited its inputs it
must write nothing, and rely on nothing that its own program computes.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jgdn.jax_internals import allow_narrow_stores
from jgdn.pallas.cards import is_portable
from jgdn.pallas.common.mosaic import inline, plgpu


def await_inputs() -> None:
    """Waits until all earlier kernels have ended: `griddepcontrol.wait`."""
    if not is_portable():
        plgpu.griddepcontrol_wait()


def let_next_start() -> None:
    """The next kernel starts once every block of this one has said so, or has ended."""
    if not is_portable():
        plgpu.griddepcontrol_launch_dependents()


def kernel(
    body: Callable[..., None], *, brief: bool = False, starts_early: bool = False, **options: Any
) -> Callable[..., Any]:
    """`plgpu.kernel` for all of jgdn's kernels. It awaits its inputs and then lets the next kernel start.

    A `brief` one leaves memory nearly idle, so it lets the next start before it waits. A body that `starts_early`
    awaits its inputs itself and, unless it is brief, says when the next may start.
    """

    def wrapped(*refs: Any, **scratch: Any) -> None:
        inline(lambda context: allow_narrow_stores(context), lambda: None)()
        if brief:
            let_next_start()
        if not starts_early:
            await_inputs()
            if not brief:
                let_next_start()
        body(*refs, **scratch)

    return plgpu.kernel(wrapped, **options)


def compiler_params(**options: Any) -> Any:
    """Lane semantics take each layout as written, which spares start-up the layout solver."""
    return plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane, approx_math=True, **options)


def explicit_params() -> Any:
    """`plgpu.commit_smem()` is then the only barrier between a warpgroup's threads."""
    return compiler_params(unsafe_no_auto_barriers=True, reduction_scratch_bytes=0)


def launch(
    name: str,
    body: Callable[..., None],
    grid: dict[str, int],
    out_type: Any,
    scratch: Sequence[Any] = (),
    *,
    brief: bool = False,
    starts_early: bool = False,
) -> Callable[..., Any]:
    """A kernel of one warpgroup a block."""
    call = kernel(
        body,
        brief=brief,
        starts_early=starts_early,
        out_type=[out_type],
        scratch_types=scratch,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        kernel_name=name,
        compiler_params=explicit_params(),
    )
    return lambda *operands: call(*operands)[0]
