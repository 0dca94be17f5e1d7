"""JSON and server-sent events on the wire."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import numpy as np

from jgdn.errors import RequestError
from jgdn.text.schema import Json
from jgdn.text.tools import nesting
from serve.api.errors import HttpError, too_large
from serve.api.large_bodies import SplitBody

MAX_BODY_BYTES = 512 * 2**20  # OpenAI's limit. large_bodies.py has another for what is not images and files
MAX_NESTING = 64
# Decoding holds up every thread, for a time that depends on these and not on the length. Those in strings count too.
MAX_BRACKETS_AND_COLONS = 500_000
MAX_COMMAS = 2**21
DONE = b"data: [DONE]\n\n"
KEEP_ALIVE = b": keep-alive\n\n"  # a comment, which clients skip

_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")
_HALF_PAIR = re.compile(rb"\\(?:(\\|u[dD][89abAB]..\\u[dD][c-fC-F]..)|u[dD][89a-fA-F]..)")
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


def parse_body(data: bytes) -> Json:
    """The body's fields. One that is null is left out, as if it had not been sent."""
    data = (split := SplitBody(data)).text
    brackets = _count(data, b"[{")
    if brackets + _count(data, b":") > MAX_BRACKETS_AND_COLONS or _count(data, b",") > MAX_COMMAS:
        raise too_large(
            f"The body has more than {MAX_BRACKETS_AND_COLONS} brackets and colons, or {MAX_COMMAS} commas."
        )
    too_deep = RequestError(f"The body nests more than {MAX_NESTING} levels deep.")
    try:
        if (encoding := json.detect_encoding(data)) != "utf-8":
            data = data.decode(encoding).encode()
        body = _decode(data)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise RequestError("The body must be a JSON object.")
    if brackets > MAX_NESTING and nesting(body) > MAX_NESTING:
        raise too_deep
    return {name: value for name, value in split.restore(body).items() if value is not None}


def _count(data: bytes, characters: bytes) -> int:
    """Five times as quick as `bytes.count`."""
    codes = np.frombuffer(data, np.uint8)
    return sum(int(np.count_nonzero(codes == character)) for character in characters)


def _decode(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        # A client that shortens a tool's result may cut an emoji in half, and will send that for ever after.
        return msgspec.json.decode(_HALF_PAIR.sub(lambda found: found[0] if found[1] else rb"\ufffd", data))


def refuse_unsupported(body: Json, unsupported: Mapping[str, tuple[Any, ...]]) -> None:
    """`unsupported` has fields that would change the answer, each with the values at which it does nothing."""
    for name, harmless in unsupported.items():
        if name in body and body[name] not in ("", [], {}, *harmless):
            raise RequestError(f"{name} is not supported.", name, "unsupported_parameter")


def to_json(value: Any) -> bytes:
    return msgspec.json.encode(value)


def frame(events: Iterable[Json], *, named: bool = False) -> bytes:
    head = b"event: %s\n" if named else b""
    data = b"".join(b"%sdata: %s\n\n" % (head and head % event["type"].encode(), to_json(event)) for event in events)
    return in_ascii(data)


def in_ascii(data: bytes) -> bytes:
    """JSON for a stream, which some clients take for Latin-1, or cut at any of Unicode's line breaks."""
    return data if data.isascii() else _NOT_ASCII.sub(lambda found: json.dumps(found[0])[1:-1], data.decode()).encode()


def openai_error(error: HttpError) -> Json:
    kind = "server_error" if error.status >= 500 else _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}
