"""What an op is: a reference that defines it, the kernels that may stand in for that, and a way to compare them."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jgdn.pallas import hopper, portable
from jgdn.pallas.activation import Activation
from jgdn.pallas.cards import Card
from jgdn.pallas.gradients import with_gradients
from jgdn.pallas.noise import Noise

ROUNDED = 6e-2  # the tolerance where activations pass through FP8: each rounding costs about 2.7%


class Gradient(NamedTuple):
    """A kernel's two passes, as `jax.custom_vjp` has them. Each also takes the call's constants."""

    forward: Callable[..., Any]  # (*arguments) -> the output, and what it keeps for `backward`
    backward: Callable[..., Any]  # (what was kept, the output's gradient, *arguments) -> theirs, or None for zeros


@dataclass(frozen=True)
class Candidate:
    run: Callable[..., Any]  # has the reference's signature
    cards: tuple[str, ...]  # the compute capabilities that it runs on
    needs: Callable[..., dict[str, bool]]  # for a call: each thing that it needs, and whether the call has it
    gradient: Gradient | None = None

    @property
    def is_portable(self) -> bool:
        return self.cards == portable.CARDS

    def runs_on(self, card: Card) -> bool:
        return card.capability in self.cards and (self.is_portable or not card.only_portable)

    @property
    def name(self) -> str:
        return f"{'portable' if self.is_portable else 'hopper'}.{self.run.__name__}"

    def unmet(self, *arguments: Any, **constants: Any) -> list[str]:
        return [need for need, met in self.needs(*arguments, **constants).items() if not met]


def on_every_card(
    run: Callable[..., Any], needs: Callable[..., dict[str, bool]], gradient: Gradient | None = None
) -> tuple[Candidate, Candidate]:
    """One kernel, lowered for Hopper and as a portable one. It can tell which by `cards.is_portable`."""
    return Candidate(run, hopper.CARDS, needs, gradient), Candidate(run, portable.CARDS, needs, gradient)


def on_xla(reference: Callable[..., Any]) -> tuple[Candidate]:
    """For an op that is meant to run its reference, which is then no fallback."""
    return (Candidate(reference, portable.CARDS, lambda *_, **__: {}),)


class Example(NamedTuple):
    arguments: tuple[Any, ...]
    defined: Callable[[Any], Any] = lambda outputs: outputs  # the part of the outputs that the op's contract fixes


def random_like(noise: Noise, *arguments: Any) -> tuple[Any, ...]:
    """Random values for arrays, and for the typed values that can make their own."""

    def is_typed(x: Any) -> bool:
        return hasattr(x, "random")

    return jax.tree.map(lambda x: x.random(noise) if is_typed(x) else noise.like(x), arguments, is_leaf=is_typed)


def any_values(noise: Noise, *arguments: Any) -> Example:
    return Example(random_like(noise, *arguments))


@dataclass(frozen=True, eq=False)
class Op:
    """Its positional arguments are trees of arrays, and its keywords are constants."""

    name: str
    reference: Callable[..., Any]
    candidates: tuple[Candidate, ...]  # the best first. One that runs the reference says that XLA is the best there
    tolerance: float = 2e-2
    # Inputs for a check, given a call's abstract arguments. They have its shapes, less the size of any pool.
    example: Callable[..., Example] = any_values
    # Calls that agree in this share one check. By default they must agree in every shape.
    variant: Callable[..., Hashable] | None = None

    @property
    def has_backward_kernel(self) -> bool:
        return any(candidate.gradient for candidate in self.candidates)

    def error(self, run: Callable[..., Any], *abstract: Any, seed: Any = 0, **constants: Any) -> jax.Array:
        """The worst relative error among the outputs of `run` on an example, and its gradients if it has a kernel."""
        reference = self.reference
        if self.has_backward_kernel:
            reference, run = with_gradients(reference, seed + 1), with_gradients(run, seed + 1)
        arguments, defined = self.example(Noise(seed), *abstract)
        arguments = jax.lax.optimization_barrier(arguments)  # or XLA would make the noise again wherever it is read
        want = defined(_widened(reference(*arguments, **constants)))
        # The reference goes first: a kernel may read weights without waiting for whatever has just made them.
        arguments, want = jax.lax.optimization_barrier((arguments, want))
        got = defined(_widened(run(*arguments, **constants)))
        norm = jnp.linalg.vector_norm
        return jnp.stack(jax.tree.leaves(jax.tree.map(lambda a, b: norm(a - b) / (norm(b) + 1e-30), got, want))).max()


def _widened(outputs: Any) -> Any:
    def widen(x: Any) -> jax.Array:
        return x.rounded() if isinstance(x, Activation) else x.astype(jnp.float32)

    return jax.tree.map(widen, outputs, is_leaf=lambda x: isinstance(x, Activation))
