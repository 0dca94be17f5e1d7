"""A request's tokens, step by step, as the updates that its caller gets."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Protocol

import numpy as np

from jgdn.engine.results import Logprobs, Token, Update, Usage
from jgdn.schedule.request import Request
from jgdn.text.detokenizer import Detokenizer
from jgdn.text.tokenizer import Tokenizer

Sink = Callable[[Update], None]


class Constraint(Protocol):
    """A grammar. The engine's thread calls it, so its work must be done elsewhere."""

    def masks(self, taken: Sequence[int], drafts: Sequence[int]) -> Future[np.ndarray]:
        """Take the tokens generated since the last call, then say what may come after each of drafts[:i].

        The result is i32[len(drafts) + 1, ceil(vocab / 32)], with token t at bit t % 32 of word t // 32. Rows after a
        draft that is not allowed are never used. Until it is there this request alone waits, and an exception ends it
        alone. There is one call at a time, the first with no tokens and no drafts.
        """


class Output:
    def __init__(self, request: Request, tokenizer: Tokenizer, sink: Sink, constraint: Constraint | None) -> None:
        self.request, self.sink, self.constraint = request, sink, constraint
        self.drafts: list[int] = []  # what its next step verifies
        self.prompt_logprobs: list[Logprobs | None] | None = [None] if request.scores_prompt else None
        self.stopped_by_text = False
        self._stop_reason: str | int | None = None
        thinking = not request.params.stop_in_thinking and request.limits.ends_in_thinking(request.tokens)
        self._detokenizer = Detokenizer(tokenizer, request.params, thinking=thinking)
        self._steps = self._accepted_drafts = self._rejected_drafts = 0

    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=self.request.prompt_length,
            cached_tokens=self.request.cached_tokens,
            completion_tokens=self.request.generated,
            steps=self._steps,
            accepted_drafts=self._accepted_drafts,
            rejected_drafts=self._rejected_drafts,
            queue_seconds=self.request.queue_seconds or 0.0,
        )

    def take(self, drawn: list[int], offered: int, logprobs: Sequence[Logprobs] | None) -> Update:
        """Append one step's tokens, all but the last of them accepted drafts, as far as the first reason to stop."""
        tokens: list[Token] = []
        reason = "length" if self.request.length == self.request.limit else None
        for index, token in enumerate(drawn):
            if reason:
                break
            self.request.append(token)
            text, reason = self._release(token)
            tokens.append(Token(token, text, index < len(drawn) - 1, logprobs[index] if logprobs else None, reason))
        accepted = min(len(tokens), max(len(drawn) - 1, 0))
        self._steps += 1
        self._accepted_drafts += accepted
        self._rejected_drafts += offered - accepted
        scores, self.prompt_logprobs = self.prompt_logprobs, None
        scored = None if scores is None else tuple(scores)
        return Update(tuple(tokens), self.usage(), reason, scored, stop_reason=self._stop_reason)

    def _release(self, token: int) -> tuple[str, str | None]:
        params = self.request.params
        if token in self.request.stop_tokens:
            self._stop_reason = token if token in params.stop_token_ids else None
            text = self._detokenizer.push(token)[0] if params.include_stop_str_in_output else ""
            return text + self._detokenizer.flush(), "stop"
        text, self._stop_reason = self._detokenizer.push(token)
        if self._stop_reason is not None:
            self.stopped_by_text = True
            return text, "stop"
        if self.request.length == self.request.limit:
            return text + self._detokenizer.flush(), "length"
        return text, None
