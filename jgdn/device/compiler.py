"""Compiles programs side by side, and checks every kernel in one against its reference before it is used."""

import logging
import os
import threading
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import loky
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jgdn.device.store import Store
from jgdn.errors import EngineError
from jgdn.pallas import reuse
from jgdn.pallas.cards import Card
from jgdn.pallas.kernels import KernelCall, Kernels
from jgdn.pallas.op import Candidate
from jgdn.pallas.xla import GPU_OPTIONS

log = logging.getLogger("jgdn")

_CAPTURED = "xla_gpu_enable_command_buffer"


def graph_options(devices: int, is_loop: bool) -> dict[str, str]:
    """What a CUDA graph may hold, where XLA's own list would cut a step into pieces. The user's XLA_FLAGS come first.

    Without loops, the host is asked after each turn whether to go on. But CUDA takes only some kinds of work in the
    body of a loop or a branch, and NCCL may record others, so a graph with collectives has neither.
    """
    if _CAPTURED in os.environ.get("XLA_FLAGS", "") or (devices == 1 and not is_loop):
        return {}
    more = "COLLECTIVES" if devices > 1 else "CONDITIONAL,WHILE"
    return {_CAPTURED: f"CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,FUSION,{more}"}


class Program(NamedTuple):
    key: tuple[Any, ...]
    function: Callable[..., Any]  # takes the `Kernels` to run its ops on, and then the arguments
    arguments: tuple[Any, ...]  # abstract
    outputs: Any  # their shardings
    donated: tuple[int, ...] = ()
    keep_unused: bool = False
    is_loop: bool = False

    def trace(self, kernels: Kernels) -> Any:
        def run(*arguments: Any) -> Any:
            return self.function(kernels, *arguments)

        run.__name__ = self.key[0]
        options: dict[str, Any] = {"donate_argnums": self.donated, "keep_unused": self.keep_unused}
        return jax.jit(run, out_shardings=self.outputs, **options).trace(*self.arguments)


class Compiler:
    def __init__(
        self,
        mesh: Mesh,
        *,
        exact: bool,
        xla_options: Mapping[str, Any] | None = None,
        card: Card | None = None,
        strict: bool = False,
        store: Store | None = None,
        identity: str = "",
    ) -> None:
        """`exact` keeps float32 matmuls from being rounded to TensorFloat-32. With a `card`, ops run on its kernels,
        and with `strict` it is an error if one cannot. `identity` must say all about the programs that the package's
        source, their keys and their arguments do not."""
        self._mesh, self._exact, self._card, self._strict, self._store = mesh, exact, card, strict, store
        self._on_gpu = mesh.devices.flat[0].platform == "gpu"
        self._options = {**(GPU_OPTIONS if self._on_gpu else {}), **(xla_options or {})}
        self._identity = repr((identity, exact, card, self._options))
        self.fallbacks: dict[str, str] = {}  # ops that run on XLA for want of a kernel, and why
        self._failed: dict[Candidate, str] = {}
        self._mentioned: set[Candidate] = set()
        self._checks: dict[Hashable, Future[None]] = {}
        self._started: list[Future[Any]] = []
        self._closed, self._lock, self._running_a_check = False, threading.Lock(), threading.Lock()
        self.name = f"jgdn-{id(self):x}"  # starts the name of each thread that works for its engine
        # With workers, a program's thread mostly waits: for them to lower its kernels, and then for their checks.
        self._threads = ThreadPoolExecutor(loky.cpu_count() + 3 * reuse.WORKERS.most * bool(card), self.name)
        self._checkers = ThreadPoolExecutor(loky.cpu_count(), self.name)

    @property
    def backend(self) -> str:
        return "xla" if self._card is None else "pallas+xla" if self.fallbacks else "pallas"

    @property
    def busy(self) -> bool:
        return not all(future.done() for future in self._started)

    def start(self, program: Program) -> Future[Any]:
        self._started.append(self._threads.submit(self._build, program))
        self._started[-1].add_done_callback(lambda _: None if self.busy else reuse.WORKERS.dismiss())
        return self._started[-1]

    def close(self) -> None:
        self._closed = True
        for pool in (self._threads, self._checkers):
            pool.shutdown(wait=False, cancel_futures=True)

    def _build(self, program: Program) -> Any:
        """A program is stored only once its kernels have passed, so one that is found needs no check."""
        placed = jax.tree.map(lambda x: (x.shape, str(x.dtype), x.sharding.spec), program.arguments)
        identity = repr((self._identity, program.key, placed))
        if found := self._store and self._store.load(identity):
            self._report(found[1])
            return found[0]
        options = self._options | (
            graph_options(self._mesh.size, program.is_loop) if self._card and self._on_gpu else {}
        )
        while True:
            kernels = Kernels(self._card, self._failed)
            lowered = self._lower(program, kernels)
            checks = [self._check_once(key, choice) for key, choice in kernels.choices.items()]
            try:
                compiled, error = lowered.compile(options or None), None
            except Exception as cause:  # if a kernel is at fault, its check says which
                error = cause
            for check in checks:
                check.result()
            if not any(choice.candidate in self._failed for choice in kernels.choices.values()):
                break
        if error:
            raise error
        self._report(kernels.fallbacks)
        self._report_replaced(kernels)
        if self._store and not kernels.failed:
            self._store.save(identity, compiled, kernels.fallbacks)
        return compiled

    def _lower(self, program: Program, kernels: Kernels) -> Any:
        with jax.default_matmul_precision("highest" if self._exact else None):
            if self._closed:
                raise CancelledError
            return program.trace(kernels).lower()

    def _check_once(self, key: Hashable, choice: KernelCall) -> Future[None]:
        with self._lock:
            if key not in self._checks:
                self._checks[key] = self._checkers.submit(self._check, choice)
            return self._checks[key]

    def _check(self, choice: KernelCall) -> None:
        if fault := choice.fault(self._measure):
            self._failed.setdefault(choice.candidate, fault)

    def _measure(self, choice: KernelCall) -> float:
        whole = NamedSharding(self._mesh, P())
        shared = jax.shard_map(choice.error, mesh=self._mesh, in_specs=P(), out_specs=P(), check_vma=False)
        seed = jax.ShapeDtypeStruct((), np.uint32, sharding=whole)  # an argument, or XLA would fold the noise
        lowered = self._lower(Program(("check",), lambda _, seed: shared(seed), (seed,), whole), Kernels())
        compiled = lowered.compile(self._options or None)
        with self._running_a_check:  # each takes up to a gigabyte
            return float(compiled(np.uint32(0)))

    def _report(self, fallbacks: dict[str, str]) -> None:
        for op, reason in fallbacks.items():
            if self._strict:
                raise EngineError(f"{op} cannot run on the Pallas kernels: {reason}.")
            with self._lock:
                if op not in self.fallbacks:
                    log.warning("Running %s on XLA, which is slower: %s.", op, reason)
                    self.fallbacks[op] = reason

    def _report_replaced(self, kernels: Kernels) -> None:
        """A kernel that failed and gave way to another one, which leaves no fallback to report."""
        with self._lock:
            for choice in kernels.choices.values():
                for candidate in set(choice.op.candidates) & kernels.failed.keys() - self._mentioned:
                    log.warning("Running %s, which is slower: %s.", choice.candidate.name, kernels.failed[candidate])
                    self._mentioned.add(candidate)
