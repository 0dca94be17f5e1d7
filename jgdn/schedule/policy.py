"""The scheduling policy: who is admitted, whose prompt is prefilled and who is preempted. No jax here.

A lower `priority` always comes first. Among equals, turns are fair:

- A free slot goes to the caller who holds the fewest, then to the submission that holds the fewest, then to the oldest.
- A newcomer whose caller or submission holds no slot takes one from another that holds many.
- Prompts are prefilled in the order of their admission, but every second step of a long one may go to shorter ones.

Nothing starves: whoever holds no slot and has waited longest is next, and nobody is admitted ahead of it for want of
memory except short prompts, and those only until the long prompt that they pass has ended.
"""

import bisect
import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence

from jgdn.schedule.request import Origin, Request

Take = Callable[[Request], bool]  # gives a request what tokens the step has left, admitting it first. False if no room
Queue = tuple[int, str, Origin]  # names the waiting requests of one submission: their priority, caller and origin
MAX_PASSING = 64  # only the newest so many submissions may pass a long prompt, which bounds the work of a step


class Policy:
    """It holds the waiting requests. `running` is always in order of admission."""

    def __init__(self) -> None:
        self._queues: dict[Queue, OrderedDict[Request, None]] = {}
        self._sorted: list[Queue] = []
        self._count = 0
        self._passed = False  # whether the last step went to prompts that passed a long one

    def __len__(self) -> int:
        return self._count

    def add(self, request: Request, *, first: bool = False) -> None:
        if (name := _queue_of(request)) not in self._queues:
            self._queues[name] = OrderedDict()
            bisect.insort(self._sorted, name)
        self._queues[name][request], self._count = None, self._count + 1
        self._queues[name].move_to_end(request, last=not first)

    def discard(self, request: Request) -> None:
        if request in self._queues.get(name := _queue_of(request), ()):
            del self._queues[name][request]
            self._count -= 1
            if not self._queues[name]:
                del self._queues[name], self._sorted[bisect.bisect_left(self._sorted, name)]

    def next_to_admit(self, running: Sequence[Request]) -> Request | None:
        if not self._count:
            return None
        (callers, submissions), found, index = _slots_held(running), list[Request](), 0
        while index < len(self._sorted) and not (found and self._sorted[index][0] > found[0].priority):
            name, index = self._sorted[index], index + 1
            if request := self._first_ready(name):
                found.append(request)
                if request.origin not in submissions:  # this caller's later ones cannot come before it
                    index = bisect.bisect_right(self._sorted, name[:2], key=lambda each: each[:2])
        return min(found, key=lambda r: (callers[r.origin.caller], submissions[r.origin], r.origin), default=None)

    def fill_step(self, running: Sequence[Request], take: Take, budget: int) -> None:
        """Hands out a step's `budget` of prompt tokens."""
        prefilling = sorted((r for r in running if r.to_prefill), key=lambda r: r.priority)
        self._passed = not self._passed and bool(prefilling) and self._pass(prefilling, take, budget)
        for request in [] if self._passed else [*prefilling, None]:
            while new := self.next_to_admit(running):
                if (request and request.priority <= new.priority) or not take(new):
                    break
            if request and not take(request):
                return

    def victim(self, running: Sequence[Request]) -> Request:
        """The request that gives back its pages when they run out: the newest of the lowest priority."""
        return max(reversed(running), key=lambda r: r.priority)

    def displaced_by(self, new: Request, running: Sequence[Request]) -> Request | None:
        """The request to preempt if there is no room for `new`. For fairness' sake none is preempted twice, and none
        makes another give way twice, so little is ever recomputed."""
        if (last := self.victim(running)).priority > new.priority:
            return last
        callers, submissions = _slots_held(running)
        if new.has_started or new.has_displaced or new.origin in submissions:
            return None
        many, caller = max(2, len(running) // 4), new.origin.caller
        if caller in callers:
            holders = [r for r in running if r.origin.caller == caller and submissions[r.origin] >= many]
        else:
            holders = [r for r in running if callers[r.origin.caller] >= many]
        equals = (r for r in holders if r.priority == new.priority and not r.was_preempted)
        return min(equals, key=lambda r: r.length - r.cached_tokens, default=None)

    def _first_ready(self, name: Queue) -> Request | None:
        return next((r for r in self._queues[name] if not r.awaits_masks and not r.awaits_leader), None)

    def _pass(self, prefilling: list[Request], take: Take, budget: int) -> bool:
        """Gives the step to prompts at most half as long as the rest of the first, if that is long. The long one is
        left out even if there is room for it, since a small step brings their first tokens sooner."""
        first, taken = prefilling[0], False
        if first.to_prefill <= budget:
            return False
        newest = map(self._first_ready, itertools.islice(reversed(self._queues), MAX_PASSING))
        new = [request for request in newest if request and not request.has_started][::-1]
        for request in sorted([*prefilling, *new], key=lambda r: r.to_prefill):
            if 2 * request.to_prefill > first.to_prefill or (taken and request.to_prefill > budget):
                break
            # The device keeps one encoded image, so two prompts with images would have theirs encoded again and again.
            if request.priority <= first.priority and not (request.images and first.images):
                budget -= request.to_prefill
                if not take(request):
                    break
                taken = True
        return taken


def _queue_of(request: Request) -> Queue:
    return request.priority, request.origin.caller or "", request.origin


def _slots_held(running: Sequence[Request]) -> tuple[Counter[str | None], Counter[Origin]]:
    return Counter(r.origin.caller for r in running), Counter(r.origin for r in running)
