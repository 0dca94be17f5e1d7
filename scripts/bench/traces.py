"""The requests that the `serve` benchmark sends: made up, or read from a file."""

import string
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

VOCAB_SIZE = 4000  # random prompts use ids below this, which are ordinary tokens in every model served here
LATER_MESSAGE = 50  # tokens in each of a made-up user's messages after the first
Count = Annotated[int, msgspec.Meta(ge=1, le=2**24)]


@dataclass(frozen=True)
class Arrival:
    at: float  # seconds from the start
    prompt: list[int] | str
    max_tokens: int
    conversation: str | int | None = None  # if it has one, the prompt is that user's next message


class _Line(msgspec.Struct):
    at: Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max)]
    max_tokens: Count
    prompt: list[int] | str | None = None
    prompt_tokens: Count | None = None
    conversation: str | int | None = None

    def __post_init__(self) -> None:
        if not self.prompt and not self.prompt_tokens:
            raise ValueError("it needs a prompt or prompt_tokens")
        if self.conversation is not None and isinstance(self.prompt, list):
            raise ValueError("a conversation's prompt must be text")


def _words(rng: np.random.Generator, tokens: int) -> str:
    """Single letters, each a token of its own."""
    return " ".join(rng.choice(list(string.ascii_lowercase), tokens))


def poisson_trace(
    rate: float, requests: int, prompt_tokens: int, max_tokens: int, seed: int = 0, vocab_size: int = VOCAB_SIZE
) -> list[Arrival]:
    """`rate` requests a second; an infinite rate sends all at once."""
    rng = np.random.default_rng(seed)
    gaps = rng.exponential(1 / rate, requests)
    times = (gaps.cumsum() - gaps[0]).tolist()
    return [Arrival(at, rng.integers(vocab_size, size=prompt_tokens).tolist(), max_tokens) for at in times]


def conversations(users: int, turns: int, prompt_tokens: int, max_tokens: int, seed: int = 0) -> list[Arrival]:
    """All users start at once, and each writes again as soon as the reply has come."""
    rng, lengths = np.random.default_rng(seed), [prompt_tokens] + [LATER_MESSAGE] * (turns - 1)
    return [Arrival(0, _words(rng, length), max_tokens, user) for length in lengths for user in range(users)]


def read_trace(path: Path, seed: int = 0, vocab_size: int = VOCAB_SIZE) -> list[Arrival]:
    rng, trace = np.random.default_rng(seed), []
    try:
        lines = path.read_text("utf-8-sig").split("\n")  # `splitlines` would also cut at a U+2028 in a prompt
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8: {error}") from None
    for number, text in enumerate(lines, 1):
        if not text.strip():
            continue
        try:
            line = msgspec.json.decode(text, type=_Line, strict=False)  # pandas writes 12.0 in a column with gaps
        except msgspec.DecodeError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
        size = line.prompt_tokens or 0
        made_up = rng.integers(vocab_size, size=size).tolist() if line.conversation is None else _words(rng, size)
        trace.append(Arrival(line.at, line.prompt or made_up, line.max_tokens, line.conversation))
    if not trace:
        raise ValueError(f"{path} holds no requests")
    return trace
