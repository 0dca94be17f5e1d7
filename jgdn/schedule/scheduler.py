"""Chooses each step's rows: every decoding request, then prompt chunks in order of arrival. No jax here."""

import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jgdn.device.table import DECODE, PREFILL, Bucket, Table
from jgdn.pallas.sizes import BLOCK, pages_for, round_up
from jgdn.schedule.pool import Pool
from jgdn.schedule.request import Request
from jgdn.schedule.stats import Stats


class Chunk(NamedTuple):
    request: Request
    source: int
    start: int
    position: int
    length: int


@dataclass
class Plan:
    table: Table
    requests: list[Request]  # by row
    admitted: list[Request]
    page_copies: list[tuple[int, int]]  # (from, to), before the step
    admissions: list[int] = field(init=False)

    def __post_init__(self) -> None:
        self.admissions = [request.admission for request in self.requests]

    def live(self) -> list[tuple[int, Request]]:
        """The rows whose request has not finished, left or been preempted since this was planned."""
        return [(row, r) for row, r in enumerate(self.requests) if r.admission == self.admissions[row]]

    def yields(self, row: int) -> bool:
        return bool(self.table.rows["samples"][row])


class Scheduler:
    def __init__(
        self,
        pool: Pool,
        buckets: list[Bucket],
        stats: Stats,
        *,
        width: int,
        max_prompt_tokens: int,
        prefix_caching: bool,
        message_start: int | None,
    ) -> None:
        self.pool, self.buckets, self.stats = pool, buckets, stats
        self.width, self.max_prompt_tokens = width, max_prompt_tokens
        self.prefix_caching, self.message_start = prefix_caching, message_start
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.running: list[Request] = []  # oldest first
        self._admitted: list[Request] = []
        self._page_copies: list[tuple[int, int]] = []

    def add(self, request: Request) -> None:
        self.waiting[request] = None

    def remove(self, request: Request, *, remember: bool = False) -> None:
        """Take a request out, wherever it is. With `remember`, the device stopped on its last token too."""
        self.waiting.pop(request, None)
        if request.slot < 0:
            return
        # The step in flight finds it done, so folds its last accepted tokens into the state and reads no more.
        if remember and self.prefix_caching and request.in_flight and request.length > BLOCK:
            self.pool.remember(request.tokens, request.slot, request.pages)
        else:
            self.pool.free_slots.append(request.slot)
        self.pool.give_back(request.pages)
        self.running.remove(request)
        request.slot, request.pages, request.in_flight = -1, request.pages[:0], 0
        request.admission += 1

    def plan(self) -> Plan | None:
        self._admitted, self._page_copies = [], []
        self._grow()
        decoding = [r for r in self.running if r.prefilled == r.prefill_end and not r.awaits_masks]
        chunks = self._chunks(round_up(len(decoding) * self.width, BLOCK))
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
        self._snapshots(table, chunks)
        return Plan(table, requests, self._admitted, self._page_copies)

    def _pages_needed(self, request: Request) -> int:
        # The step in flight, this one, and the drafts that this one makes may each move it on by a whole row.
        return pages_for(min(request.length + 3 * self.width, request.limit))

    def _grow(self) -> None:
        """Give each request the pages that its next step may reach, at the cost of the newest."""
        for request in list(self.running):
            while request.slot >= 0 and (missing := self._pages_needed(request) - len(request.pages)) > 0:
                pages = self.pool.take_pages(missing)
                if pages is not None:
                    request.pages = np.concatenate([request.pages, pages])
                    continue
                newest = self.running[-1]
                self.remove(newest)
                self.add(newest)
                self.waiting.move_to_end(newest, last=False)
                self.stats.preemptions += 1

    def _chunks(self, start: int) -> list[Chunk]:
        chunks: list[Chunk] = []
        reading = [(r, r.slot) for r in reversed(self.running) if r.prefilled < r.prefill_end]
        budget = self.max_prompt_tokens
        while (room := min(budget, self.buckets[-1].tokens - start)) > 0:
            found = reading.pop() if reading else self._admit()
            if found is None:
                break
            request, source = found
            length = min(room, request.prefill_end - request.prefilled)
            chunks.append(Chunk(request, source, start, request.prefilled, length))
            request.prefilled += length
            start += round_up(length, BLOCK)
            budget -= length
        return chunks

    def _admit(self) -> tuple[Request, int] | None:
        """Start the first waiting request if there is room for its whole prompt. Gives the slot that it starts from."""
        request, pool = next((r for r in self.waiting if not r.awaits_masks), None), self.pool
        if request is None or len(self.running) == self.buckets[-1].rows:
            return None
        needed = self._pages_needed(request)
        prefix, shared = None, 0
        if self.prefix_caching and not request.scores_prompt:
            prefix, shared = pool.match(request.tokens)
            if prefix and prefix.position % BLOCK and needed == pool.pages:
                prefix = None  # no page to spare for the one that it would copy
        position = prefix.position if prefix else 0
        whole = prefix.pages[: position // BLOCK] if prefix else request.pages
        # A page in hand for each running request keeps the newcomer from being preempted at once.
        if needed - len(whole) + pool.unused(whole) + len(self.running) > pool.pages - pool.pages_in_use:
            return None
        if prefix:
            pool.pin(prefix)
        if (slot := pool.take_slot()) is None:
            return None
        if (fresh := pool.take_pages(needed - len(whole))) is None:
            pool.free_slots.append(slot)
            return None
        if prefix and position % BLOCK:
            self._page_copies.append((int(prefix.pages[-1]), int(fresh[0])))

        del self.waiting[request]
        self.running.append(request)
        self._admitted.append(request)
        request.slot, request.pages = slot, np.concatenate([pool.share(whole), fresh])
        request.prefilled, request.prefill_end = position, request.length
        if self.prefix_caching:
            request.marks = [mark for mark in self._marks(request.tokens, shared) if mark >= position + BLOCK]
        if request.queue_seconds is None:
            request.queue_seconds = time.monotonic() - request.arrived
            request.cached_tokens = position
            self.stats.prompt_tokens += request.length
            self.stats.prefix_cache_queries += request.length if self.prefix_caching else 0
            self.stats.prefix_cache_hits += position
        return request, prefix.slot if prefix else -1

    def _marks(self, tokens: np.ndarray, shared: int) -> list[int]:
        """Where later prompts are likely to leave this one: where it left an earlier one, after its first message, and
        at its last message boundary, since a history often comes back without the reply's thinking."""
        starts = np.flatnonzero(tokens == self.message_start).tolist() if self.message_start is not None else []
        return [shared - 1, *starts[1:2], starts[-1] if len(starts) > 1 else len(tokens) - 1]

    def _write_chunk(self, table: Table, row: int, chunk: Chunk) -> None:
        request, source, start, position, length = chunk
        entry = table.rows[row]
        entry["kind"], entry["source"], entry["start"] = PREFILL, source, start
        entry["position"], entry["length"] = position, length
        entry["samples"] = position + length == request.prefill_end
        entry["prompt_logprobs"] = request.scores_prompt
        following = request.tokens[position + 1 : position + length + 1]
        table.tokens[start : start + length] = request.tokens[position : position + length]
        table.following[start : start + len(following)] = following
        table.owner[start // BLOCK : pages_for(start + length)] = row

    def _snapshots(self, table: Table, chunks: list[Chunk]) -> None:
        """Have the kernels store a state after the last block before each mark, which costs no extra step."""
        kept: list[tuple[np.ndarray, int, np.ndarray]] = []
        for request, _, start, position, length in chunks:
            for mark in [mark for mark in request.marks if mark < position + length + BLOCK]:
                request.marks.remove(mark)
                read = length if mark >= position + length else (mark - position) // BLOCK * BLOCK
                block, tokens = (start + read - 1) // BLOCK, request.tokens[: position + read + 1]
                if read <= 0 or table.snapshot[block] >= 0 or any(np.array_equal(tokens, k[0]) for k in kept):
                    continue
                if (slot := self.pool.take_slot()) is not None:
                    table.snapshot[block] = slot
                    kept.append((tokens, slot, request.pages))
        # Only now, so that no row of this step starts from a state that this step writes.
        for snapshot in kept:
            self.pool.remember(*snapshot)
        self.pool.unpin()
