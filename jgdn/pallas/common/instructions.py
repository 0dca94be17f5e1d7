"""What a kernel with one body for every card leaves to `hopper/instructions.py` or `portable/instructions.py`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from jax import Array, lax

from jgdn.pallas.cards import is_portable
from jgdn.pallas.common.mosaic import pl

Carry = TypeVar("Carry")
Copy = tuple[Any, Any]  # a slice of a matrix in global memory, and its place in shared memory


class Instructions(Protocol):
    """The steps that differ between Hopper and other cards. A left operand may be in registers, as a result is."""

    def publish(self) -> None:
        """Lets the tensor cores read what was just put in shared memory."""

    def fetch(self, source: Any, target: Any, loaded: Any) -> None: ...
    def wait(self, loaded: Any) -> None: ...
    def send(self, source: Any, target: Any) -> None: ...
    def send_transposed(self, x: Array, staging: Any, target: Any) -> None: ...
    def wait_until_sent(self, *, only_read: bool) -> None: ...
    def times(self, a: Any, b: Any, *, a_transposed: bool = False, b_transposed: bool = False) -> Array: ...
    def plus(self, total: Array, a: Any, b: Any, *, a_transposed: bool = False, b_transposed: bool = False) -> Array:
        """total + a b"""

    def merged(self, z: Array, corners: Callable[[], Array], gram: Any, inverse: Any) -> Array:
        """z + (corners ∘ (z gram)) z, with z left in `inverse`."""


class Stream(NamedTuple):
    copies: Callable[[Any, Any], Sequence[Copy]]  # for a step and its stage
    arrived: Any  # a barrier for each stage


def in_turns(
    use: Instructions,
    steps: Any,
    streams: tuple[Stream, Stream],
    visit: Callable[[Any, Any, Callable[[], None], Carry], Carry],
    carry: Carry,
    stages: int = 1,
) -> Carry:
    """Folds `visit(step, stage, turn, carry)` over the steps. It reads the first stream, calls `turn`, and reads the
    second. Each is fetched while the other is read, so that even one stage keeps a copy under way."""

    def stage_of(step: Any) -> Any:
        return lax.rem(step, stages) if stages > 1 else 0

    def fetch(stream: Stream, step: Any) -> None:
        @pl.when(step < steps)
        def _() -> None:
            for source, target in stream.copies(step, stage_of(step)):
                use.fetch(source, target, stream.arrived.at[stage_of(step)])

    def exchange(needed: Stream, step: Any, finished: Stream, later: Any) -> None:
        if is_portable():  # a wait for `cp.async` is for every copy that has been started
            use.wait(needed.arrived.at[stage_of(step)])
            fetch(finished, later)
        else:
            fetch(finished, later)
            use.wait(needed.arrived.at[stage_of(step)])

    first, second = streams
    for step in range(stages):
        fetch(first, step)
        if step < stages - 1:
            fetch(second, step)

    def one(step: Array, carry: Carry) -> Carry:
        exchange(first, step, second, step + stages - 1)
        return visit(step, stage_of(step), lambda: exchange(second, step, first, step + stages), carry)

    return lax.fori_loop(0, steps, one, carry)
