"""An answer can be tens of megabytes. It is never one piece, since every thread waits while bytes are copied."""

from collections.abc import Iterable, Iterator
from typing import Any

from serve.api.protocol import Json, in_ascii, to_json

MANY_TOKENS = 1000  # more than this, worked through at once, would hold up every stream
WRITE_BYTES = 2**20
_ENTRIES = 256  # of a list, encoded together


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
