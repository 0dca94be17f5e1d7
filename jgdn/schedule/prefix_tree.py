"""Finds the stored token sequences that a prompt starts with: a radix tree, whose edges are compared as bytes."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

T = TypeVar("T")
_TOKEN = np.dtype(np.int32).itemsize


@dataclass(eq=False)
class Node(Generic[T]):
    """Where a sequence ends, or where several part."""

    parent: "Node[T] | None" = None
    key: Hashable = None  # among its parent's children: its edge's first token, or under the root a salt
    edge: bytes = b""  # the tokens since its parent
    children: "dict[Hashable, Node[T]]" = field(default_factory=dict)
    value: T | None = None

    def adopt(self, child: "Node[T]", edge: bytes) -> "Node[T]":
        child.parent, child.key, child.edge = self, edge[:_TOKEN], edge
        self.children[child.key] = child
        return child


class PrefixTree(Generic[T]):
    """Sequences with different salts share nothing."""

    def __init__(self) -> None:
        self._root: Node[T] = Node()

    def along(self, salt: Hashable, tokens: np.ndarray) -> tuple[list[T], int]:
        """The values of the sequences that `tokens` starts with, shortest first; and how many tokens it shares with
        any sequence."""
        if salt not in self._root.children:
            return [], 0
        path, rest = _descend(self._root.children[salt], tokens)
        following = path[-1].children.get(rest[:_TOKEN])
        shared = len(tokens) - (len(rest) - (_common(following.edge, rest) if following else 0)) // _TOKEN
        return [node.value for node in path if node.value is not None], shared

    def add(self, salt: Hashable, tokens: np.ndarray, value: T) -> Node[T]:
        (*_, node), rest = _descend(self._root.children.setdefault(salt, Node(self._root, salt)), tokens)
        if following := node.children.get(rest[:_TOKEN]):
            cut = _common(following.edge, rest)
            node, rest = node.adopt(Node(), rest[:cut]), rest[cut:]
            node.adopt(following, following.edge[cut:])
        node = node.adopt(Node(), rest) if rest else node
        node.value = value
        return node

    def remove(self, node: Node[T]) -> None:
        node.value = None
        while node.parent and node.value is None and not node.children:
            del node.parent.children[node.key]
            node = node.parent
        if node.parent and node.edge and node.value is None and len(node.children) == 1:
            (only,) = node.children.values()
            node.parent.adopt(only, node.edge + only.edge)


def _descend(node: Node[T], tokens: np.ndarray) -> tuple[list[Node[T]], bytes]:
    """The nodes from this one down whose whole edges the tokens follow, and the tokens after the last."""
    data, path, read = tokens.tobytes(), [node], 0
    while (child := path[-1].children.get(data[read : read + _TOKEN])) and data.startswith(child.edge, read):
        path.append(child)
        read += len(child.edge)
    return path, data[read:]


def _common(first: bytes, second: bytes) -> int:
    """The size of the tokens that both start with."""
    count = min(len(first), len(second)) // _TOKEN
    differ = np.frombuffer(first, np.int32, count) != np.frombuffer(second, np.int32, count)
    return _TOKEN * (int(differ.argmax()) if differ.any() else count)
