"""The worker processes of grammars: python -m jgdn.text.grammar_worker FD.

A grammar can crash llguidance, or keep it busy for ever. So one process builds the vocabulary's tables, which takes
seconds, and then forks another for each grammar, which takes milliseconds. That one dies alone if it passes its
limits. grammar.py is the other end of the sockets.
"""

import contextlib
import faulthandler
import json
import os
import pickle
import resource
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from jgdn.text.escapes import MARK
from jgdn.text.lark import Format, Writer

LIMITS = LLParserLimits(verbose_errors=False)


def load_vocabulary(tokenizer: bytes, size: int, end_tokens: Sequence[int]) -> LLTokenizer:
    """llguidance's tables for a tokenizer.json. It encodes a grammar's literals, and must get back their exact bytes.

    So the tokenizer loses its normaliser, and its added tokens are renamed so that no text spells them.
    """
    source = json.loads(tokenizer)
    source["normalizer"] = None
    ordinary = source["model"]["vocab"]
    for token in source["added_tokens"]:
        name = f"<{MARK}{token['id']}>"
        if token["content"] in ordinary:
            ordinary[name] = ordinary.pop(token["content"])
        token |= {"content": name, "special": True}
    return LLTokenizer(json.dumps(source), n_vocab=size, eos_token=list(end_tokens))


class Matchers:
    """One grammar, with a matcher for each reply that it constrains. A fault is a ValueError."""

    def __init__(self, vocabulary: LLTokenizer, added: Mapping[str, int], wanted: Format) -> None:
        def enforceable(lark: str) -> bool:
            return not LLMatcher.validate_grammar_with_warnings(lark, vocabulary, limits=LIMITS)[0]

        self._fresh = LLMatcher(vocabulary, Writer(added, enforceable).grammar(wanted), log_level=0, limits=LIMITS)
        self._fresh.compute_bitmask()  # some faults show only now
        _check(self._fresh)
        self._end_tokens = vocabulary.eos_tokens
        self._started: dict[int, LLMatcher] = {}

    def masks(self, reply: int, taken: Sequence[int], paths: set[tuple[int, ...]]) -> dict[tuple[int, ...], bytes]:
        """The mask after each of these continuations that is allowed. Every prefix of one is among them."""
        if taken and reply not in self._started:
            self._started[reply] = self._fresh.deep_copy()
        matcher = self._started.get(reply, self._fresh)
        for token in taken:
            if token not in self._end_tokens:
                matcher.consume_token(token)
        masks: dict[tuple[int, ...], bytes] = {}

        def walk(path: tuple[int, ...]) -> None:
            masks[path] = mask = matcher.compute_bitmask()
            for draft in (longer[-1] for longer in paths if longer and longer[:-1] == path):
                if draft not in self._end_tokens and mask[draft // 8] >> draft % 8 & 1:
                    matcher.consume_token(draft)
                    walk((*path, draft))
                    matcher.rollback(1)

        walk(())
        _check(matcher)
        return masks

    def forget(self, reply: int) -> None:
        self._started.pop(reply, None)


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise ValueError(matcher.get_error())


def _serve(link: socket.socket, vocabulary: LLTokenizer, setup: Mapping[str, Any]) -> None:
    """In a forked process: compile one grammar, then answer calls of `Matchers`' methods until the socket closes."""
    _confine(link, setup["bytes"])
    stream: BinaryIO = link.makefile("rwb")  # type: ignore[assignment]

    def send(message: Any) -> None:
        pickle.dump(message, stream)
        stream.flush()

    def attempt(work: Callable[..., Any], *arguments: Any) -> Any:
        signal.alarm(setup["seconds"])  # it has no Python handler, so it ends the process wherever that is
        try:
            return work(*arguments)
        except (ValueError, RecursionError) as error:
            return ValueError(str(error)[:500])
        finally:
            signal.alarm(0)

    send(None)  # to say that it is alive
    matchers = attempt(Matchers, vocabulary, setup["added"], pickle.load(stream))
    send(matchers if isinstance(matchers, ValueError) else None)
    while True:
        method, *arguments = pickle.load(stream)
        send(attempt(getattr(matchers, method), *arguments))


def _confine(link: socket.socket, memory: int) -> None:
    def end_when_closed() -> None:
        poll = select.poll()
        poll.register(link, select.POLLHUP)
        poll.poll()
        os._exit(0)

    threading.Thread(target=end_when_closed, daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a crash may quote the grammar, which is not for the log
    faulthandler.enable(link.fileno(), all_threads=False)  # tells the other end that the grammar was the cause
    faulthandler.register(signal.SIGALRM, link.fileno(), all_threads=False, chain=True)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # only Linux has these
        limit = psutil.Process().memory_info().vms + memory
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out, this goes before the server


def main() -> None:
    # systemd sends this to the whole group, while the server drains. These processes end when their sockets close.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    control, setup = socket.socket(fileno=int(sys.argv[1])), pickle.load(sys.stdin.buffer)
    vocabulary = load_vocabulary(setup["tokenizer"], setup["size"], setup["end_tokens"])
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no child has to be waited for
    while descriptors := socket.recv_fds(control, 1, 1)[1]:  # none come once the server has gone
        with socket.socket(fileno=descriptors[0]) as link:
            if os.fork() == 0:
                try:
                    control.close()
                    _serve(link, vocabulary, setup)
                finally:
                    with contextlib.suppress(OSError):
                        link.send(b"crashed")  # as by a MemoryError
                    os._exit(0)


if __name__ == "__main__":
    main()
