"""The prefix cache: snapshots of earlier prompts and replies, in the pages that running requests leave.

A hybrid model can resume only where it kept a recurrent state. A snapshot is such a state, written into pages, and the
KV pages below it. A state is as large as thousands of tokens' keys, so what is kept depends on what it is for.
"""

import itertools
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from jgdn.common.sizes import BLOCK, pages_for, round_up
from jgdn.common.transfers import PAGES_PER_COPY, FromHost, SaveState, ToHost
from jgdn.schedule.pool import Pool
from jgdn.schedule.prefix_tree import PrefixTree


class Use(Enum):
    SHARED = auto()  # several conversations have started from it, as from a system prompt
    TURN = auto()  # a conversation's latest turn
    FORK = auto()  # after a first message, or where two prompts parted: it may come to be shared
    WAYPOINT = auto()  # one in each long stretch of a history, for when that is edited or pruned
    SPARE = auto()  # a turn that a later one has superseded, or a reply that may never be sent back


_WEIGHTS = {Use.SHARED: 16, Use.TURN: 16, Use.FORK: 4, Use.WAYPOINT: 4, Use.SPARE: 1}


@dataclass(eq=False)
class Snapshot:
    position: int  # tokens that the state has read. The one after must match too: the MTP layer's last key has seen it
    use: Use
    ends_reply: bool
    pages: np.ndarray  # the keys' and then the state's. The keys' last may be part full, and its writer may go on in it
    host_key: int | None = None  # if they have gone to the host
    hits: int = 0
    used: int = 0  # the cache's clock when it was last of use
    place: Any = None  # in the tree

    @property
    def key_pages(self) -> np.ndarray:
        return self.pages[: pages_for(self.position)]

    @property
    def state_pages(self) -> np.ndarray:
        return self.pages[pages_for(self.position) :]


class PrefixCache:
    """A snapshot's worth is its use's weight, over `patience` plus the requests admitted since it was last used."""

    def __init__(self, pool: Pool, state_pages: int, host_pages: int = 0, *, patience: int = 32) -> None:
        self._pool, self._state_pages, self._patience = pool, state_pages, max(patience, 8)
        self.stretch = round_up(max(state_pages, 1) * BLOCK, 1024)  # a waypoint costs no more than its stretch's keys
        self._tree: PrefixTree[Snapshot] = PrefixTree()
        self._on_device: dict[Use, OrderedDict[Snapshot, None]] = {use: OrderedDict() for use in Use}  # oldest first
        self._on_host: OrderedDict[Snapshot, None] = OrderedDict()
        self._host_room, self._host_pages, self._host_keys = host_pages, host_pages, itertools.count()
        self._clock = 0

    def match(self, salt: Hashable, tokens: np.ndarray) -> tuple[list[Snapshot], int]:
        """The snapshots that `tokens` extends, shortest first, and the last block's end before it leaves all that is
        cached. The token after that matches too, as a snapshot there would need."""
        path, shared = self._tree.along(salt, tokens)
        return path, max(shared - 1, 0) // BLOCK * BLOCK

    def resume(self, path: list[Snapshot]) -> Snapshot | None:
        """A request with this match is being admitted. Gives the longest snapshot that is, or can be, on the device."""
        self._clock += 1
        for snapshot in reversed(path):  # so that the shortest, which serve most prompts, go last
            if snapshot.use is not Use.SPARE:
                self._touch(snapshot)
        if path and path[-1].host_key is not None:
            self._bring_back(path[-1])
        best = next((s for s in reversed(path) if s.place and s.host_key is None), None)
        if best:
            best.hits += 1
            self._touch(best, Use.SHARED if best.use in (Use.FORK, Use.SHARED) or best.hits > 1 else Use.TURN)
        return best

    def remember(
        self, salt: Hashable, tokens: np.ndarray, slot: int, pages: np.ndarray, use: Use, *, ends_reply: bool = False
    ) -> None:
        """Keep the state in `slot`, which has read all of `tokens` but the last, if there is room for its worth."""
        (path, _), position = self._tree.along(salt, tokens), len(tokens) - 1
        known = path.pop() if path and path[-1].position == position else None
        if use is Use.TURN:
            self._supersede(path)
        if known:
            self._touch(known, max(known.use, use, key=_WEIGHTS.__getitem__))
        elif self.make_room(self._state_pages, _WEIGHTS[use] / self._patience):
            own = self._pool.keep(np.concatenate([pages[: pages_for(position)], self._pool.fresh(self._state_pages)]))
            snapshot = Snapshot(position, use, ends_reply, own)
            snapshot.place = self._tree.add(salt, tokens, snapshot)
            self._touch(snapshot)
            self._pool.transfers.append(SaveState(slot, position, snapshot.state_pages))

    def make_room(self, count: int, worth: float = np.inf) -> bool:
        """Until so many pages are free, evict the snapshot of least worth, but none worth more than this."""
        if count > self._pool.pages - self._pool.pages_in_use:
            return False
        while len(self._pool.free_pages) < count:
            least = min((next(iter(queue)) for queue in self._on_device.values() if queue), key=self._worth)
            if self._worth(least) > worth:
                return False
            self._evict(least)
        return True

    def clear(self) -> None:
        for snapshot in [*itertools.chain(*self._on_device.values()), *self._on_host]:
            self._forget(snapshot)

    def _worth(self, snapshot: Snapshot) -> float:
        return _WEIGHTS[snapshot.use] / (self._clock - snapshot.used + self._patience)

    def _queue(self, snapshot: Snapshot) -> OrderedDict[Snapshot, None]:
        return self._on_device[snapshot.use] if snapshot.host_key is None else self._on_host

    def _touch(self, snapshot: Snapshot, use: Use | None = None) -> None:
        self._queue(snapshot).pop(snapshot, None)
        snapshot.use, snapshot.used = use or snapshot.use, self._clock
        self._queue(snapshot)[snapshot] = None

    def _supersede(self, path: list[Snapshot]) -> None:
        kept = 0
        for snapshot in path:
            if snapshot.use is Use.TURN:
                self._touch(snapshot, Use.WAYPOINT if snapshot.position - kept >= self.stretch else Use.SPARE)
            kept = kept if snapshot.use is Use.SPARE else snapshot.position

    def _evict(self, snapshot: Snapshot) -> None:
        size = _host_size(snapshot)
        if snapshot.use not in (Use.TURN, Use.SHARED) or size > self._host_pages:
            self._forget(snapshot)
            return
        while size > self._host_room:
            self._forget(next(iter(self._on_host)))
        del self._queue(snapshot)[snapshot]
        snapshot.host_key, self._on_host[snapshot] = next(self._host_keys), None
        self._host_room -= size
        self._pool.transfers.append(ToHost(snapshot.host_key, snapshot.pages))
        self._pool.release(snapshot.pages)

    def _bring_back(self, snapshot: Snapshot) -> None:
        if len(snapshot.pages) > self._pool.pages - self._pool.pages_in_use:
            return
        # Off the host's books first, so that what makes room for it cannot push it out of the host.
        key = self._leave_host(snapshot)
        self.make_room(len(snapshot.pages))
        snapshot.pages = self._pool.keep(self._pool.fresh(len(snapshot.pages)))
        self._pool.transfers.append(FromHost(key, snapshot.pages))
        self._touch(snapshot)

    def _leave_host(self, snapshot: Snapshot) -> int:
        key, snapshot.host_key = snapshot.host_key, None
        assert key is not None
        del self._on_host[snapshot]
        self._host_room += _host_size(snapshot)
        return key

    def _forget(self, snapshot: Snapshot) -> None:
        if snapshot.host_key is None:
            del self._queue(snapshot)[snapshot]
            self._pool.release(snapshot.pages)
        else:
            self._pool.transfers.append(FromHost(self._leave_host(snapshot), snapshot.pages[:0]))
        self._tree.remove(snapshot.place)
        snapshot.place = None


def _host_size(snapshot: Snapshot) -> int:
    return round_up(len(snapshot.pages), PAGES_PER_COPY)
