"""The parts of a chat reply, in the order in which the model writes them. Every HTTP dialect is made from these."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Thinking:
    text: str


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class CallOpened:
    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """A piece of the open call's arguments. The pieces join into a JSON object only if `CallClosed` follows."""

    text: str


@dataclass(frozen=True, slots=True)
class CallClosed:
    pass


@dataclass(frozen=True, slots=True)
class CallCutOff:
    """The reply ended inside the open call, which must not be run."""

    source: str  # all that the model wrote of it


@dataclass(frozen=True, slots=True)
class End:
    reason: str  # "stop", "tool_calls" or "length"


Event = Thinking | Text | CallOpened | Arguments | CallClosed | CallCutOff | End
