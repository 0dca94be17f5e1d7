"""The messages that clients send, brought to the one form that Qwen's chat templates take."""

import contextlib
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from jgdn.errors import RequestError, declared, refusal

MAX_MESSAGES = 16_384

Turn = dict[str, Any]

_ROLES = {"developer": "system", "function": "tool"}


class Part(Struct):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None


Content = str | list[str | Part] | None


class Function(Struct):
    name: str | None = None
    arguments: Any = None


class Call(Function):
    """Its name and arguments are in `function`, as OpenAI has them, or beside it."""

    id: str | None = None
    function: Function | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content = None
    name: str | None = None
    tool_call_id: str | None = None
    reasoning_content: Content = None
    reasoning: Content = None
    tool_calls: list[Call] | None = None
    audio: Any = None
    function_call: Any = None


def normalise(messages: Sequence[Mapping[str, Any]]) -> list[Turn]:
    """Content is text, a system message is first or nowhere, there is a question, and results follow their calls."""
    checked = declared(messages, Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)], "messages")
    turns: list[Turn] = []
    for role, group in groupby((_turn(m, f"messages[{i}]") for i, m in enumerate(checked)), lambda turn: turn["role"]):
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
        text = turns[index]["content"].strip()
        result = text.startswith("<tool_response>") and text.endswith("</tool_response>")
        if turns[index]["role"] == "user" and not result:
            return index
    return -1


def text_of(content: Content, name: str, separator: str = "") -> str:
    """Parts are joined as the templates join them, unless there is a `separator`."""
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for index, part in enumerate(content):
        if isinstance(part, str):
            texts.append(part)
        elif not part.type.endswith(("text", "refusal")):
            raise text_only(part.type, f"{name}[{index}]")
        elif (text := part.refusal if part.type == "refusal" else part.text) is None:
            raise refusal(f"{name}[{index}].text", "text", None)
        else:
            texts.append(text)
    return separator.join(texts)


def text_only(kind: str, name: str) -> RequestError:
    return RequestError(f"{name}: content of type {kind[:40]!r} is not supported. This model takes text only.", name)


def _turn(message: Message, name: str) -> Turn:
    for unsupported in ("audio", "function_call"):
        if getattr(message, unsupported):
            raise RequestError(f"{name}.{unsupported} is not supported.", f"{name}.{unsupported}")
    turn: Turn = {
        "role": _ROLES.get(message.role, message.role),
        "content": text_of(message.content, f"{name}.content"),
    }
    turn |= {key: value for key in ("name", "tool_call_id") if (value := getattr(message, key)) is not None}
    if message.role == "assistant":
        if reasoning := message.reasoning_content or message.reasoning:
            turn["reasoning_content"] = text_of(reasoning, f"{name}.reasoning")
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
