"""`truncation: "auto"`: drops the oldest messages of a conversation that the context has no room for."""

import bisect
from collections.abc import Callable
from dataclasses import replace

from jgdn.text.builder import Conversation
from jgdn.text.messages import MAX_MESSAGES

_DROPPED_TOGETHER = 8  # each drop changes the prompt's start, and so misses the prefix cache


def truncated(chat: Conversation, fits: Callable[[Conversation], bool]) -> Conversation:
    """Keeps the leading system messages, the last question, and the newest that fit. A call goes with its results."""
    messages, roles = chat.messages, [message["role"] for message in chat.messages]
    first = next((index for index, role in enumerate(roles) if role not in ("system", "developer")), len(roles))
    question = max((index for index, role in enumerate(roles) if role == "user"), default=len(roles))
    starts = [index for index in range(first, len(roles)) if roles[index] != "tool" or index == first]

    def kept(start: int) -> Conversation:
        asked = messages[question : question + 1] if question < start else ()
        return replace(chat, messages=[*messages[:first], *asked, *messages[start:]])

    def fits_from(start: int) -> bool:
        return len((shorter := kept(start)).messages) <= MAX_MESSAGES and fits(shorter)

    if len(starts) < 2 or fits_from(first):
        return chat
    least = bisect.bisect_left(starts, True, 1, len(starts) - 1, key=fits_from)
    more = -least % _DROPPED_TOGETHER
    start = starts[least + more if 2 * more < len(starts) - least else least]
    chat.left_out["input"] = f"truncation dropped the oldest {start - first - (question < start)} messages"
    return kept(start)
