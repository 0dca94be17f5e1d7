"""Splits a chat reply into thinking, answer and tool calls as its text arrives.

What cannot be read as a call is text, so nothing is dropped, and the result does not depend on where the text was cut.
"""

import math
from collections.abc import Callable

from jgdn.text.calls import CallReader, Head
from jgdn.text.events import Arguments, CallClosed, CallCutOff, CallOpened, End, Event, Text, Thinking
from jgdn.text.prose import Prose
from jgdn.text.reader import SPACE, Emit, Parsing, Reader
from jgdn.text.tags import END_THINK, FUNCTION, THINK, TOOL_CALL, Markers
from jgdn.text.tools import ToolUse

_CALL_STARTS = Markers((TOOL_CALL, FUNCTION))
_THINKING_ENDS = Markers((END_THINK,))
_THINKING_ENDS_OR_CALL_STARTS = Markers((END_THINK, TOOL_CALL, FUNCTION))


class ReplyParser:
    """One reply. `feed` takes each token's text and `end` says why there is no more. Both return the events completed.

    `thinking` says that the prompt left the thinking open. If `end_think` is the id of </think>, only that token
    closes it: the same letters spelt out are part of the thinking, as they are for the grammar.
    `verbatim` says that the answer is structured output, so a tag inside it is only text.
    `exact` says that a call's values are read by its syntax alone, as when a grammar enforces that.
    """

    _may_open_thinking = True  # where the prompt has not

    def __init__(
        self, *, thinking: bool, use: ToolUse, end_think: int | None = None, verbatim: bool = False, exact: bool = False
    ) -> None:
        self.thinking, self.thinking_tokens = thinking, 0
        self._use, self._end_think, self._verbatim = use, end_think, verbatim
        self._thinking_ends_from = 0 if end_think is None else math.inf  # a position in the text
        self._read = Reader()
        self._calls = CallReader(self._read, use, exact=exact)
        self._called = self._cut_off = False
        self._reason, self._interrupted = "", False
        self._events: list[Event] = []
        self._parsing = self._reply()

    def feed(self, text: str, token: int | None = None) -> list[Event]:
        if token == self._end_think:
            self._thinking_ends_from = min(self._thinking_ends_from, self._read.length)
        self._read.add(text)
        was_thinking, events = self.thinking, self._resume()
        self.thinking_tokens += was_thinking or self.thinking
        return events

    def end(self, reason: str, *, interrupted: bool = False) -> list[Event]:
        """Ends the reply with the engine's `reason`. `interrupted` says that a stop string ended it."""
        self._reason, self._interrupted, self._read.ended = reason, interrupted, True
        events = self._resume()
        if reason == "stop":
            reason = "length" if self._cut_off else "tool_calls" if self._called else "stop"
        return [*events, End(reason)]

    def _resume(self) -> list[Event]:
        self._events = []
        next(self._parsing, None)
        return self._events

    def _emitter(self, kind: Callable[[str], Event]) -> Emit:
        return lambda text: text and self._events.append(kind(text))  # type: ignore[func-returns-value]

    def _reply(self) -> Parsing[None]:
        read = self._read
        may_open = self._may_open_thinking and not self.thinking and not self._verbatim
        if may_open and (yield from read.look(read.take(THINK))):
            self.thinking = bool((yield from read.take(THINK)))
        if self.thinking:
            yield from self._thoughts()
        if self._use.tools and not (self._verbatim and not (yield from read.look(read.take(TOOL_CALL, after=SPACE)))):
            yield from self._answer()
        else:
            yield from read.until(None, self._emitter(Text))

    def _thoughts(self) -> Parsing[None]:
        read, prose = self._read, Prose(self._emitter(Thinking), "\n")
        markers = _THINKING_ENDS_OR_CALL_STARTS if self._use.tools else _THINKING_ENDS
        yield from read.skip("\n")
        while tag := (yield from read.until(markers, prose.add)):
            if tag == END_THINK and read.position >= self._thinking_ends_from:
                self.thinking = False
                read.drop(tag)
                yield from read.skip("\n")
                return
            if tag != END_THINK and (yield from read.look(self._head(prose))):
                # Models forget to close the thinking before a call. If they close it later, the call was a thought.
                if not (yield from read.look(self._thinking_ends())) and self._reason == "stop":
                    self.thinking = False
                    return
                markers = _THINKING_ENDS
            prose.add(read.drop(tag))
        prose.finish()

    def _thinking_ends(self) -> Parsing[bool]:
        while (yield from self._read.until(_THINKING_ENDS, _discard)):
            if self._read.position >= self._thinking_ends_from:
                return True
            self._read.drop(END_THINK)
        return False

    def _answer(self) -> Parsing[None]:
        read, prose = self._read, Prose(self._emitter(Text), SPACE)
        while tag := (yield from read.until(_CALL_STARTS, prose.add)):
            start, position = read.mark(), read.position
            if head := (yield from self._head(prose)):
                prose.interrupt()
                yield from self._call(head, position)
            else:
                read.rewind(start)
                prose.add(read.drop(tag))
        prose.finish()

    def _head(self, prose: Prose) -> Parsing[Head | None]:
        return None if prose.quoting else (yield from self._calls.head(at_line_start=prose.at_line_start))

    def _call(self, head: Head, position: int) -> Parsing[None]:
        if self._called and not self._use.parallel:
            yield from self._calls.arguments(head, _discard)
        else:
            self._called = True
            self._events.append(CallOpened(head.tool.name))
            progress = yield from self._calls.arguments(head, self._emitter(Arguments))
            stopped = self._reason == "stop"
            chose_to_end = stopped and (progress == "closed" or (progress == "between" and not self._interrupted))
            self._cut_off = progress != "whole" and not chose_to_end
            self._events += (
                [CallCutOff(self._read.since(position))] if self._cut_off else [Arguments("}"), CallClosed()]
            )
        yield from self._calls.tail()


def _discard(text: str) -> None:
    pass
