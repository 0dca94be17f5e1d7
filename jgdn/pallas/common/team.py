"""Shares a block's work among its warpgroups, in phases. A block of one warpgroup does all of it, in the same order."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from jax import lax

from jgdn.pallas.common.mma import synchronise
from jgdn.pallas.common.mosaic import pl, plgpu

# Work in three parts, with a `yield` between them: its loads from global memory, what comes before the barrier, and
# what comes after it. The compiler lets no load pass a store, so all of a phase's loads are asked for first.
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
            def advance() -> None:
                for task in tasks:
                    next(task, None)

            advance()
            advance()
            self.synchronise(publish)
            advance()

        for warpgroup in range(self.size):
            self.on(warpgroup, partial(run, [task for share in shares[warpgroup :: self.size] for task in share]))
