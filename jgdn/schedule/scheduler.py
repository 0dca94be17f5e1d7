"""Chooses each step's rows: every decoding request, then prefill chunks as the policy orders them. No jax here."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jgdn.common.sizes import BLOCK, MAX_ACCEPTED, pages_for, round_up
from jgdn.common.table import DECODE, PREFILL, Bucket, Table
from jgdn.common.transfers import CopyPage, LoadState, Transfer
from jgdn.schedule.adapters import Residents
from jgdn.schedule.images import ImageFeed, TowerCost
from jgdn.schedule.policy import Policy
from jgdn.schedule.pool import Pool
from jgdn.schedule.prefix_cache import PrefixCache, Snapshot, Use
from jgdn.schedule.request import Request
from jgdn.schedule.stats import Stats


class Chunk(NamedTuple):
    request: Request
    start: int
    position: int
    length: int


@dataclass
class ScheduledStep:
    table: Table
    requests: list[Request]  # by row
    admitted: list[Request]
    transfers: list[Transfer]  # before the step. Those that follow it are left with the pool
    admissions: list[int] = field(init=False)

    def __post_init__(self) -> None:
        self.admissions = [request.admission for request in self.requests]

    def live(self) -> list[tuple[int, Request]]:
        """The rows whose request has not finished, left or been preempted since this was planned."""
        return [(row, r) for row, r in enumerate(self.requests) if r.admission == self.admissions[row]]

    def yields(self, row: int) -> bool:
        return bool(self.table.rows["samples"][row])


def _can_follow(request: Request, leader: Request) -> bool:
    alike = request.length == leader.length > BLOCK and request.cache_key == leader.cache_key
    peers = request.priority == leader.priority and request.origin.caller == leader.origin.caller
    return alike and peers and not request.scores_prompt and np.array_equal(request.keys, leader.keys)


class Scheduler:
    def __init__(
        self,
        pool: Pool,
        cache: PrefixCache | None,
        buckets: list[Bucket],
        *,
        max_prompt_tokens: int,
        most_steps: int = 1,
        message_start: int | None = None,
        tower: TowerCost | None = None,
        adapters: Sequence[range] = (),
    ) -> None:
        """`adapters` has the columns of each that the device has room for."""
        self.pool, self.cache, self.buckets = pool, cache, buckets
        self.width, self.max_prompt_tokens = max(bucket.width for bucket in buckets), max_prompt_tokens
        self.message_start = message_start
        self._most_accepted = min(self.width, MAX_ACCEPTED)
        self.stats = Stats(accepted_by_position=[0] * (self._most_accepted - 1))
        self.waiting = Policy()
        self.running: list[Request] = []  # oldest first
        self.is_paused = False  # then nothing runs, and requests wait
        self._admitted: list[Request] = []
        self._latest: Request | None = None
        self._images = ImageFeed(self.stats, tower or TowerCost())
        self._adapters = Residents(adapters)
        # Each step of the call in flight and of the next may accept its most, and then come the last one's drafts.
        self._look_ahead = 2 * most_steps * self._most_accepted + self.width
        self._past_limit = max(bucket.width * bucket.is_tree for bucket in buckets)  # a tree is wider than it is deep

    def add(self, request: Request) -> None:
        """A request with the same prompt as the one before it waits for that one's prefill, and resumes from it."""
        path, leader = self._match(request)[0], self._latest
        request.prefilled, request.prefill_end = path[-1].position if path else 0, request.length
        self.waiting.add(request)
        if leader and leader.needs_prefill and _can_follow(request, leader):
            request.leader, leader.is_followed = leader, True
            if leader.slot >= 0 and leader.length - 1 not in dict(leader.marks):
                leader.marks.append((leader.length - 1, Use.FORK))
        elif self.cache:
            self._latest = request

    def forget(self) -> None:
        """Drops all that was cached for earlier requests."""
        self._images = ImageFeed(self.stats, self._images.cost)
        if self.cache:
            self.cache.clear()

    def pause(self) -> None:
        """The running requests are preempted, so they go on with whatever weights the engine has by then."""
        self.is_paused = True
        for request in self.running[::-1]:
            self._preempt(request)

    def remove(self, request: Request, *, remember: bool = False) -> None:
        """Take a request out, wherever it is. With `remember`, the device stopped on its last token too."""
        self.waiting.discard(request)
        request.needs_prefill, self._latest = False, None if request is self._latest else self._latest
        if request.slot < 0:
            return
        # The step in flight finds it done, so folds its last accepted tokens into the state and reads no more.
        if remember and self.cache and request.in_flight and request.length > BLOCK:
            use, salt = Use.TURN if request.keeps_replies else Use.SPARE, request.cache_key
            keys = request.keys[: request.length]
            self.cache.remember(salt, keys, request.slot, request.pages, use, ends_reply=True)
        self.pool.free_slots.append(request.slot)
        self.pool.give_back(request.pages)
        self.running.remove(request)
        request.slot, request.pages, request.in_flight = -1, request.pages[:0], 0
        request.admission += 1

    def next_step_may_be_wasted(self, steps_in_flight: int) -> bool:
        """Whether requests wait for a row, and the call in flight may take all that run to their limits.

        A step planned now would then only cache their replies, which is worth it if one is likely to come back.
        """
        reach = steps_in_flight * min(self.buckets[-1].width, MAX_ACCEPTED)
        ending = (r.in_flight and r.limit - r.length <= reach and not r.keeps_replies for r in self.running)
        return bool(self.waiting) and len(self.running) == self.buckets[-1].rows and all(ending)

    def plan(self) -> ScheduledStep | None:
        if self.is_paused:
            return None
        self._admitted = []
        self._grow()
        self._make_way()
        decoding = [r for r in self.running if r.can_decode]
        self._images.begin_step(hurry=bool(decoding))
        chunks = self._chunks(round_up(len(decoding) * self.buckets[-1].width, BLOCK))
        requests = decoding + [chunk.request for chunk in chunks]
        if not requests:
            return None
        tokens = chunks[-1].start + chunks[-1].length if chunks else 0
        bucket = next(
            b for b in self.buckets if b.prefill == bool(chunks) and b.tokens >= tokens and b.rows >= len(requests)
        )
        table = Table.empty(bucket)
        for row, request in enumerate(requests):
            table.rows[row] = request.row
        table.rows["slot"][: len(requests)] = [request.slot for request in requests]
        table.pages = [request.pages for request in requests]
        table.rows["kind"][: len(decoding)] = DECODE
        table.rows["samples"][: len(decoding)] = True
        for row, chunk in enumerate(chunks, len(decoding)):
            self._write_chunk(table, row, chunk)
        for request, samples in zip(requests, table.rows["samples"].tolist(), strict=False):
            request.in_flight += samples
        plan = ScheduledStep(table, requests, self._admitted, self.pool.take_transfers())
        self._snapshots(table, chunks)
        for request, *_ in chunks:
            request.needs_prefill = request.to_prefill > 0
        return plan

    def _pages_needed(self, request: Request) -> int:
        end = min(request.limit + self._past_limit, request.limits.max_model_len)
        return pages_for(min(request.length + self._look_ahead, end))

    def _take_pages(self, count: int) -> np.ndarray | None:
        found = self.cache.make_room(count) if self.cache else count <= len(self.pool.free_pages)
        return self.pool.acquire(self.pool.fresh(count)) if found else None

    def _grow(self) -> None:
        """Give each request the pages that its next step may reach, preempting others if need be."""
        for request in list(self.running):
            while request.slot >= 0 and (missing := self._pages_needed(request) - len(request.pages)) > 0:
                pages = self._take_pages(missing)
                if pages is not None:
                    request.pages = np.concatenate([request.pages, pages])
                else:
                    self._preempt(self.waiting.victim(self.running))

    def _preempt(self, request: Request) -> None:
        self.remove(request)
        self.waiting.add(request, first=True)
        request.was_preempted = True
        self.stats.preemptions += 1

    def _make_way(self) -> None:
        """Preempts a request for the next to be admitted, if the policy would and there is no room otherwise."""
        new = self.waiting.next_to_admit(self.running) if self.running else None
        if not new or not self._has_room_for_adapter(new):  # one request that gives way would seldom make that
            return
        if (victim := self.waiting.displaced_by(new, self.running)) and not self._room_for(new):
            new.has_displaced = True
            self._preempt(victim)

    def _chunks(self, start: int) -> list[Chunk]:
        chunks: list[Chunk] = []
        budget = self.max_prompt_tokens

        def take(request: Request) -> bool:
            nonlocal start, budget
            room = min(budget, self.buckets[-1].tokens - start)
            if room <= 0 or (request.slot < 0 and not self._admit(request)):
                return False
            length = min(room, request.to_prefill)
            if request.images:
                length, salt = self._up_to_a_mark(request, length), request.params.cache_salt
                length, parts = self._images.reach(request.images, salt, request.prefilled, length)
                self.pool.transfers += parts
            if length:
                chunks.append(Chunk(request, start, request.prefilled, length))
            request.prefilled += length
            start += round_up(length, BLOCK)
            budget -= length
            return True

        self.waiting.fill_step(self.running, take, budget)
        return chunks

    def _up_to_a_mark(self, request: Request, length: int) -> int:
        """A snapshot is taken at the last whole block before its mark. If an image ends between the two, the chunk
        ends at the mark instead: one more step now spares the next turn the whole tower."""
        position = request.prefilled
        marks = [mark for mark, _ in request.marks if request.images.ends_in(mark - (mark - position) % BLOCK, mark)]
        return min([length, *(mark - position for mark in marks if mark > position)])

    def _match(self, request: Request) -> tuple[list[Snapshot], int]:
        if self.cache is None or request.scores_prompt:
            return [], 0
        return self.cache.match(request.cache_key, request.keys)

    def _has_room_for_adapter(self, request: Request) -> bool:
        return self._adapters.has_room(request.adapter, (each.adapter for each in self.running))

    def _room_for(self, request: Request) -> tuple[list[Snapshot], int] | None:
        """Its match in the prefix cache, if there is a row for it and pages for its whole prompt."""
        if len(self.running) == self.buckets[-1].rows or not self._has_room_for_adapter(request):
            return None
        (path, parted), pool = self._match(request), self.pool
        whole = path[-1].pages[: path[-1].position // BLOCK] if path and path[-1].host_key is None else request.pages
        # A page in hand for each running request keeps the newcomer from being preempted at once.
        needed = self._pages_needed(request) - len(whole) + pool.unused(whole) + len(self.running)
        return (path, parted) if needed <= pool.pages - pool.pages_in_use else None

    def _admit(self, request: Request) -> bool:
        if not (match := self._room_for(request)):
            return False
        (path, parted), pool, needed = match, self.pool, self._pages_needed(request)
        snapshot = self.cache.resume(path) if self.cache and not request.scores_prompt else None
        request.slot = pool.free_slots.pop()
        pool.transfers += self._adapters.admit(request.slot, request.adapter, (each.adapter for each in self.running))
        position, kept = (snapshot.position, snapshot.key_pages) if snapshot else (0, request.pages)
        if snapshot:  # before its pages are taken for anything else, which `_take_pages` may do
            pool.transfers.append(LoadState(request.slot, position, snapshot.state_pages))
        whole, fresh = pool.acquire(kept[: position // BLOCK]), self._take_pages(needed - position // BLOCK)
        assert fresh is not None
        if position % BLOCK:
            pool.transfers.append(CopyPage(int(kept[-1]), int(fresh[0])))

        self.waiting.discard(request)
        self.running.append(request)
        self._admitted.append(request)
        request.pages, request.prefilled, request.prefill_end = np.concatenate([whole, fresh]), position, request.length
        request.marks = self._marks(request, position, request.length - 1 if request.is_followed else parted)
        if not request.has_started:
            request.queue_seconds = time.monotonic() - request.origin.arrived
            request.cached_tokens, request.keeps_replies = position, bool(snapshot and snapshot.ends_reply)
            self.stats.prompt_tokens += request.length
            self.stats.prefix_cache_queries += request.length if self.cache else 0
            self.stats.prefix_cache_hits += position
        return True

    def _marks(self, request: Request, position: int, parted: int) -> list[tuple[int, Use]]:
        """Where later prompts are likely to leave this one, the likeliest first. The first is its last message
        boundary, since a history often comes back without the reply's thinking."""
        if self.cache is None:
            return []
        tokens, first = request.tokens, request.limits.own_turns  # the index of the caller's first message
        starts = np.flatnonzero(tokens == self.message_start).tolist() if self.message_start is not None else []
        last, stretch = starts[-1] if len(starts) > 1 else len(tokens) - 1, self.cache.stretch
        # A conversation parts from its last turn just after where it resumes, which is worth no snapshot.
        forks = [*starts[first + 1 : 0 : -1], *[parted] * (not position or parted >= position + 2 * BLOCK)]
        waypoints = range(round_up(position + stretch // 2, stretch), last - stretch // 2, stretch)
        marks = [(last, Use.TURN), *((mark, Use.FORK) for mark in forks), *((mark, Use.WAYPOINT) for mark in waypoints)]
        return [(mark, use) for mark, use in marks if mark >= position + BLOCK]

    def _write_chunk(self, table: Table, row: int, chunk: Chunk) -> None:
        request, start, position, length = chunk
        entry = table.rows[row]
        entry["kind"], entry["source"], entry["start"] = PREFILL, request.slot if position else -1, start
        entry["position"], entry["length"] = position, length
        entry["samples"] = position + length == request.prefill_end
        entry["prompt_logprobs"] = request.scores_prompt
        following = request.tokens[position + 1 : position + length + 1]
        table.tokens[start : start + length] = request.tokens[position : position + length]
        table.following[start : start + len(following)] = following
        table.owner[start // BLOCK : pages_for(start + length)] = row
        if request.images:
            salt = request.params.cache_salt
            self.pool.transfers += self._images.write(table, request.images, salt, start, position, length)

    def _snapshots(self, table: Table, chunks: list[Chunk]) -> None:
        """Have the kernels store a state after the last block before each mark, which costs no extra step."""
        staging, kept = iter(self.pool.free_slots), set()
        for request, start, position, length in chunks:
            for mark, use in [entry for entry in request.marks if entry[0] < position + length + BLOCK]:
                if request.images.ends_in(position + length, mark):
                    continue  # the next chunk will end at the mark
                request.marks.remove((mark, use))
                read = length if mark >= position + length else (mark - position) // BLOCK * BLOCK
                block, tokens = (start + read - 1) // BLOCK, request.keys[: position + read + 1]
                if read <= 0 or block in kept or self.cache is None:
                    continue
                kept.add(block)
                if read < length:
                    table.snapshot[block] = next(staging, -1)
                if (slot := int(table.snapshot[block]) if read < length else request.slot) >= 0:
                    self.cache.remember(request.cache_key, tokens, slot, request.pages, use)
