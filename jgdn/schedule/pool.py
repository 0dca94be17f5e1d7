"""Who holds which state slot and KV page: running requests, and the prefix cache in whatever they leave.

A hybrid model can resume only where it kept a recurrent state, so the prefix cache is a short list of checkpoints, each
a state slot with the pages below it. Steps run on the device in the order planned, so anything given back here can be
handed out at once, even while a step in flight still uses it.
"""

from dataclasses import dataclass

import numpy as np

from jgdn.pallas.sizes import pages_for


@dataclass(eq=False)
class Prefix:
    tokens: np.ndarray  # one more than the state has read: the MTP layer's last entry depends on the next token
    slot: int
    pages: np.ndarray  # the last may be part full, and its first owner may still write to the rest of it
    pinned: bool = False  # the step being planned reads it

    @property
    def position(self) -> int:
        return len(self.tokens) - 1


class Pool:
    def __init__(self, slots: int, pages: int) -> None:
        self.free_slots = list(range(slots))[::-1]
        self.free_pages = list(range(pages))[::-1]
        self.prefixes: list[Prefix] = []  # least recently used first
        self.pages = pages
        self.pages_in_use = 0  # by requests; the others are free or can be taken from the prefix cache
        self._requests = np.zeros(pages, np.int32)  # how many of each hold a page
        self._prefixes = np.zeros(pages, np.int32)

    def take_slot(self) -> int | None:
        return self.free_slots.pop() if self.free_slots or self._evict() else None

    def take_pages(self, count: int) -> np.ndarray | None:
        if count > self.pages - self.pages_in_use:
            return None
        while len(self.free_pages) < count:
            if not self._evict():
                return None
        return self.share(np.array([self.free_pages.pop() for _ in range(count)], np.int32))

    def share(self, pages: np.ndarray) -> np.ndarray:
        self.pages_in_use += self.unused(pages)
        self._requests[pages] += 1
        return pages

    def unused(self, pages: np.ndarray) -> int:
        """How many of them no request holds."""
        return int(np.count_nonzero(self._requests[pages] == 0))

    def give_back(self, pages: np.ndarray) -> None:
        self._requests[pages] -= 1
        self.pages_in_use -= self.unused(pages)
        self._free(pages)

    def remember(self, tokens: np.ndarray, slot: int, pages: np.ndarray) -> None:
        """Keep the state in `slot`, which has read all of `tokens` but the last."""
        if any(np.array_equal(prefix.tokens, tokens) for prefix in self.prefixes):
            self.free_slots.append(slot)
            return
        prefix = Prefix(tokens, slot, pages[: pages_for(len(tokens) - 1)])
        self._prefixes[prefix.pages] += 1
        self.prefixes.append(prefix)

    def match(self, tokens: np.ndarray) -> tuple[Prefix | None, int]:
        """The longest checkpoint that `tokens` extends, and the most tokens that it shares with any."""
        best, shared = None, 0
        for prefix in self.prefixes:
            common = min(len(tokens), len(prefix.tokens))
            differs = tokens[:common] != prefix.tokens[:common]
            first = int(differs.argmax())
            common = first if differs[first] else common
            shared = max(shared, common)
            if common == len(prefix.tokens) and (best is None or prefix.position > best.position):
                best = prefix
        return best, shared

    def pin(self, prefix: Prefix) -> None:
        prefix.pinned = True
        self.prefixes.remove(prefix)
        self.prefixes.append(prefix)

    def unpin(self) -> None:
        for prefix in self.prefixes:
            prefix.pinned = False

    def _evict(self) -> bool:
        prefix = next((prefix for prefix in self.prefixes if not prefix.pinned), None)
        if prefix is None:
            return False
        self.prefixes.remove(prefix)
        self.free_slots.append(prefix.slot)
        self._prefixes[prefix.pages] -= 1
        self._free(prefix.pages)
        return True

    def _free(self, pages: np.ndarray) -> None:
        self.free_pages += pages[(self._requests[pages] == 0) & (self._prefixes[pages] == 0)].tolist()
