"""Turns the messages that history.py has read into one form, and arranges them as Qwen's chat templates need."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from jgdn.errors import RequestError, refusal, validate

MAX_MESSAGES = 16_384
IMAGE_TYPES = ("image", "image_url", "input_image", "image_pil")
VIDEO_TYPES = ("video", "video_url", "input_video")
TEXT_ONLY = "This model takes text only."

Turn = dict[str, Any]
Role = Literal["system", "developer", "user", "assistant", "tool", "function"]

_ROLES = {"developer": "system", "function": "tool"}


class Part(Struct):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    # An image is in one of these, as transformers, OpenAI, vLLM and Anthropic have it.
    image: Any = None
    url: Any = None
    path: Any = None
    image_url: Any = None
    image_pil: Any = None
    source: Any = None
    video: Any = None
    video_url: Any = None


@dataclass(frozen=True)
class Source:
    """An image or a video as it was given."""

    value: Any
    name: str  # its place in the request
    kind: str = "image"  # or "video"


Content = str | list[str | Part] | None


class Function(Struct):
    name: str | None = None
    arguments: Any = None


class Call(Function):
    """A tool call. Its name and arguments are in `function`, as OpenAI has them, or beside it."""

    id: str | None = None
    function: Function | None = None


class Message(Struct):
    role: Role
    content: Content = None
    name: str | None = None
    tool_call_id: str | None = None
    reasoning_content: Content = None
    reasoning: Content = None
    tool_calls: list[Call] | None = None


def read_turns(messages: Sequence[Mapping[str, Any]]) -> list[Turn]:
    """Validates messages. Each turn's content is a string, or a list of its text and image parts."""
    checked = validate(messages, Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)], "messages")
    return [_turn(message, f"messages[{index}]") for index, message in enumerate(checked)]


def normalise(messages: Sequence[Mapping[str, Any]]) -> list[Turn]:
    """The turns for a chat template. Adjacent texts are joined, only the first turn is a system message, there is a
    user's message, and tool results are in the order of their calls."""
    turns: list[Turn] = []
    joined: list[Turn] = [turn | {"content": _joined(turn["content"])} for turn in read_turns(messages)]
    for role, group in groupby(joined, lambda turn: turn["role"]):
        run = list(group)
        if role == "system" and not turns:
            run = [run[0] | {"content": "\n\n".join(turn["content"] for turn in run if turn["content"])}]
        elif role == "system":  # moving it to the front would change its meaning, and the cached prefix
            run = [turn | {"role": "user"} for turn in run]
        elif role == "tool" and turns:  # the prompt has no ids, so only the order says which call a result answers
            places = {call["id"]: place for place, call in enumerate(turns[-1].get("tool_calls", ()))}
            run.sort(key=lambda turn: places.get(turn.get("tool_call_id"), len(places)))
        turns += run
    first = int(turns[0]["role"] == "system")
    if last_question(turns) < 0 or turns[first]["role"] == "tool":  # a history that its client has trimmed
        turns.insert(first, {"role": "user", "content": ""})
    return turns


def last_question(turns: Sequence[Turn]) -> int:
    """The index of the last user message that is more than a tool's result, or -1."""
    for index in reversed(range(len(turns))):
        text = "".join(part.get("text", "<image>") for part in parts_of(turns[index]["content"])).strip()
        result = text.startswith("<tool_response>") and text.endswith("</tool_response>")
        if turns[index]["role"] == "user" and not result:
            return index
    return -1


def _content(content: Content, name: str, *, takes_images: bool = False) -> str | list[Turn]:
    if content is None or isinstance(content, str):
        return content or ""
    pieces = [piece_of(part, f"{name}[{index}]") for index, part in enumerate(content)]
    for place in (piece.name for piece in pieces if isinstance(piece, Source) and not takes_images):
        raise RequestError(f"{place}: an image or a video can only be in a user's message or a tool's result.", place)
    return as_parts(pieces)


def as_parts(pieces: Iterable[str | Source]) -> list[Turn]:
    return [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in pieces]


def _joined(content: str | list[Turn]) -> str | list[Turn]:
    """Content as one string or, if there are images, as alternating text and image parts."""
    if isinstance(content, str):
        return content
    parts: list[Turn] = []
    for is_text, group in groupby(content, lambda part: "text" in part):
        run = list(group)
        parts += as_parts(["".join(part["text"] for part in run)]) if is_text else run
    return parts if any("image" in part for part in parts) else "".join(part["text"] for part in parts)


def parts_of(content: str | list[Turn]) -> list[Turn]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def take_images(turns: Sequence[Turn]) -> list[Source]:
    """Removes the images from their parts, so that no template can print one, and returns them in order."""
    parts = [part for turn in turns for part in parts_of(turn["content"]) if "image" in part]
    sources = [part["image"] for part in parts]
    for part in parts:
        kind = part.pop("image").kind
        part |= {"type": kind, kind: ""}
    return sources


def source_of(part: Part, name: str) -> Source:
    given = part.image, part.url, part.path, part.image_url, part.image_pil, part.source, part.video, part.video_url
    kind = "video" if part.type in VIDEO_TYPES else "image"
    match next((value for value in given if value is not None), None):
        case Source() as source:  # a dialect has read this part already
            return source
        case {"type": "base64", "data": str(data)}:
            return Source(f"data:;base64,{data}", name, kind)
        case {"url": str(url)}:
            return Source(url, name, kind)
        case None | {}:
            raise RequestError(f"{name}: the {kind} needs its data or a URL. File ids are not supported.", name)
        case value:
            return Source(value, name, kind)


def unsupported(kind: str, name: str, why: str = "Audio and embeddings are not read.") -> RequestError:
    return RequestError(f"{name}: content of type {kind[:40]!r} is not supported. {why}", name)


def piece_of(part: str | Part, name: str) -> str | Source:
    if isinstance(part, str):
        return part
    if part.type in IMAGE_TYPES + VIDEO_TYPES:
        return source_of(part, name)
    if not part.type.endswith(("text", "refusal")):
        raise unsupported(part.type, name)
    if (text := part.refusal if part.type == "refusal" else part.text) is None:
        raise refusal(f"{name}.text", "text", None)
    return text


def _turn(message: Message, name: str) -> Turn:
    role = _ROLES.get(message.role, message.role)
    content = _content(message.content, f"{name}.content", takes_images=role in ("user", "tool"))
    turn: Turn = {"role": role, "content": content}
    turn |= {key: value for key in ("name", "tool_call_id") if (value := getattr(message, key)) is not None}
    if message.role == "assistant":
        if reasoning := message.reasoning_content or message.reasoning:
            turn["reasoning_content"] = _joined(_content(reasoning, f"{name}.reasoning"))
        if message.tool_calls:
            turn["tool_calls"] = [_call(call, f"{name}.tool_calls[{i}]") for i, call in enumerate(message.tool_calls)]
    return turn


def _call(call: Call, name: str) -> dict[str, Any]:
    function = call.function or call
    if function.name is None:
        raise RequestError(f"{name} must be a function call with a name.", name)
    arguments = function.arguments
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):
            arguments = msgspec.json.decode(arguments.strip() or "null")
    if not isinstance(arguments, Mapping | None):  # the model sees what it wrote, and the conversation goes on
        arguments = {"arguments": function.arguments}
    return {"id": call.id, "type": "function", "function": {"name": function.name, "arguments": arguments or {}}}
