"""The `Instructions` of `common/instructions.py`, by TMA and `wgmma`."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.hopper.wgmma import plus_matmul, times


class HopperInstructions:
    def publish(self) -> None:
        plgpu.commit_smem()

    def fetch(self, source: Any, target: Any, loaded: Any) -> None:
        plgpu.copy_gmem_to_smem(source, target, loaded)

    def wait(self, loaded: Any) -> None:
        plgpu.barrier_wait(loaded)

    def send(self, source: Any, target: Any) -> None:
        plgpu.copy_smem_to_gmem(source, target)

    def send_transposed(self, x: Array, staging: Any, target: Any) -> None:
        staging.transpose((1, 0))[...] = x.astype(staging.dtype)
        self.publish()
        self.send(staging, target)

    def wait_until_sent(self, *, only_read: bool) -> None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=only_read)

    def times(self, a: Any, b: Any, *, a_transposed: bool = False, b_transposed: bool = False) -> Array:
        return times(a.transpose((1, 0)) if a_transposed else a, b.transpose((1, 0)) if b_transposed else b)

    def plus(self, total: Array, a: Any, b: Any, *, a_transposed: bool = False, b_transposed: bool = False) -> Array:
        return plus_matmul(total, a.T if a_transposed else a, b.T if b_transposed else b)

    def merged(self, z: Array, corners: Callable[[], Array], gram: Any, inverse: Any) -> Array:
        def multiply(left: Any, merged: Any) -> Array:
            plgpu.wgmma(left, z, gram)
            inverse[...] = z
            self.publish()
            masked = corners() * left[...]
            merged[...] = z
            plgpu.wgmma(merged, masked, inverse)
            return merged[...]

        return pl.run_scoped(multiply, *[plgpu.ACC(z.shape, jnp.float16)] * 2)
