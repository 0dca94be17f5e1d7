"""The kernels of `jgdn.load`'s model, whose programs are the user's own."""

import functools
import logging
import threading
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jgdn.pallas.cards import Card
from jgdn.pallas.kernels import REFERENCES, KernelCall, Kernels, kernel_card
from jgdn.pallas.op import Op
from jgdn.pallas.xla import GPU_OPTIONS

log = logging.getLogger("jgdn")


class TrainingKernels(Kernels):
    """Only those with a backward kernel. Each is checked, with its gradients, when it is first traced."""

    def __init__(self, card: Card) -> None:
        super().__init__(card)
        self._checked: set[Hashable] = set()
        self._said: set[str] = set()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _of_card, (self.card,)

    def __call__(self, op: Op, *arguments: Any, **constants: Any) -> Any:
        if not op.has_backward_kernel:
            return op.reference(*arguments, **constants)
        if _is_partitioned_by_xla(arguments):
            self._warn(f"Running {op.name} on XLA, which is slower: its kernels need a mesh whose axes are explicit.")
            return op.reference(*arguments, **constants)
        with self._lock:
            while True:
                outputs = super().__call__(op, *arguments, **constants)
                if self._new_choices_pass():
                    break
        if reason := self.fallbacks.get(op.name):
            self._warn(f"Running {op.name} on XLA, which is slower: {reason}.")
        else:
            for candidate in self.failed.keys() & op.candidates:
                self._warn(f"Running {op.name} on a slower kernel: {self.failed[candidate]}.")
        return outputs

    def _new_choices_pass(self) -> bool:
        faults = {}
        for key in self.choices.keys() - self._checked:
            with ThreadPoolExecutor(1) as thread:  # in which the caller's trace and mesh are not in force
                if fault := thread.submit(self.choices[key].fault, self.measure).result():
                    faults[self.choices[key].candidate] = fault
            self._checked.add(key)
        self.failed |= faults
        return not faults

    @staticmethod
    def measure(choice: KernelCall) -> float:
        seed = np.uint32(0)  # an argument, or XLA would fold the noise
        return float(jax.jit(choice.error, compiler_options=GPU_OPTIONS)(seed))

    def _warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning(message)


def _is_partitioned_by_xla(arguments: Any) -> bool:
    """XLA cannot split a kernel, so every device would run all of it."""
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arguments)]
    return any(mesh.shape[axis] > 1 for mesh in meshes for axis in mesh.auto_axes)


@functools.cache
def _of_card(card: Card) -> TrainingKernels:
    return TrainingKernels(card)


def training_kernels(device: Any, dtype: Any) -> Kernels:
    """All models on one kind of card share theirs, and so their checks."""
    card = kernel_card("auto", device, dtype)
    return _of_card(card) if card else REFERENCES
