"""Chooses what runs each op while a program is traced, and notes what it chose."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jgdn.errors import EngineError
from jgdn.pallas import portable
from jgdn.pallas.cards import Card
from jgdn.pallas.gradients import differentiable
from jgdn.pallas.op import Candidate, Op
from jgdn.pallas.reuse import Refused, lowered_once


class KernelCall(NamedTuple):
    """A kernel that was chosen for a call, and is to be checked before it is trusted."""

    op: Op
    candidate: Candidate
    kernel: Callable[..., Any]  # the candidate, as it is lowered for this card
    arguments: tuple[Any, ...]  # abstract
    constants: dict[str, Any]

    def error(self, seed: Any = 0) -> jax.Array:
        return self.op.error(self.kernel, *self.arguments, seed=seed, **self.constants)

    def fault(self, measure: Callable[["KernelCall"], float]) -> str | None:
        """A kernel fails by a wrong result, or by a refusal of the compiler or the device. Other errors are bugs."""
        try:
            if (error := measure(self)) < self.op.tolerance:
                return None
            cause = f"its result is off by {error:.2g} of the reference's"
        except (Refused, jax.errors.JaxRuntimeError) as refusal:
            cause = str(refusal)
        return f"{self.candidate.name} failed its check: {cause}"


class Kernels:
    """`kernels(op, *arguments)` runs the first candidate that serves the call on this card, or else the reference."""

    def __init__(self, card: Card | None = None, failed: Mapping[Candidate, str] | None = None) -> None:
        self.card = card  # with none, every op runs its reference
        self.failed = dict(failed or {})  # candidates that are not to be used, and why
        self.choices: dict[Hashable, KernelCall] = {}
        self.fallbacks: dict[str, str] = {}  # ops that ran their reference for want of a kernel, and why

    def __call__(self, op: Op, *arguments: Any, **constants: Any) -> Any:
        if self.card is None:
            return op.reference(*arguments, **constants)
        reasons = []
        for candidate in op.candidates:
            if not candidate.runs_on(self.card):
                continue
            if unmet := candidate.unmet(*arguments, **constants):
                reasons.append(f"{candidate.name} needs {' and '.join(unmet)}")
                continue
            if candidate.run is op.reference:
                return op.reference(*arguments, **constants)
            if candidate not in self.failed:
                try:
                    return self._run(op, candidate, arguments, constants)
                except Refused as error:
                    self.failed[candidate] = f"{candidate.name} cannot be lowered: {error}"
            reasons.append(self.failed[candidate])
        self.fallbacks.setdefault(op.name, "; ".join(reasons) or "no kernel is written for this card")
        return op.reference(*arguments, **constants)

    def serves(self, op: Op, *arguments: Any, **constants: Any) -> bool:
        """Whether a kernel would take this call."""
        usable = (each for each in op.candidates if self.card and each.runs_on(self.card) and each not in self.failed)
        return any(not candidate.unmet(*arguments, **constants) for candidate in usable)

    def _run(self, op: Op, candidate: Candidate, arguments: Any, constants: dict[str, Any]) -> Any:
        assert self.card is not None
        lowered = partial(lowered_once, processors=self.card.processors if candidate.is_portable else None)
        kernel = lowered(candidate.run)
        if candidate.gradient:
            kernel = differentiable(kernel, *map(lowered, candidate.gradient))
        outputs = kernel(*arguments, **constants)
        abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
        variant = op.variant(*abstract) if op.variant else repr(abstract)
        self.choices.setdefault(
            (candidate, variant, *constants.items()), KernelCall(op, candidate, kernel, abstract, constants)
        )
        return outputs


REFERENCES = Kernels()


def obstacle(device: Any, dtype: Any) -> str | None:
    """Why no kernel can run at all, if none can."""
    if device.platform != "gpu":
        return f"the device is a {device.platform.upper()}"
    if getattr(device, "compute_capability", None) not in portable.CARDS:
        return f"they need an NVIDIA GPU from Ampere to Blackwell, and this is {device.device_kind}"
    if jax.__version_info__ < (0, 12, 1):
        return f"they need jax 0.12.1 or later, on Python 3.12 or later, and this is jax {jax.__version__}"
    return None if dtype == jnp.bfloat16 else f"they compute in bfloat16, not {jnp.dtype(dtype).name}"


def kernel_card(choice: str, device: Any, dtype: Any) -> Card | None:
    """The card whose kernels are to run, or None for XLA alone."""
    if choice == "xla":
        return None
    if reason := obstacle(device, dtype):
        if choice != "auto":
            raise EngineError(f"The Pallas kernels cannot run: {reason}.")
        return None
    import jax.experimental.pallas.mosaic_gpu  # noqa: F401 (a kernel lowered elsewhere finds its runtime through this)

    return Card(str(device.compute_capability), device.core_count, only_portable=choice == "portable")
