"""The engine's one client: it submits built requests, for Python and the server alike, and owns their grammars."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial

from jgdn.engine.loop import Loop
from jgdn.engine.output import Output, Sink
from jgdn.engine.results import Update, Usage
from jgdn.errors import EngineError
from jgdn.schedule.request import Limits, Origin, Request
from jgdn.text.builder import GenerationRequest
from jgdn.text.grammar import Grammar, GrammarCompiler, GrammarConstraint
from jgdn.text.restriction import Constraint, RestrictedConstraint
from jgdn.text.tokenizer import Tokenizer

MAX_COMPILING = 4  # grammars at a time


class Submission:
    """Numbered requests with one format, which share a grammar and are cancelled together."""

    def __init__(self, requests: Iterable[tuple[int, GenerationRequest]], sink: Callable[[int, Update], None]) -> None:
        self.pending, self.sink = deque(requests), sink
        first = self.pending[0][1] if self.pending else None
        self.origin, self.priority = Origin.new(first.caller if first else None), first.params.priority if first else 0
        self.running: dict[int, Request] = {}
        self.started: Future[Exception | None] = Future()  # done once its grammar has compiled, with the error if not
        self.started.set_running_or_notify_cancel()  # so that a waiter cannot cancel it


class Client:
    """Safe to share between threads.

    A grammar is a process, and a constrained request holds token masks from the moment it is queued. So both wait here
    until they are close to a slot in the engine. They keep their time of arrival, and so their turn.
    """

    def __init__(self, loop: Loop, tokenizer: Tokenizer, limits: Limits, max_num_seqs: int) -> None:
        self._loop, self._tokenizer, self._limits = loop, tokenizer, limits
        self._window = 2 * max_num_seqs  # the most grammars, and the most queued requests for each
        self._compiler = GrammarCompiler(tokenizer, limits.vocab_size, limits.end_tokens)
        self._waiting: list[Submission] = []  # for a grammar
        self._grammars: dict[Submission, Grammar] = {}
        self._lock = threading.RLock()

    @property
    def held_back(self) -> int:
        """The requests that wait here."""
        return sum(len(submission.pending) for submission in [*self._waiting, *list(self._grammars)])

    def is_queued(self, submission: Submission) -> bool:
        """Whether its grammar is waiting to be compiled, which under load can take as long as any other wait."""
        return submission in self._waiting

    def submit(
        self, requests: Iterable[tuple[int, GenerationRequest]], sink: Callable[[int, Update], None]
    ) -> Submission:
        """Returns at once. `sink` gets each update with its request's number, on another thread, and must not block."""
        if error := self._loop.error:  # before taking the lock, which a fork may have copied while it was held
            raise EngineError(str(error)) from error
        submission = Submission(requests, sink)
        try:
            if submission.pending and submission.pending[0][1].format:
                self._waiting.append(submission)
                self._compile_next()
            else:
                self._feed(submission, None)
        except BaseException:
            self.cancel(submission)
            raise
        return submission

    def cancel(self, submission: Submission) -> None:
        """Frees its slots within a step, and its grammar. Harmless once it has finished."""
        with self._lock:
            self._end(submission)
            self._compile_next()

    def enqueue(
        self, request: GenerationRequest, sink: Sink, constraint: Constraint | None, origin: Origin | None = None
    ) -> Request:
        """Puts one request in the engine's queue."""
        optional = request.images, origin, request.prediction, request.adapter
        queued = Request(request.prompt, request.params, self._limits, *optional)
        if request.restriction:
            constraint = RestrictedConstraint(request.restriction, constraint)
        self._loop.submit(Output(queued, self._tokenizer, sink, constraint))
        return queued

    def close(self) -> None:
        self._compiler.close()

    def _compile_next(self) -> None:
        with self._lock:
            while self._waiting and len(self._grammars) < self._window:
                if sum(not grammar.compiled.done() for grammar in list(self._grammars.values())) >= MAX_COMPILING:
                    return
                self._waiting.remove(submission := self._next_to_compile())
                try:
                    if submission.pending and (format := submission.pending[0][1].format):  # or it was cancelled
                        grammar = self._grammars[submission] = self._compiler.compile(format)
                        grammar.compiled.add_done_callback(partial(self._advance, submission))
                except Exception as error:
                    self._end(submission, error)

    def _next_to_compile(self) -> Submission:
        """By priority, then for the caller who has the fewest grammars, then the oldest."""
        held = Counter(submission.origin.caller for submission in self._grammars)
        return min(self._waiting, key=lambda s: (s.priority, held[s.origin.caller]))

    def _advance(self, submission: Submission, compiled: Future[None]) -> None:
        """Called when its grammar has compiled, and when one of its requests has ended."""
        with self._lock:
            if submission not in self._grammars:  # it was cancelled
                return
            try:
                compiled.result()
                self._feed(submission, self._grammars[submission])
            except Exception as error:
                self._end(submission, error)
            if not submission.running:
                self._end(submission)
            self._compile_next()

    def _feed(self, submission: Submission, grammar: Grammar | None) -> None:
        while submission.pending and not (grammar and len(submission.running) >= self._window):
            (number, request), constraint = submission.pending.popleft(), grammar.constraint() if grammar else None
            sink = partial(self._deliver, submission, number, constraint)
            submission.running[number] = self.enqueue(request, sink, constraint, submission.origin)
        if not submission.started.done():
            submission.started.set_result(None)

    def _deliver(
        self, submission: Submission, number: int, constraint: GrammarConstraint | None, update: Update
    ) -> None:
        submission.sink(number, update)
        if update.finish_reason or update.error:
            with self._lock:
                submission.running.pop(number, None)
                if constraint and (grammar := self._grammars.get(submission)):
                    constraint.release()
                    self._advance(submission, grammar.compiled)

    def _end(self, submission: Submission, error: Exception | None = None) -> None:
        submission.pending.clear()
        while submission.running:
            self._loop.cancel(submission.running.popitem()[1])
        if grammar := self._grammars.pop(submission, None):
            grammar.close()
        if error:
            submission.sink(0, Update((), Usage(), error=error))
        if not submission.started.done():
            submission.started.set_result(error)
