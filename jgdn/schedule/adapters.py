"""Which LoRA adapters are on the device. No jax here."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from jgdn.common.transfers import Transfer, UseAdapter, WriteAdapter


@dataclass(frozen=True, eq=False)
class LoadedAdapter:
    """An adapter in the host's memory."""

    path: str
    factors: Any = field(repr=False)
    number: int = field(default_factory=itertools.count(1).__next__)  # never given again, as a name may be


Used = Iterable[LoadedAdapter | None]  # by the running requests


class Residents:
    """An adapter comes to the device with its first request, in place of the one that has been unused for longest."""

    def __init__(self, slots: Sequence[range]) -> None:
        self._free, self._count = list(slots), len(slots)
        self._columns: dict[LoadedAdapter, range] = {}  # the least recently used first

    def has_room(self, adapter: LoadedAdapter | None, used: Used) -> bool:
        return adapter is None or len({adapter, *used} - {None}) <= self._count

    def admit(self, slot: int, adapter: LoadedAdapter | None, used: Used) -> list[Transfer]:
        """What must be done before the first step of a request that has been given this slot."""
        if adapter is None:
            return [UseAdapter(slot, range(0))] if self._count else []
        transfers: list[Transfer] = []
        if (columns := self._columns.pop(adapter, None)) is None:
            unused = itertools.filterfalse(set(used).__contains__, self._columns)
            columns = self._free.pop() if self._free else self._columns.pop(next(unused))
            transfers.append(WriteAdapter(columns, adapter.factors))
        self._columns[adapter] = columns
        return [*transfers, UseAdapter(slot, columns)]
