"""Parses one tool call, in either of Qwen's formats, as models really write it.

    <tool_call>                      <tool_call>
    <function=NAME>                  {"name": NAME, "arguments": {KEY: VALUE}}
    <parameter=KEY>                  </tool_call>
    VALUE
    </parameter>
    </function>
    </tool_call>

Tags may be missing, repeated or out of order. A value may be source code that holds such tags itself, so a tag ends a
value only if what follows it fits.
"""

import contextlib
from dataclasses import dataclass
from typing import Literal

from jgdn.text.reader import ENDED, SPACE, Emit, Parsing, Reader
from jgdn.text.tags import END_FUNCTION, END_PARAMETER, END_TOOL_CALL, FUNCTION, PARAMETER, TOOL_CALL, Markers
from jgdn.text.tools import NAME, Tool, ToolUse, conform, read_value, to_json

# How far a call had got when the reply ended: past its end, past </function>, between its arguments, or inside one.
Progress = Literal["whole", "closed", "between", "inside"]

_CLOSERS = (END_PARAMETER, END_FUNCTION, END_TOOL_CALL)
_OPENERS = (TOOL_CALL, FUNCTION)
_TAGS = (PARAMETER, *_CLOSERS, *_OPENERS)
_IN_VALUE = Markers((PARAMETER, *_CLOSERS))
_NAME_ENDS = Markers(">\n<")
_IN_JSON, _IN_STRING = Markers('{}"<\\'), Markers('"\\')


@dataclass(frozen=True)
class Head:
    """The start of a tool call: enough to show that it is one."""

    tool: Tool
    arguments: str | None = None  # a call in JSON is read whole


class CallReader:
    """Parses tool calls. `exact` says that their syntax can be relied on, so no mistake in a value is repaired."""

    def __init__(self, read: Reader, use: ToolUse, *, exact: bool) -> None:
        self._read, self._tools, self._exact = read, use.tools, exact

    def head(self, *, at_line_start: bool) -> Parsing[Head | None]:
        """Parses from an opening tag. None if it opens no call, and then the caller rewinds."""
        read = self._read
        bare = (yield from read.take(*_OPENERS)) == FUNCTION
        if not bare:
            if at_line_start:
                yield from read.take(TOOL_CALL, after=SPACE)
            tag = yield from read.take(FUNCTION, "{", after=SPACE)
            if tag != FUNCTION:
                return (yield from self._json_call()) if tag else None
        name = yield from self._name()
        if name is None or not NAME.fullmatch(name) or (bare and not (at_line_start and name in self._tools)):
            return None
        yield from self._skip_repeat(FUNCTION, name)
        tag = yield from read.look(read.take(*_TAGS, after=SPACE))
        return None if tag in (None, *_OPENERS) or (bare and tag == ENDED) else Head(self._tool(name))

    def arguments(self, head: Head, emit: Emit) -> Parsing[Progress]:
        """Emits the arguments as JSON, all but the closing brace."""
        read = self._read
        if head.arguments is not None:
            emit(head.arguments[:-1])
            return "whole"
        emit("{")
        written: dict[str, str] = {}
        progress: Progress = "between"
        while (tag := (yield from read.look(read.take(*_TAGS, after=SPACE)))) not in (None, *_OPENERS):
            yield from read.take(*_TAGS, after=SPACE)
            if tag == ENDED:
                return progress
            if tag == END_TOOL_CALL:
                return "whole"
            if tag == END_FUNCTION:
                progress = "closed"
            elif tag == PARAMETER:
                progress = "between"
                if not (yield from self._argument(head.tool, written, emit)):
                    return "inside"
        return "whole"

    def tail(self) -> Parsing[None]:
        """Skips any closing tags that are left, and the space after them."""
        while (yield from self._read.take(*_CLOSERS, after=SPACE)):
            pass
        yield from self._read.skip(SPACE)

    def _tool(self, name: str) -> Tool:
        return self._tools.get(name) or Tool(name)  # its client will tell the model that there is no such tool

    def _name(self) -> Parsing[str | None]:
        """The rest of an opening tag, whose ">" may be missing."""
        pieces: list[str] = []
        end = yield from self._read.until(_NAME_ENDS, pieces.append)
        self._read.drop(">")
        return "".join(pieces).strip().strip("\"'") if end else None

    def _skip_repeat(self, tag: str, name: str) -> Parsing[None]:
        start = self._read.mark()
        if self._exact or not (yield from self._read.take(tag, after=SPACE)) or (yield from self._name()) != name:
            self._read.rewind(start)

    def _argument(self, tool: Tool, written: dict[str, str], emit: Emit) -> Parsing[bool]:
        """Parses one argument, or returns False if the reply ends inside it. `written` has those already emitted."""
        key = yield from self._name()
        if key is None:
            return False
        yield from self._skip_repeat(PARAMETER, key)
        label = f"{', ' if written else ''}{to_json(key)}: "
        streams = tool.schema.child(key).types == {"string"} and key not in written  # it may be a whole file
        pieces: list[str] = []

        def add(text: str) -> None:
            pieces.append(text)
            if streams:
                emit(to_json(text)[1:-1])

        if streams:
            emit(label + '"')
        if not (yield from self._value(tool, {key, *written}, add)):
            return False
        text = "".join(pieces)
        if streams:
            emit('"')
        elif text != written.get(key) and (value := tool.argument_json(key, text)) is not None:
            emit(label + value)
        else:
            return True
        written[key] = text
        return True

    def _value(self, tool: Tool, given: set[str], emit: Emit) -> Parsing[bool]:
        """A value less one newline at each end. The tag that ends it is left unread."""
        read = self._read
        first = yield from read.take("\n", "\r\n")
        on_own_lines, newlines = bool(first), ("\r\n", "\n") if first == "\r\n" else ("\n",)
        held, at_line_start = "", on_own_lines  # what is held may be the last newline

        def add(text: str) -> None:
            nonlocal held, at_line_start
            if text:
                text, at_line_start = held + text, text.endswith("\n")
                body = text.removesuffix("\n").removesuffix("\r" if first == "\r\n" else "")
                emit(body)
                held = text[len(body) :]

        while tag := (yield from read.until(_IN_VALUE, add)):
            in_place = at_line_start or not on_own_lines
            ends = (
                self._closes(tag, in_place, newlines) if self._exact else self._ends_value(tag, in_place, tool, given)
            )
            if (yield from read.look(ends)):
                return True
            add(read.drop(tag))
        return False

    def _closes(self, tag: str, in_place: bool, newlines: tuple[str, ...]) -> Parsing[bool]:
        """Whether this is the value's closing tag, with nothing else on its line."""
        self._read.drop(tag)
        return tag == END_PARAMETER and in_place and (yield from self._read.take(*newlines)) is not None

    def _ends_value(self, tag: str, in_place: bool, tool: Tool, given: set[str]) -> Parsing[bool]:
        """Whether this tag ends the value. `in_place` says that it is where the call's tags are, as at a line start."""
        read = self._read
        read.drop(tag)
        if not in_place:  # only a closing tag that ends its line, and that the call's next part follows
            if tag != END_PARAMETER:
                return False
            while (yield from read.take(END_FUNCTION, END_TOOL_CALL)):
                pass
            if (yield from read.take("\n")) is None:
                return False
            return (yield from read.take(*_TAGS, after=SPACE)) not in (None, END_PARAMETER)
        if tag == PARAMETER:
            key = yield from self._name()
            return key is not None and key not in given and (key in tool.keys or not tool.keys)
        if tag == END_TOOL_CALL:
            yield from read.take(END_TOOL_CALL, after=SPACE)
        following = yield from read.take(*(_OPENERS if tag == END_TOOL_CALL else _TAGS), after=SPACE)
        if tag == END_FUNCTION and following == END_PARAMETER:  # the two are swapped, or the value is XML
            following = yield from read.take(END_TOOL_CALL, after=SPACE)
        return following is not None

    def _json_call(self) -> Parsing[Head | None]:
        """Parses a JSON call from after its first brace. Closing braces missing before a tag are supplied."""
        read, pieces, depth = self._read, ["{"], 1
        while depth and (mark := (yield from read.until(_IN_JSON, pieces.append))) != "<":
            if mark in (ENDED, "\\"):
                return None
            pieces.append(read.drop(mark))
            depth += (mark == "{") - (mark == "}")
            while mark == '"' and (yield from read.until(_IN_STRING, pieces.append)) == "\\":
                pieces.append(read.drop("\\") + ((yield from read.take('"', "\\")) or ""))
            if mark == '"':
                pieces.append(read.drop('"'))
        with contextlib.suppress(ValueError):
            call = read_value("".join(pieces) + "}" * depth)
            call = call if isinstance(call, dict) else {}
            arguments = call.get("arguments", call.get("parameters")) or {}
            arguments = read_value(arguments) if isinstance(arguments, str) else arguments
            if isinstance(name := call.get("name"), str) and NAME.fullmatch(name) and isinstance(arguments, dict):
                tool = self._tool(name)
                return Head(tool, to_json(arguments if self._exact else conform(arguments, tool.schema)))
        return None
