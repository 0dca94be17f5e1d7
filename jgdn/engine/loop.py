"""The thread that owns the device, the queue through which other threads reach it, and its watchdog."""

import logging
import os
import queue
import threading
from collections import deque
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import jax

from jgdn.device.runner import Runner
from jgdn.engine.multi_step import StepCounter
from jgdn.engine.output import Output
from jgdn.engine.results import Update
from jgdn.engine.stepper import Stepper
from jgdn.errors import FORKED, EngineError
from jgdn.schedule.request import Request
from jgdn.schedule.scheduler import Scheduler

log = logging.getLogger("jgdn")

_CHECKS = 20  # how often the watchdog checks in one timeout


class _IdleTask(NamedTuple):
    """Work that waits until no request is running, such as replacing the weights."""

    action: Callable[[], None]
    done: Future[None]


class Loop:
    """The engine's event loop. Its public methods may be called from any thread."""

    def __init__(self, runner: Runner, scheduler: Scheduler, counter: StepCounter, step_timeout: float) -> None:
        self.runner, self.scheduler, self.stats = runner, scheduler, scheduler.stats
        self.step_timeout = step_timeout
        self._error: EngineError | None = None
        self._outputs: dict[Request, Output] = {}  # every request that has not had its last update
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._backlog: deque[Output | _IdleTask] = deque()  # not begun yet
        self._submit_lock = threading.Lock()  # nothing is submitted after everyone has been told of the end
        self._stepper = Stepper(runner, scheduler, counter, self._outputs, partial(self.call, lambda: None))
        self._turn: object | None = None  # identifies the turn that is being taken
        self._ended = threading.Event()  # the thread has ended, or has been given up
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._run, name=runner.compiler.name, daemon=True)
        self._thread.start()
        threading.Thread(target=self._watch, name="jgdn-watchdog", daemon=True).start()

    @property
    def error(self) -> EngineError | None:
        return self._error if os.getpid() == self._process else EngineError(FORKED)

    def submit(self, output: Output) -> None:
        self._refuse_if_failed()  # first without the lock, which a fork may have copied while it was held
        with self._submit_lock:
            self._refuse_if_failed()
            self._outputs[output.request] = output
            self.call(partial(self._queue, output))

    def cancel(self, request: Request) -> None:
        self.call(partial(self._stepper.remove, request))

    def when_idle(self, action: Callable[[], None], first: Callable[[], None] = lambda: None) -> None:
        """Have the engine's thread do this once the requests so far have ended, and wait for it. `first` is
        done at once, and may end them sooner."""
        if threading.current_thread() is self._thread:
            raise EngineError("The engine's own thread cannot wait for the engine.")
        task = _IdleTask(action, Future())
        self._refuse_if_failed()

        def ask() -> None:
            first()
            self._queue(task)

        self.call(ask)
        try:
            while not futures.wait([task.done], 0.1).done:
                self._refuse_if_failed()
        finally:
            task.done.cancel()  # if it has not begun
        task.done.result()

    def pause(self, mode: str) -> None:
        """Returns once nothing runs. The open requests are ended ("abort"), finished ("wait") or preempted ("keep")."""

        def abort() -> None:
            for output in list(self._outputs.values()):
                self._stepper.abort(output)

        first = {"abort": abort, "keep": self.scheduler.pause, "wait": lambda: None}[mode]
        self.when_idle(self.scheduler.pause, first)

    def resume(self) -> None:
        def resume() -> None:
            if self.runner.unavailable_reason:  # the requests that it holds could not run
                raise EngineError(self.runner.unavailable_reason)
            self.scheduler.is_paused = False

        if self.scheduler.is_paused:
            self.when_idle(resume)

    def call(self, action: Callable[[], None]) -> None:
        """Have the engine's thread do this between two turns."""
        self._commands.put(action)

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        self._commands.put(None)
        if threading.current_thread() is not self._thread:
            self._ended.wait()

    def _refuse_if_failed(self) -> None:
        if error := self.error:
            raise EngineError(str(error)) from error

    def _run(self) -> None:
        jax.monitoring.register_event_duration_secs_listener(self._count_compilation)
        error, busy = EngineError("The engine is closed."), False
        try:
            while self._run_commands(wait=not busy) and not self._error:
                self._begin()
                self._turn = object()
                busy = self._stepper.turn() or (bool(self._backlog) and self._stepper.is_idle)
                self._turn = None
        except BaseException as cause:
            if not self._error:
                log.exception("The engine failed")
            error = EngineError(f"The engine failed: {cause!r}")
            error.__cause__ = cause
        self._end_requests(error)
        jax.monitoring.unregister_event_duration_listener(self._count_compilation)
        self._turn = object()  # closing waits for the device, so it is watched too
        try:
            self._stepper.close()
        finally:
            self._ended.set()

    def _queue(self, work: Output | _IdleTask) -> None:
        self._backlog.append(work)
        self._begin()

    def _begin(self) -> None:
        """Starts requests and idle tasks, in the order that they came."""
        while self._backlog:
            first = self._backlog[0]
            if isinstance(first, _IdleTask) and not first.done.cancelled() and not self._stepper.is_idle:
                return
            self._backlog.popleft()
            if isinstance(first, Output):
                if first.request in self._outputs:  # or it has been cancelled
                    self._stepper.add(first)
            elif first.done.set_running_or_notify_cancel():
                try:
                    first.done.set_result(first.action())
                except Exception as error:
                    first.done.set_exception(error)

    def _run_commands(self, *, wait: bool) -> bool:
        """Carry out what other threads have asked for. False if that is to close."""
        while wait or not self._commands.empty():
            if (command := self._commands.get()) is None:
                return False
            command()
            wait = False
        return True

    def _watch(self) -> None:
        """The watchdog. It counts its checks, not seconds, so a suspended process is not taken for a stuck one."""
        watched, checks = None, 0
        while not self._ended.wait(self.step_timeout / _CHECKS):
            turn = self._turn
            checks = checks + 1 if turn and turn is watched and not self.runner.compiler.busy else 0
            watched = turn
            if checks >= _CHECKS * self._stepper.steps_awaited:
                error = EngineError(f"A step did not return within {self.step_timeout:g} seconds (step_timeout).")
                log.error("%s The engine serves nothing more.", error)
                self._end_requests(error)
                self._ended.set()

    def _end_requests(self, error: EngineError) -> None:
        with self._submit_lock:
            self._error = self._error or error
            outputs = list(self._outputs.values())
            self._outputs.clear()
        self.stats.running = self.stats.waiting = 0
        for output in outputs:
            try:
                output.sink(Update((), output.usage(), error=self._error))
            except Exception:
                log.exception("A request's sink raised")

    def _count_compilation(self, event: str, duration_secs: float, **_: Any) -> None:
        ours = threading.current_thread().name.startswith(self.runner.compiler.name)
        self.stats.compilations_after_ready += ours and event == "/jax/core/compile/backend_compile_duration"
