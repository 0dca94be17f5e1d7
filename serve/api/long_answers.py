"""Holds and encodes long responses in pieces, since every thread waits while one copies many megabytes."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from serve.api.protocol import Json, in_ascii, to_json

MANY_TOKENS = 1000  # more than this, worked through at once, would hold up every stream
WRITE_BYTES = 2**20
_ENTRIES = 256  # of a list, encoded together


class PackedList:
    """A list that grows with a reply, held as compressed JSON. As Python's objects it would take twenty times more."""

    def __init__(self) -> None:
        self._blocks: list[bytes] = []
        self._tail = bytearray()

    def extend(self, values: Sequence[Any]) -> int:
        """Returns the size of their JSON."""
        size = 0
        for start in range(0, len(values), _ENTRIES):
            data = (b"," if self._blocks or self._tail else b"") + to_json(values[start : start + _ENTRIES])[1:-1]
            self._tail += data
            size += len(data)
            if len(self._tail) >= 2**14:
                self._blocks.append(zlib.compress(self._tail, 1))
                self._tail.clear()
        return size

    def parts(self) -> Iterator[bytes]:
        yield b"["
        yield from map(zlib.decompress, self._blocks)
        yield bytes(self._tail) + b"]"


def json_parts(value: Any, name: str = "") -> Iterator[bytes]:
    """`to_json(value)`, a little at a time. An answer grows with its `choices`, and with lists of an entry a token.

    An iterator stands for a string, of which it gives the pieces.
    """
    if isinstance(value, dict) and value:
        for position, (key, field) in enumerate(value.items()):
            yield (b"," if position else b"{") + to_json(key) + b":"
            yield from json_parts(field, key)
        yield b"}"
    elif isinstance(value, list) and value and name == "choices":
        for position, choice in enumerate(value):
            yield b"," if position else b"["
            yield from json_parts(choice)
        yield b"]"
    elif isinstance(value, list) and value:
        for start in range(0, len(value), _ENTRIES):
            yield (b"," if start else b"[") + to_json(value[start : start + _ENTRIES])[1:-1]
        yield b"]"
    elif isinstance(value, PackedList):
        yield from value.parts()
    elif isinstance(value, Iterator):
        yield b'"'
        yield from (to_json(piece)[1:-1] for piece in value)
        yield b'"'
    else:
        yield to_json(value)


def frame_parts(events: Iterable[Json]) -> Iterator[bytes]:
    """`frame(events)`, a little at a time."""
    for event in events:
        yield b"data: "
        yield from map(in_ascii, json_parts(event))
        yield b"\n\n"


def writes_of(parts: Iterable[bytes]) -> list[bytes]:
    """The parts, joined until each write has `WRITE_BYTES`. The last has the rest, which may be nothing."""
    writes, waiting, size = [], [], 0
    for part in parts:
        waiting.append(part)
        if (size := size + len(part)) >= WRITE_BYTES:
            writes.append(b"".join(waiting))
            waiting, size = [], 0
    return [*writes, b"".join(waiting)]
