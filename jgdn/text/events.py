"""The events of a chat reply, from which every dialect writes its own form, and OpenAI's form of them."""

import uuid
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct

from jgdn.text.schema import Json


class Thinking(Struct, frozen=True):
    text: str


class Text(Struct, frozen=True):
    text: str


class CallOpened(Struct, frozen=True):
    name: str


class Arguments(Struct, frozen=True):
    """A piece of the open call's arguments. The pieces join into a JSON object only if `CallClosed` follows."""

    text: str


class CallClosed(Struct, frozen=True):
    pass


class CallCutOff(Struct, frozen=True):
    """The reply ended inside the open call, which must not be run."""

    source: str  # all that the model wrote of it


class End(Struct, frozen=True):
    reason: str  # "stop", "tool_calls", "length", "repetition" or "abort"


Event = Thinking | Text | CallOpened | Arguments | CallClosed | CallCutOff | End


class Deltas:
    """One reply's events as OpenAI's deltas."""

    def __init__(self, with_thinking: bool) -> None:
        self.finish_reason: str | None = None
        self._with_thinking = with_thinking
        self._calls = 0

    def of(self, events: Iterable[Event]) -> Json:
        delta: Json = {}
        for event in events:
            match event:
                case Thinking(text) if self._with_thinking:
                    delta["reasoning"] = delta["reasoning_content"] = delta.get("reasoning", "") + text
                case Text(text):
                    delta["content"] = delta.get("content", "") + text
                case CallOpened(name):
                    call: Any = {"index": self._calls, "id": new_id("call"), "type": "function"}
                    delta.setdefault("tool_calls", []).append(call | {"function": {"name": name, "arguments": ""}})
                    self._calls += 1
                case Arguments(text):
                    calls = delta.setdefault("tool_calls", [{"index": self._calls - 1, "function": {"arguments": ""}}])
                    calls[-1]["function"]["arguments"] += text
                case End(reason):
                    self.finish_reason = reason
        return delta


def join_deltas(deltas: Sequence[Json]) -> Json:
    """The message that a client builds from a stream."""
    content = "".join(delta.get("content", "") for delta in deltas)
    reasoning = "".join(delta.get("reasoning", "") for delta in deltas) or None
    calls: dict[int, list[Json]] = {}
    for delta in deltas:
        for piece in delta.get("tool_calls", ()):
            calls.setdefault(piece["index"], []).append(piece)
    message: Json = {"role": "assistant", "content": content or (None if calls else "")}
    message |= {"reasoning": reasoning, "reasoning_content": reasoning}
    for pieces in calls.values():
        arguments = "".join(piece["function"]["arguments"] for piece in pieces)
        function = {"name": pieces[0]["function"]["name"], "arguments": arguments}
        message.setdefault("tool_calls", []).append({"id": pieces[0]["id"], "type": "function", "function": function})
    return message


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"
