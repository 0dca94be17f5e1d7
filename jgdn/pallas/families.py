"""For an op whose kernel is put together from several: the parts of the family that is being lowered."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jgdn.pallas.cards import is_portable
from jgdn.pallas.common.instructions import Instructions
from jgdn.pallas.hopper.delta_scan import delta_scan as hopper_scan
from jgdn.pallas.hopper.instructions import HopperInstructions
from jgdn.pallas.portable.delta_chunk import delta_scan as portable_scan
from jgdn.pallas.portable.instructions import PortableInstructions


class Family(NamedTuple):
    instructions: Instructions
    delta_scan: Callable[..., Any]


def family() -> Family:
    return Family(PortableInstructions(), portable_scan) if is_portable() else Family(HopperInstructions(), hopper_scan)
