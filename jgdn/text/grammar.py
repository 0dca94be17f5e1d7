"""Grammars for structured output and tool calls. Each runs in a process of its own: see grammar_worker.py."""

import contextlib
import itertools
import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from jgdn.errors import EngineError, RequestError
from jgdn.text.lark import Format
from jgdn.text.restriction import Paths
from jgdn.text.tags import END_THINK
from jgdn.text.tokenizer import Tokenizer

MAX_SECONDS = 4  # to compile a grammar, or to say what one step may write
MAX_MEMORY = 192 * 2**20
KILLED = "The process that enforces this request's grammar was killed, or could not start. Send the request again."


class GrammarCompiler:
    """Compiles grammars for one vocabulary. Safe to share between threads. The first grammar starts the worker."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Sequence[int]) -> None:
        self._tokenizer, self._vocab_size, self._end_tokens = tokenizer, vocab_size, tuple(end_tokens)
        self._lock = threading.Lock()
        self._worker: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._closed = False

    def compile(self, wanted: Format) -> "Grammar":
        """Starts compiling, and returns at once. A grammar that cannot be enforced fails its `compiled` future."""
        param, end_think = wanted.param, self._tokenizer.added.get(END_THINK)
        if not self._tokenizer.serialised or not self._end_tokens:
            raise RequestError(f"{param} needs a model with a tokenizer and an end token.", param)
        if wanted.thinking and end_think is None:
            raise RequestError(f"{param} needs thinking turned off: this model has no {END_THINK} token.", param)
        while_thinking = np.full(-(-self._vocab_size // 32), -1, np.int32)
        for token in self._end_tokens:  # ending there would leave the reply with no answer
            while_thinking.view(np.uint32)[token // 32] &= ~np.uint32(1 << token % 32)
        return Grammar(wanted, self._fork, end_think if wanted.thinking else None, while_thinking)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._stop()

    def _fork(self, link: socket.socket) -> None:
        """Have a new process serve the other end of this socket."""
        with self._lock:
            if self._closed:
                raise EngineError("The engine is closed.")
            if self._worker is None or self._worker[0].poll() is not None:
                self._stop()
                self._worker = self._start()
            socket.send_fds(self._worker[1], [b"."], [link.fileno()])

    def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        setup = {"tokenizer": self._tokenizer.serialised, "size": self._vocab_size, "added": self._tokenizer.added}
        setup |= {"end_tokens": self._end_tokens, "seconds": MAX_SECONDS, "bytes": MAX_MEMORY}
        paths = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[2])]  # the working folder may have changed
        control, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "jgdn.text.grammar_worker", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
                start_new_session=True,  # Ctrl-C is for the server, whose open requests still need their grammars
            )
        assert process.stdin
        with process.stdin:
            process.stdin.write(pickle.dumps(setup))
        return process, control

    def _stop(self) -> None:
        if self._worker:
            process, control = self._worker
            control.close()
            process.kill()
            process.wait()
            self._worker = None


class Grammar:
    """One grammar's process, and the thread that waits for it. `close` ends both."""

    def __init__(
        self, wanted: Format, fork: Callable[[socket.socket], None], end_think: int | None, while_thinking: np.ndarray
    ) -> None:
        self.end_think, self.while_thinking = end_think, while_thinking
        self._param = wanted.param
        self._numbers = itertools.count()
        self._link, theirs = socket.socketpair()
        self._stream = self._link.makefile("rwb")
        self._thread = ThreadPoolExecutor(1, "grammar")
        self.compiled = self._thread.submit(self._compile, wanted, fork, theirs)

    def constraint(self) -> "GrammarConstraint":
        return GrammarConstraint(self, next(self._numbers))

    def ask(self, *call: Any, then: Callable[[Any], Any] = lambda answer: answer) -> Future[Any]:
        return self._thread.submit(lambda: then(self._exchange(call)))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._link.shutdown(socket.SHUT_RDWR)  # this ends the process, and wakes the thread
        with contextlib.suppress(RuntimeError):  # the interpreter is exiting
            self._thread.submit(self._release)
        self._thread.shutdown(wait=False)

    def _release(self) -> None:
        with self._link, contextlib.suppress(OSError):
            self._stream.close()

    def _compile(self, wanted: Format, fork: Callable[[socket.socket], None], theirs: socket.socket) -> None:
        try:
            with theirs:
                fork(theirs)
            pickle.load(self._stream)
        except (EOFError, OSError) as error:
            raise EngineError(KILLED) from error
        self._exchange(wanted)

    def _exchange(self, message: Any) -> Any:
        """A process that its grammar crashes writes a report, which is no pickle. One that is killed writes nothing."""
        with contextlib.suppress(OSError):
            pickle.dump(message, self._stream)
            self._stream.flush()
        limits = f"a grammar's limits of {MAX_SECONDS} seconds a step and {MAX_MEMORY >> 20} MiB"
        try:
            crashed = self._link.recv(1, socket.MSG_PEEK) not in (pickle.PROTO, b"")
            answer = ValueError(f"it is too complex for {limits}.") if crashed else pickle.load(self._stream)
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            raise EngineError(KILLED) from error
        if isinstance(answer, ValueError):
            raise RequestError(f"{self._param} cannot be enforced: {answer}", self._param)
        return answer


class GrammarConstraint:
    """One reply's `Constraint`. The thinking needs no grammar, so its masks are made here."""

    def __init__(self, grammar: Grammar, number: int) -> None:
        self._grammar, self._number = grammar, number
        self._end_think = grammar.end_think  # None once the thinking is over

    def masks(self, taken: Sequence[int], drafts: Paths) -> Future[np.ndarray]:
        taken, paths = [*map(int, taken)], dict(enumerate([(), *drafts]))  # of the rows that the grammar decides
        if self._end_think in taken:
            taken, self._end_think = taken[taken.index(self._end_think) + 1 :], None
        masks = np.tile(self._grammar.while_thinking, (len(paths), 1))
        if (end := self._end_think) is not None:
            taken, paths = [], {row: path[path.index(end) + 1 :] for row, path in paths.items() if end in path}
        if not paths:
            done: Future[np.ndarray] = Future()
            done.set_result(masks)
            return done

        def fill(found: dict[tuple[int, ...], bytes]) -> np.ndarray:
            for row, path in paths.items():
                if path in found:
                    masks[row] = np.frombuffer(found[path], np.int32, masks.shape[1])  # it may have a spare word
            return masks

        return self._grammar.ask("masks", self._number, taken, set(paths.values()), then=fill)

    def release(self) -> None:
        """Frees the state of a reply that has ended."""
        with contextlib.suppress(RuntimeError):  # the interpreter is exiting
            self._grammar.ask("forget", self._number)
