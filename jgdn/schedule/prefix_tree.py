"""Finds the stored token sequences that a prompt starts with, in time that depends on the prompt alone."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from jgdn.common.sizes import BLOCK

T = TypeVar("T")
_TOKEN = np.dtype(np.int32).itemsize
_EDGE = BLOCK * _TOKEN


@dataclass(eq=False)
class _Node(Generic[T]):
    parent: "_Node[T] | None" = None
    edge: Hashable = None
    children: "dict[Hashable, _Node[T]]" = field(default_factory=dict)
    ends: dict[bytes, T] = field(default_factory=dict)  # by the tokens after this node, fewer than a block


Place = tuple[_Node, bytes]


class PrefixTree(Generic[T]):
    """The first edge is a salt and one token, and each later one a block of tokens."""

    def __init__(self) -> None:
        self._root: _Node[T] = _Node()

    def along(self, salt: Hashable, tokens: np.ndarray) -> tuple[list[T], int]:
        """The values of the sequences that `tokens` starts with, shortest first; and how many tokens after the first,
        in whole blocks, it shares with any sequence."""
        found, rest, depth = [], tokens[1:].tobytes(), 0
        node = self._root.children.get((salt, int(tokens[0])))
        while node:
            edge = rest[depth * _EDGE : (depth + 1) * _EDGE]
            if node.ends:
                found += [node.ends[end] for n in range(0, len(edge) + 1, _TOKEN) if (end := edge[:n]) in node.ends]
            node = node.children.get(edge)
            depth += node is not None
        return found, depth * BLOCK

    def add(self, salt: Hashable, tokens: np.ndarray, value: T) -> Place:
        rest, node = tokens[1:].tobytes(), self._root
        whole = len(rest) // _EDGE * _EDGE
        for edge in [(salt, int(tokens[0])), *(rest[start : start + _EDGE] for start in range(0, whole, _EDGE))]:
            if edge not in node.children:
                node.children[edge] = _Node(node, edge)
            node = node.children[edge]
        node.ends[rest[whole:]] = value
        return node, rest[whole:]

    def remove(self, place: Place) -> None:
        node, end = place
        del node.ends[end]
        while node.parent and not node.ends and not node.children:
            del node.parent.children[node.edge]
            node = node.parent
