"""The scheduling policy: who is admitted, whose prompt is prefilled and who is preempted. No jax here."""

from collections.abc import Iterator, Sequence

from jgdn.schedule.request import Request


class Policy:
    """First come, first served. Another policy overrides these choices, and the scheduler finds the memory for them.

    `running` is in order of admission.
    """

    def admit(self, ready: Iterator[Request], running: Sequence[Request]) -> Request | None:
        """The waiting request to start next. Those that were preempted come first, and then the oldest. If there is no
        room for the one chosen, none is started in this step."""
        return next(ready, None)

    def prefill_order(self, prefilling: Sequence[Request]) -> Sequence[Request]:
        """The order in which admitted prompts take a step's tokens. What they leave goes to new requests."""
        return prefilling

    def preempt(self, running: Sequence[Request]) -> Request:
        """The request that gives back its pages when they run out."""
        return running[-1]
