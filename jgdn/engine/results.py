"""What the engine returns: tokens, updates and completions."""

from dataclasses import dataclass, field
from typing import Any

from jgdn.text.events import Event
from jgdn.text.reply import ReplyParser


@dataclass(frozen=True, slots=True)
class Logprobs:
    """The model's own log-probabilities at one position, before temperature and penalties."""

    logprob: float
    top: tuple[tuple[int, float], ...]  # (token id, log-probability), likeliest first; or for logprob_token_ids


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    text: str  # the text that this token releases: none while a character or a stop string is incomplete
    drafted: bool = False  # it was a draft that the model accepted
    logprobs: Logprobs | None = None
    finish_reason: str | None = None  # "stop", "length", "repetition" or "abort", on the last token


@dataclass(frozen=True, slots=True)
class Usage:
    """A request's counts so far."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    steps: int = 0  # model passes that yielded tokens, the last of prefill included
    accepted_drafts: int = 0
    rejected_drafts: int = 0
    queue_seconds: float = 0.0


@dataclass(frozen=True, slots=True)
class Update:
    """What one step gave one request. The last update has a finish reason or an error; a cancelled request has none."""

    tokens: tuple[Token, ...]
    usage: Usage
    finish_reason: str | None = None  # with max_tokens=0 it comes with no token
    prompt_logprobs: tuple[Logprobs | None, ...] | None = None  # whole, on the first update; the first entry is None
    error: BaseException | None = None
    stop_reason: str | int | None = None  # the request's own stop string or stop token that ended it


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]
    finish_reason: str
    tokens_per_step: float
    usage: Usage
    logprobs: list[Logprobs] | None = None
    prompt_logprobs: list[Logprobs | None] | None = None
    # A reply to messages in its parts. For any other prompt, `content` is `text`.
    content: str = ""
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # as in OpenAI's messages


def reply_events(parser: ReplyParser, token: Token, update: Update) -> list[Event]:
    """Feeds one of an update's tokens to its reply's parser."""
    events = parser.feed(token.text, token.id)
    if token.finish_reason:
        events += parser.end(token.finish_reason, interrupted=update.stop_reason is not None)
    return events
