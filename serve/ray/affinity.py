"""Prefix-aware routing: requests that start alike go to one replica, and so share its prefix cache."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

_CHARACTERS = 1024
_TOKENS = 256


def prefix_key(body: Mapping[str, Any]) -> str | None:
    """A hash of how a request starts, or None for one that may go anywhere.

    A chat is hashed by the start of each message up to its first question, which its later turns repeat. The system
    prompt alone would send all of an application's users to one replica, and every replica soon has it anyway.
    """
    start: list[Any] = []
    messages = body.get("messages", body.get("input"))
    prompt = body.get("prompt_cache_key", body.get("prompt", messages if isinstance(messages, str) else None))
    if isinstance(prompt, str | list) and prompt:
        first = prompt[0] if isinstance(prompt, list) and isinstance(prompt[0], str | list) else prompt
        start.append(first[: _CHARACTERS if isinstance(first, str) else _TOKENS])
    elif isinstance(messages, list):
        for message in (message for message in messages if isinstance(message, dict)):
            content = message.get("content")
            start += map(_sample, content if isinstance(content, list) else [content])
            if message.get("role") == "user":
                break
    return hashlib.sha256(json.dumps(start).encode()).hexdigest() if start else None


def _sample(part: Any) -> str:
    """The start of a part's text, or the end of its image. Other fields, such as cache marks, change between turns."""
    if isinstance(part, dict) and (image := part.get("image_url") or part.get("video_url") or part.get("source")):
        return str(image)[-_CHARACTERS:]
    return str(part.get("text") if isinstance(part, dict) else part)[:_CHARACTERS]
