"""A warp-specialised block: its last warpgroup, the producer, fills a ring of stages that the others use up."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import lax

from jgdn.pallas.common import launching
from jgdn.pallas.common.groups import Ref
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import TILE

CONSUMERS = 2


class Ring(NamedTuple):
    """A step is the number of stages that the block has filled before."""

    buffers: Any  # in shared memory, each with a leading axis of stages
    full: Ref
    free: Ref

    @classmethod
    def of(cls, buffers: list[Any], arrivals: int) -> "Ring":
        """Its scratch types, if so many copies or other arrivals fill a stage."""
        stages = buffers[0].shape[0]
        return cls(buffers, *(plgpu.Barrier(num_arrivals=n, num_barriers=stages) for n in (arrivals, CONSUMERS)))

    @property
    def stages(self) -> int:
        return self.buffers[0].shape[0]

    def stage(self, step: Any) -> list[Ref]:
        return [buffer.at[lax.rem(step, self.stages)] for buffer in self.buffers]

    def filled(self, step: Any) -> Ref:
        return self.full.at[lax.rem(step, self.stages)]

    def claim(self, step: jax.Array) -> None:
        """For the producer: waits until the step's stage may be overwritten."""
        pl.when(step >= self.stages)(lambda: plgpu.barrier_wait(self.free.at[lax.rem(step, self.stages)]))

    def drain(self, steps: Any) -> None:
        """For the producer at its end, which must leave no arrival unawaited."""
        pl.loop(0, lax.min(steps, self.stages))(lambda stage: plgpu.barrier_wait(self.free.at[stage]))

    def take(self, step: jax.Array) -> list[Ref]:
        plgpu.barrier_wait(self.filled(step))
        return self.stage(step)

    def release(self, step: jax.Array) -> None:
        plgpu.barrier_arrive(self.free.at[lax.rem(step, self.stages)])


def own_rows() -> Any:
    """A consumer's, of a tile's tokens."""
    return pl.ds(lax.axis_index("warpgroup") * TILE, TILE)


def specialise(producer: Callable[[], None], consumer: Callable[[], None]) -> None:
    """The consumers take most of the registers, and await the kernel's inputs. The producer does that itself."""

    def produce() -> None:
        plgpu.set_max_registers(40, action="decrease")
        producer()

    def consume() -> None:
        plgpu.set_max_registers(232, action="increase")
        launching.await_inputs()
        consumer()
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    lax.cond(lax.axis_index("warpgroup") < CONSUMERS, consume, produce)


def launch(name: str, body: Callable[..., None], grid: dict[str, int], out_type: Any, *scratch: Any) -> Any:
    call = launching.kernel(
        body,
        starts_early=True,
        out_type=[out_type],
        scratch_types=scratch,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        num_threads=CONSUMERS + 1,
        thread_name="warpgroup",
        kernel_name=name,
        compiler_params=launching.explicit_params(),
    )
    return lambda *operands: call(*operands)[0]
