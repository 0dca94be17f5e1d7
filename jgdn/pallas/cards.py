"""The card that kernels are chosen for, and how a portable kernel learns of it."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractDevice, AbstractMesh


class Card(NamedTuple):
    capability: str
    processors: int  # streaming SMs
    only_portable: bool = False  # even on Hopper


H100 = Card("9.0", 132)
SHARED_BYTES = 99 * 1024  # the least shared memory that any card gives a block


@dataclass(frozen=True, slots=True)
class _Ampere(AbstractDevice):
    compute_capability: str = "8.0"  # Mosaic GPU chooses its instructions by this


def lowering(processors: int | None) -> AbstractContextManager[Any]:
    """Within this, in this thread, a kernel is lowered for one device: as for Hopper, or with a number of `processors`
    as for Ampere. Every later card runs Ampere's instructions, so all get the same code and any one can test it."""
    device = None if processors is None else _Ampere("portable", processors, "gpu")
    return jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device))


def is_portable() -> bool:
    """Whether the kernel that is being traced must run on every card."""
    return isinstance(jax.sharding.get_abstract_mesh().abstract_device, _Ampere)


def processors() -> int:
    device = jax.sharding.get_abstract_mesh().abstract_device
    assert isinstance(device, _Ampere) and device.num_cores, "A portable kernel is traced within `lowering`"
    return device.num_cores
