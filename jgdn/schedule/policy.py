"""The scheduling policy: who is admitted, whose prompt is prefilled and who is preempted. No jax here.

A lower `priority` always comes first. Among equals, turns are fair:

- A free slot goes to the caller who holds the fewest, then to the submission that holds the fewest, then to the oldest.
- A newcomer whose caller or submission holds no slot takes one from another that holds many.
- Prompts are prefilled in the order of their admission, but every second step of a long one may go to shorter ones.

Nothing starves: whoever holds no slot and has waited longest is next, and nobody is admitted ahead of it for want of
memory except short prompts, and those only until the long prompt that they pass has ended.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence

from jgdn.schedule.request import Origin, Request

Take = Callable[[Request], bool]  # gives a request what tokens the step has left, admitting it first. False if no room


class Policy:
    """It holds the waiting requests. `running` is always in order of admission."""

    def __init__(self) -> None:
        self._queues: dict[tuple[int, Origin], OrderedDict[Request, None]] = {}
        self._count = 0
        self._passed = False  # whether the last step went to prompts that passed a long one

    def __len__(self) -> int:
        return self._count

    def add(self, request: Request, *, first: bool = False) -> None:
        queue = self._queues.setdefault((request.priority, request.origin), OrderedDict())
        queue[request], self._count = None, self._count + 1
        queue.move_to_end(request, last=not first)

    def discard(self, request: Request) -> None:
        if request in (queue := self._queues.get((request.priority, request.origin), OrderedDict())):
            del queue[request]
            self._count -= 1
            if not queue:
                del self._queues[request.priority, request.origin]

    def next_to_admit(self, running: Sequence[Request]) -> Request | None:
        callers, submissions = _slots_held(running)
        return min(
            self._ready(),
            key=lambda r: (r.priority, callers.get(r.origin.caller, 0), submissions.get(r.origin, 0), r.origin),
            default=None,
        )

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

    def _ready(self) -> Iterator[Request]:
        """Each submission's next request."""
        for queue in self._queues.values():
            if request := next((r for r in queue if not r.awaits_masks and not r.awaits_leader), None):
                yield request

    def _pass(self, prefilling: list[Request], take: Take, budget: int) -> bool:
        """Gives the step to prompts at most half as long as the rest of the first, if that is long. The long one is
        left out even if there is room for it, since a small step brings their first tokens sooner."""
        first, taken = prefilling[0], False
        if first.to_prefill <= budget:
            return False
        new = (r for r in self._ready() if not r.has_started)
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


def _slots_held(running: Sequence[Request]) -> tuple[Counter[str | None], Counter[Origin]]:
    return Counter(r.origin.caller for r in running), Counter(r.origin for r in running)
