"""The `Instructions` of `common/instructions.py`, by `cp.async` and `mma`."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jgdn.pallas.common import mma
from jgdn.pallas.common.mosaic import plgpu
from jgdn.pallas.common.registers import store_transposed
from jgdn.pallas.portable.pipeline import start, wait


def _left(a: Any, transposed: bool) -> Any:
    return mma.left(a.T) if transposed else mma.as_left(a) if mma.in_registers(a) else a


class PortableInstructions:
    def publish(self) -> None:
        """Mosaic GPU has put a barrier after the store."""

    def fetch(self, source: Any, target: Any, loaded: Any) -> None:
        start([(source, target)])

    def wait(self, loaded: Any) -> None:
        wait()

    def send(self, source: Any, target: Any) -> None:
        target[...] = plgpu.load(source, layout=plgpu.Layout.SMEM_GMEM_COPY(source.shape, source.dtype, swizzle=128))

    def send_transposed(self, x: Array, staging: Any, target: Any) -> None:
        store_transposed(target, x)

    def wait_until_sent(self, *, only_read: bool) -> None:
        """`send` has stored it already."""

    def times(self, a: Any, b: Any, *, a_transposed: bool = False, b_transposed: bool = False) -> Array:
        return mma.times(_left(a, a_transposed), b, transposed=b_transposed)

    def plus(self, total: Array, a: Any, b: Any, *, a_transposed: bool = False, b_transposed: bool = False) -> Array:
        return mma.plus_matmul(total, _left(a, a_transposed), b, transposed=b_transposed)

    def merged(self, z: Array, corners: Callable[[], Array], gram: Any, inverse: Any) -> Array:
        inverse[...] = z
        masked = corners() * self.times(z, gram).astype(z.dtype)
        return mma.plus_matmul(z.astype(jnp.float32), mma.as_left(masked), inverse).astype(z.dtype)
