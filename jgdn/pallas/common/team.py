"""Shares a block's work among its warpgroups, in phases. A block of one warpgroup does all of it, in the same order."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from jax import lax

from jgdn.pallas.common.mma import synchronise
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import fence_code

# Work in up to four parts, with a `yield` between them: its loads from global memory, what comes before the barrier,
# what comes after it, and its last stores. The compiler lets no load pass a store, so a phase takes its tasks' first
# parts together, and so on.
Task = Iterator[None]


class Team(NamedTuple):
    """Of a kernel whose `thread_name` is "warpgroup"."""

    size: int
    barrier: Any  # with an arrival for each warpgroup, if there are several

    def on(self, warpgroup: int, work: Callable[[], None]) -> None:
        pl.when(self.size == 1 or lax.axis_index("warpgroup") == warpgroup % self.size)(work)

    def synchronise(self, publish: Callable[[], None] | None = None) -> None:
        """The block's barrier. `publish` is a stronger one for a warpgroup, such as the tensor cores need."""
        if publish or self.size == 1:
            (publish or synchronise)()
        if self.size > 1:
            plgpu.barrier_arrive(self.barrier)
            plgpu.barrier_wait(self.barrier)

    def phase(self, shares: Sequence[Sequence[Task]], publish: Callable[[], None] | None = None) -> None:
        """The warpgroups take the shares in turn."""

        def run(tasks: list[Task]) -> None:
            for task in 2 * tasks:
                next(task, None)
                fence_code()  # or ptxas would use the first loads before it asks for the last, and take more registers
            self.synchronise(publish)
            for task in 2 * tasks:
                next(task, None)

        for warpgroup in range(self.size):
            self.on(warpgroup, partial(run, [task for share in shares[warpgroup :: self.size] for task in share]))
