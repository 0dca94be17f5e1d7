"""Who holds which state slot and KV page: running requests, and the prefix cache in whatever they leave.

Steps and transfers run on the device in the order planned, so anything given back here can be handed out at once, even
while a step in flight still uses it.
"""

import numpy as np

from jgdn.common.transfers import Transfer


class Pool:
    def __init__(self, slots: int, pages: int) -> None:
        self.free_slots = list(range(slots))[::-1]
        self.free_pages = list(range(pages))[::-1]
        self.pages = pages
        self.pages_in_use = 0  # by requests; the others are free or can be taken from the prefix cache
        self.transfers: list[Transfer] = []  # not sent to the device yet
        self._requests = np.zeros(pages, np.int32)  # how many of each hold a page
        self._snapshots = np.zeros(pages, np.int32)

    def take_transfers(self) -> list[Transfer]:
        transfers, self.transfers = self.transfers, []
        return transfers

    def fresh(self, count: int) -> np.ndarray:
        """Free pages, to `acquire` or to `keep`."""
        return np.array([self.free_pages.pop() for _ in range(count)], np.int32)

    def unused(self, pages: np.ndarray) -> int:
        """How many of them no request holds."""
        return int(np.count_nonzero(self._requests[pages] == 0))

    def acquire(self, pages: np.ndarray) -> np.ndarray:
        """Counts a request as holding these pages."""
        self.pages_in_use += self.unused(pages)
        self._requests[pages] += 1
        return pages

    def give_back(self, pages: np.ndarray) -> None:
        self._requests[pages] -= 1
        self.pages_in_use -= self.unused(pages)
        self._free(pages)

    def keep(self, pages: np.ndarray) -> np.ndarray:
        """Counts a snapshot as holding these pages."""
        self._snapshots[pages] += 1
        return pages

    def release(self, pages: np.ndarray) -> None:
        self._snapshots[pages] -= 1
        self._free(pages)

    def _free(self, pages: np.ndarray) -> None:
        self.free_pages += pages[(self._requests[pages] == 0) & (self._snapshots[pages] == 0)].tolist()
