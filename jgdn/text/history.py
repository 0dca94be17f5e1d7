"""Reads a conversation as clients send it, in OpenAI's parts or Anthropic's blocks, into OpenAI's messages.

A client sends its whole history with every turn, so a part that is refused once is refused for ever. What has meaning
for the model is rendered, and the rest is passed over with a warning. attachments.py reads the images and documents.
"""

import base64
import contextlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Annotated, Any

from msgspec import Meta, Struct

from jgdn.errors import validate
from jgdn.text.messages import MAX_MESSAGES, Part, Role, Turn, piece_of
from jgdn.text.schema import Json
from jgdn.text.tools import to_json

SIGNED = "jgdn:"  # starts a thinking block's signature. What follows is the thinking, if the client was not shown it
DOCUMENT_TYPES = ("document", "file", "input_file")

# Claude Code starts its system prompt with a line that differs between conversations, and so would defeat the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header.*\n*")
_MEDIA = re.compile(r"(input_)?(image|video|audio)(_\w+)?|prompt_embeds")
_TEXT = re.compile(r"(\w+_)?text|refusal")
# Parts that say something to the model in their fields, which are shown as JSON.
_RECORDS = re.compile(r"\w+_(result|error)|browser_state|tool_addition|tool_removal|logs")
_OPAQUE = re.compile(r"encrypted_\w+|cache_control|citations|signature|fingerprint")
_ENCODED = re.compile(r"\S{16000}")  # the start of a file, which means nothing as text
_MAX_WARNINGS = 5

Parts = str | list[str | Json] | None


@dataclass(eq=False)
class Attachment:
    """An image, a video, audio or a document's file, which has not been read yet."""

    part: Part
    name: str  # its place in the request
    fault: str | None = None  # why it cannot be read, once that is known
    pieces: list[Any] | None = None  # what it has been read as


Piece = str | Attachment


class Mixed(list[Piece]):
    """A message's content that has attachments, or several parts of text, which a chat format may tokenise apart."""


class _Message(Struct):
    role: Role
    content: Parts = None
    refusal: str | None = None
    reasoning_content: Parts = None
    reasoning: Parts = None
    tool_calls: list[Json] | None = None
    function_call: Json | None = None
    audio: Any = None
    name: str | None = None
    tool_call_id: str | None = None


class _ToolUse(Struct):
    name: str = ""
    id: str | None = None
    input: Any = None


class _ToolResult(Struct):
    tool_use_id: str | None = None
    content: Parts | Json = None
    is_error: bool | None = None


class _Thinking(Struct):
    thinking: Parts = None
    text: str | None = None
    signature: str | None = None


class _Titled(Struct):
    title: str | None = None
    filename: str | None = None
    context: str | None = None


class History:
    """The messages that have been read so far, and what was left out of them."""

    def __init__(self) -> None:
        self.messages: list[Turn] = []
        self.left_out: dict[str, str] = {}  # why, by place

    def pass_over(self, kind: Any, name: str) -> None:
        self.left_out[name] = f"the type {str(kind)[:40]!r} is not read"

    def extend(self, messages: Any, separator: str = "", result_separator: str = "") -> None:
        """Adds a request's `messages`. The separators go between a message's texts, and between a tool result's."""
        kind = Annotated[list[_Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
        for index, message in enumerate(validate(messages, kind, "messages")):
            self._add(message, f"messages[{index}]", separator, result_separator)

    def add_system(self, content: Any, name: str) -> None:
        if content := validate(content, Parts, name):
            self._add_blocks("system", content, name, "\n\n", "")

    def content(self, parts: Any, name: str, separator: str = "") -> str | Mixed:
        """Parts of any dialect as one string or, if some are attachments, as pieces."""
        parts = validate(parts, Parts | Json, name)
        if isinstance(parts, list):
            return join((self._part(part, f"{name}[{index}]") for index, part in enumerate(parts)), separator)
        return self._part(parts or "", name)

    def text(self, parts: Any, name: str, separator: str = "") -> str:
        """The same, for a place that takes no attachments."""
        if isinstance(content := self.content(parts, name, separator), str):
            return content
        self.left_out[name] = "only its text is read"
        return "".join(piece for piece in content if isinstance(piece, str))

    def _add(self, message: _Message, name: str, separator: str, result_separator: str) -> None:
        turn = self._add_blocks(message.role, message.content, f"{name}.content", separator, result_separator)
        turn |= {key: value for key in ("name", "tool_call_id") if (value := getattr(message, key)) is not None}
        if message.audio:
            self.pass_over("audio", f"{name}.audio")
        if turn["role"] != "assistant":
            return
        if message.refusal and message.refusal != join([turn["content"]]):
            turn["content"] = join([turn["content"], message.refusal], "\n\n")
        if reasoning := message.reasoning_content or message.reasoning:
            turn["reasoning_content"] = self.text(reasoning, f"{name}.reasoning")
        calls = [*(message.tool_calls or ()), *([message.function_call] if message.function_call else ())]
        for call in calls:
            if isinstance(custom := call.get("custom"), Mapping):
                call = {"id": call.get("id"), "name": custom.get("name"), "arguments": {"input": custom.get("input")}}
            turn.setdefault("tool_calls", []).append(call)

    def _add_blocks(self, role: str, blocks: Parts, name: str, separator: str, result_separator: str) -> Turn:
        """Adds one message's content, in which each tool result becomes a message of its own. Returns the last."""
        if not isinstance(blocks, list) and role != "system":  # as most of a long history is
            self.messages.append({"role": role, "content": blocks or ""})
            return self.messages[-1]
        turn: Turn = {"role": role}
        contents: list[str | Mixed] = []
        first = len(self.messages)

        def end_turn() -> None:
            turn["content"] = join(contents, separator) if separator else _side_by_side(contents)
            if turn["content"] or len(turn) > 2 or len(self.messages) == first:
                self.messages.append(dict(turn))
            turn.clear()
            turn["role"] = role
            contents.clear()

        for index, block in enumerate([blocks] if isinstance(blocks, str) else blocks or ()):
            kind, place = part_type(block), f"{name}[{index}]"
            if kind.endswith("tool_use") and role == "assistant":
                use: _ToolUse = validate(block, _ToolUse, place)
                turn.setdefault("tool_calls", []).append({"id": use.id, "name": use.name, "arguments": use.input})
            elif kind.endswith("tool_result"):
                if "tool_calls" in turn:  # a provider's own tool, whose result stands in the assistant's message
                    end_turn()
                result: _ToolResult = validate(block, _ToolResult, place)
                content = self.content(result.content, f"{place}.content", result_separator or "\n")
                content = join(["Error: ", content], "") if result.is_error else content
                self.messages.append({"role": "tool", "tool_call_id": result.tool_use_id, "content": content})
            elif kind in ("thinking", "reasoning") and role == "assistant":
                thought: _Thinking = validate(block, _Thinking, place)
                text = self.text(thought.thinking or thought.text, place) or _hidden_thinking(thought.signature or "")
                turn["reasoning_content"] = join([turn.get("reasoning_content", ""), text], "\n\n")
            else:
                content = self._part(block, place)
                unbilled = role == "system" and isinstance(content, str)
                contents.append(_BILLING_LINE.sub("", content) if unbilled else content)  # type: ignore[arg-type]
        end_turn()
        return self.messages[-1]

    def _part(self, part: str | Json, name: str) -> str | Mixed:
        if isinstance(part, str):
            return part
        kind = part_type(part)
        if _TEXT.fullmatch(kind):
            return str(piece_of(validate(part | {"type": kind}, Part, name), name))
        if _MEDIA.fullmatch(kind):
            return Mixed([Attachment(validate(part | {"type": kind}, Part, name), name)])
        if kind in DOCUMENT_TYPES:
            return self._document(part, name)
        if kind in ("search_result", "web_fetch_result"):
            content = self.content(part.get("content"), f"{name}.content", "\n")
            return join([as_text({key: part.get(key) for key in ("title", "source", "url")}), content], "\n")
        if kind == "tool_reference":
            return as_text(part.get("tool_name") or part.get("name") or "")
        if kind == "compaction" and part.get("content"):
            return self.content(part["content"], f"{name}.content")
        # Codex puts plain text here unless OpenAI's servers wrote it, whose tokens start so.
        if kind == "encrypted_content" and isinstance(text := part.get(kind), str) and not text.startswith("gAAAAA"):
            return text
        if _RECORDS.fullmatch(kind):
            return as_text(part)
        self.pass_over(kind, name)
        return ""

    def _document(self, part: Json, name: str) -> str | Mixed:
        described = part["file"] if isinstance(part.get("file"), Mapping) else part
        about: _Titled = validate(described, _Titled, name)
        body: str | Mixed
        match part.get("source"):
            case {"type": "text", "data": str(body)}:
                pass
            case {"type": "content", "content": content}:
                body = self.content(content, f"{name}.source.content", "\n")
            case _:
                body = Mixed([Attachment(Part("document", image=part.get("image") or document_file(part)), name)])
        title = f" title={to_json(title)}" if (title := about.title or about.filename) else ""
        return join([f"<document{title}>\n", f"{about.context}\n\n" if about.context else "", body, "\n</document>\n"])


def document_file(part: Json) -> Any:
    """A document's file as a URL, which may be a data URL, or as Python gave it. None if it has only an id."""
    match part["file"] if isinstance(part.get("file"), Mapping) else part:
        case {"source": {"type": "base64", "data": data}} | {"file_data": data} if data:
            return f"data:;base64,{data}" if isinstance(data, str) and data[:5].lower() != "data:" else data
        case {"source": {"url": url}} | {"file_url": url}:
            return url
    return None


def join(contents: Iterable[str | Mixed], separator: str = "") -> str | Mixed:
    """Joins contents, with the separator wherever two texts meet."""
    given = [*filter(None, contents)]
    if len(texts := [content for content in given if isinstance(content, str)]) == len(given):
        return separator.join(texts)
    pieces: list[Piece] = []
    for added in map(_pieces, given):
        if pieces and isinstance(pieces[-1], str) and isinstance(added[0], str):
            pieces.append(separator)
        pieces += added
    runs = groupby(pieces, lambda piece: isinstance(piece, str))
    return _side_by_side("".join(map(str, run)) if is_text else Mixed(run) for is_text, run in runs)


def _side_by_side(contents: Iterable[str | Mixed]) -> str | Mixed:
    """Contents as one, in which each text stays a part of its own."""
    pieces = Mixed(piece for content in filter(None, contents) for piece in _pieces(content))
    return pieces[0] if len(pieces) == 1 and isinstance(pieces[0], str) else pieces or ""


def _pieces(content: str | Mixed) -> list[Piece]:
    return [content] if isinstance(content, str) else content


def as_text(value: Any) -> str:
    """A record as JSON, without what only its provider can read."""

    def legible(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: legible(each) for key, each in value.items() if each is not None and not _OPAQUE.match(key)}
        if isinstance(value, str) and _ENCODED.match(value):
            return "[data]"
        return [legible(each) for each in value] if isinstance(value, list) else value

    return value if isinstance(value := legible(value), str) else to_json(value)


def warnings_of(left_out: Mapping[str, str]) -> list[str]:
    """One short line of ASCII about what was left out, for the log and a header. The newest places are named."""
    named = [f"{name[:100]} ({why[:160].removesuffix('.')})" for name, why in list(left_out.items())[-_MAX_WARNINGS:]]
    more = f", and {len(left_out) - len(named)} more" if len(left_out) > len(named) else ""
    return [f"Left out of the prompt: {', '.join(named)}{more}.".encode("unicode_escape").decode()] if named else []


def part_type(part: str | Json) -> str:
    """A part's type. vLLM lets one go without, if the name of its field says it."""
    if isinstance(part, str):
        return "text"
    kind = part.get("type") or next((key for key in part if _MEDIA.fullmatch(key) or key == "file"), "text")
    return kind[:100] if isinstance(kind, str) else "not text"


def _hidden_thinking(signature: str) -> str:
    with contextlib.suppress(ValueError):
        if signature.startswith(SIGNED):
            return base64.b64decode(signature.removeprefix(SIGNED)).decode()
    return ""
