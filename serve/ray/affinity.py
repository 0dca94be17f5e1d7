"""Which requests should share a replica, so that they share its prefix cache."""

import hashlib
import json
from typing import Any

from jgdn.errors import RequestError
from serve.api.protocol import parse_body

_CHARACTERS = 1024
_TOKENS = 256


def prefix_key(data: bytes) -> str | None:
    """A name for how a request starts, or None for one that may go anywhere.

    A chat is named by the start of each message up to its first question, which its later turns repeat. The system
    prompt alone would send all of an application's users to one replica, and every replica soon has it anyway.
    """
    try:
        body = parse_body(data)
    except RequestError:
        return None  # a replica will say what is wrong
    start: list[Any] = []
    messages, prompt = body.get("messages"), body.get("prompt")
    if isinstance(messages, list):
        for message in (message for message in messages if isinstance(message, dict)):
            start.append(str(message.get("content"))[:_CHARACTERS])
            if message.get("role") == "user":
                break
    elif isinstance(prompt, str | list) and prompt:
        first = prompt[0] if isinstance(prompt, list) and isinstance(prompt[0], str | list) else prompt
        start.append(first[: _CHARACTERS if isinstance(first, str) else _TOKENS])
    return hashlib.sha256(json.dumps(start).encode()).hexdigest() if start else None
