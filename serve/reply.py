"""Split a chat reply into thinking, answer and tool calls as its text arrives.

The parser reads like one for a whole string. It is a generator, and `yield` means "wait for more text", so the result
cannot depend on where the text was cut.
"""

import contextlib
import json
import re
import uuid
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from jgdn.text.detokenizer import partial_match
from jgdn.text.template import END_THINK, END_TOOL_CALL, THINK, TOOL_CALL
from serve.api.protocol import Json, refuse_constant
from serve.tools import Tool, ToolUse, argument_json

T = TypeVar("T")
Parsing = Generator[None, None, T]
Emit = Callable[[str], Any]

FUNCTION, END_FUNCTION = "<function=", "</function>"
PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"
_AFTER_VALUE = (PARAMETER, END_FUNCTION, END_TOOL_CALL)
_SPACE = " \t\r\n"
_CALL_NAME = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"')


class ReplyParser:
    """One reply. `feed` takes a token's text and returns the delta that it completes, which may be empty.

    `thinking` says that the prompt left the thinking open. If `end_think` is the id of </think>, only that token
    closes it: the same letters spelt out are part of the thinking, as they are for the grammar.
    `verbatim` says that the answer is held to a format, so a tag inside it is only text.
    """

    def __init__(self, *, thinking: bool, use: ToolUse, end_think: int | None = None, verbatim: bool = False) -> None:
        self.thinking = thinking
        self.calls = 0
        self._use = use
        self._end_think = end_think
        self._verbatim = verbatim
        self._text = ""  # arrived and not yet parsed
        self._ended: str | None = None  # the engine's finish reason
        self._cut_off = False  # it ended inside a call
        self._delta: Json = {}
        self._parsing = self._reply()

    def feed(self, text: str, token: int | None = None, finish_reason: str | None = None) -> Json:
        if token == self._end_think:
            self._end_think = None
        self._text += text
        self._ended = finish_reason
        self._delta = {}
        next(self._parsing, None)
        return self._delta

    @property
    def finish_reason(self) -> str | None:
        if self._ended != "stop":
            return self._ended
        return "length" if self._cut_off else "tool_calls" if self.calls else "stop"

    # The reply's grammar.

    def _reply(self) -> Parsing[None]:
        if not self.thinking and not self._verbatim and (yield from self._next_is(THINK, skipping="")):
            self._text, self.thinking = self._text.removeprefix(THINK), True
        if self.thinking:
            yield from self._thoughts()
        if not self._use.tools or (self._verbatim and not (yield from self._next_is(TOOL_CALL))):
            yield from self._until((), self._content)
        while (yield from self._until((TOOL_CALL,), self._content, trim=_SPACE)):
            self._cut_off = True
            if (yield from self._next_is(FUNCTION)):
                yield from self._xml_call()
            else:
                yield from self._json_call()
            yield from self._skip(_SPACE)

    def _thoughts(self) -> Parsing[None]:
        yield from self._skip("\n")
        while self._end_think is not None and not self._ended:
            self._reasoning(self._take(len(self._text.rstrip("\n"))))
            yield
        if (yield from self._until((END_THINK,) if self._end_think is None else (), self._reasoning, trim="\n")):
            self.thinking = False
            yield from self._skip("\n")

    def _xml_call(self) -> Parsing[None]:
        yield from self._until((FUNCTION,), _discard)
        name = yield from self._name()
        if name is None:
            return
        tool = self._use.tools.get(name) or Tool(name)
        arguments = self._open_call(name)
        arguments("{")
        separator = ""
        while (tag := (yield from self._until(_AFTER_VALUE, _discard))) == PARAMETER:
            key = yield from self._name()
            if key is None:
                break
            arguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            separator = ", "
            if (types := tool.types(key)) == {"string"}:  # it may be a whole file, so it streams
                arguments('"')
                yield from self._value(lambda text: arguments(json.dumps(text, ensure_ascii=False)[1:-1]))
                arguments('"')
            else:
                pieces: list[str] = []
                yield from self._value(pieces.append)
                arguments(argument_json("".join(pieces), types))
        arguments("}")
        self._cut_off = tag not in (END_FUNCTION, END_TOOL_CALL)
        if tag == END_FUNCTION and (yield from self._next_is(END_TOOL_CALL)) is not False:
            yield from self._until((END_TOOL_CALL,), _discard)

    def _value(self, emit: Emit) -> Parsing[None]:
        """A value less one newline at each end. A closing tag ends it only where the call's next tag follows."""
        if (yield from self._next_is("\n", skipping="")):
            self._take(1)
        endings = ("\n" + END_PARAMETER, END_PARAMETER, "\n" + END_FUNCTION, END_FUNCTION)
        while ending := (yield from self._until(endings, emit)):
            follows = _AFTER_VALUE if ending.endswith(END_PARAMETER) else (END_TOOL_CALL,)
            if (yield from self._next_is(*follows)) is not False:
                return
            emit(ending)

    def _json_call(self) -> Parsing[None]:
        """One object with a name and arguments. What is no call at all is passed on as content."""
        pieces: list[str] = []
        call = None
        while closed := (yield from self._until((END_TOOL_CALL,), pieces.append)):
            call = _parse_call("".join(pieces))
            if call or not _inside_string("".join(pieces)):
                break
            pieces.append(END_TOOL_CALL)
        text = "".join(pieces).strip()
        call = call or _parse_call(text)
        self._cut_off = not closed and not call
        if call:
            self._open_call(call[0])(call[1])
        elif closed:
            self._content(text)
        elif named := _CALL_NAME.match(text):
            self._open_call(named[1])("{}")

    def _name(self) -> Parsing[str | None]:
        pieces: list[str] = []
        closed = yield from self._until((">",), pieces.append)
        return "".join(pieces).strip() if closed else None

    # Reading.

    def _until(self, markers: tuple[str, ...], emit: Emit, trim: str = "") -> Parsing[str | None]:
        """Emit the text before the first marker, less any `trim` characters at its end, and pass the marker.

        Returns the marker, or None if the reply ended first.
        """
        while True:
            found = [(at, marker) for marker in markers if (at := self._text.find(marker)) >= 0]
            if found:
                at, marker = min(found)
                emit(self._take(at).rstrip(trim))
                self._take(len(marker))
                return marker
            certain = partial_match(self._text, markers)
            if self._ended:  # what may be half a tag is text only if the model chose to end there
                emit(self._text[: None if self._ended == "stop" else certain])
                self._text = ""
                return None
            emit(self._take(len(self._text[:certain].rstrip(trim))))
            yield

    def _next_is(self, *tags: str, skipping: str = _SPACE) -> Parsing[bool | None]:
        """Whether one of the tags comes next, or None if the reply ended before that was clear. Consumes nothing."""
        while True:
            ahead = self._text.lstrip(skipping)
            if ahead.startswith(tags):
                return True
            if not any(tag.startswith(ahead) for tag in tags):
                return False
            if self._ended:
                if self._cut_off:  # half a tag inside a call is of no use to anyone
                    self._text = ""
                return None
            yield

    def _skip(self, characters: str) -> Parsing[None]:
        self._text = self._text.lstrip(characters)
        while not self._text and not self._ended:
            yield
            self._text = self._text.lstrip(characters)

    def _take(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        return taken

    # Writing.

    def _content(self, text: str) -> None:
        if text:
            self._delta["content"] = self._delta.get("content", "") + text

    def _reasoning(self, text: str) -> None:
        if text:
            self._delta["reasoning"] = self._delta["reasoning_content"] = self._delta.get("reasoning", "") + text

    def _open_call(self, name: str) -> Emit:
        """Announce a call, and return where the pieces of its arguments go."""
        if self.calls and not self._use.parallel:
            return _discard
        index = self.calls
        self.calls += 1
        first = {"index": index, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
        self._delta.setdefault("tool_calls", []).append(first | {"function": {"name": name, "arguments": ""}})

        def arguments(text: str) -> None:
            if text:
                calls = self._delta.setdefault("tool_calls", [{"index": index, "function": {"arguments": ""}}])
                calls[-1]["function"]["arguments"] += text

        return arguments


def _discard(text: str) -> None:
    pass


def _inside_string(text: str) -> bool:
    return text.lstrip().startswith("{") and re.sub(r"\\.", "", text).count('"') % 2 == 1


def _parse_call(text: str) -> tuple[str, str] | None:
    """(name, arguments as JSON)."""
    with contextlib.suppress(ValueError, RecursionError):
        call = json.loads(text, strict=False, parse_constant=refuse_constant)
        if isinstance(call, dict) and isinstance(call.get("name"), str):
            arguments = call.get("arguments") or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            return call["name"], json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    return None
