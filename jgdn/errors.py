"""The errors of a request, which is either invalid or failed by the engine, and helpers that validate its fields."""

import re
import reprlib
from typing import Any

import msgspec

CONTEXT_FULL = "context_length_exceeded"
FORKED = (
    "This process was forked after JAX had started, and JAX's threads do not survive a fork. "
    "Make the engine after forking, or start processes with multiprocessing's 'spawn' method."
)


class RequestError(ValueError):
    """A request that cannot be served. `param` names the field at fault and `code` is OpenAI's code, if it has one."""

    index: int | None = None  # of the prompt at fault, if Python's API was given a list

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class ContextLengthError(RequestError):
    """A prompt, with the reply that is asked for, does not fit in the context."""

    def __init__(self, message: str, prompt_tokens: int = 0) -> None:
        super().__init__(message, "prompt", CONTEXT_FULL)
        self.prompt_tokens = prompt_tokens


class EngineError(RuntimeError):
    """The engine could not start, has failed or is closed, or could not finish one request."""


class Aborted(EngineError):
    """A request was dropped when the engine was paused, and may be sent again."""


def refusal(name: str, expected: str, value: object) -> RequestError:
    return RequestError(f"{name} must be {expected}, not {reprlib.repr(value)}.", name)


def validate(value: Any, kind: Any, name: str = "") -> Any:
    """Converts `value`, called `name`, to the type `kind`, or raises a RequestError that names the field at fault."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        fault, _, place = str(error).partition(" - at `")
        path = name + place.rpartition("$")[2].rstrip("`")
        if missing := re.fullmatch(r"Object missing required field `(\w+)`", fault):
            path, fault = f"{path}.{missing[1]}", "It is required"
        path = path.removeprefix(".")
        field = re.sub(r"(\[[\d.]+\])+$", "", path)
        raise RequestError(f"{path} is not valid. {fault[:200]}.", field) from None
