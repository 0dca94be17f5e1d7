"""A request's tokens, step by step, as the updates that its caller gets."""

from collections.abc import Callable, Sequence

from jgdn.engine.repetition import RepetitionDetector
from jgdn.engine.results import Logprobs, Token, Update, Usage
from jgdn.errors import RequestError
from jgdn.schedule.request import Request
from jgdn.text.detokenizer import Detokenizer
from jgdn.text.restriction import Constraint
from jgdn.text.tokenizer import Tokenizer

Sink = Callable[[Update], None]

DEAD_END = "No token is allowed here by the format, allowed_token_ids and bad_words together."


class Output:
    def __init__(self, request: Request, tokenizer: Tokenizer, sink: Sink, constraint: Constraint | None) -> None:
        self.request, self.sink, self.constraint = request, sink, constraint
        self.drafts: list[int] = []  # what its next step verifies, and their parents, as in `StepResult`
        self.parents: list[int] = []
        self.prompt_logprobs: list[Logprobs | None] | None = [None] if request.scores_prompt else None
        self.stopped_by_host = False  # for a reason that the device does not see
        self.is_aborted = False  # it is to end with its next token
        self._stop_reason: str | int | None = None
        thinking = not request.params.stop_in_thinking and request.limits.ends_in_thinking(request.tokens)
        self._detokenizer = Detokenizer(tokenizer, request.params, thinking=thinking)
        detection = request.params.repetition_detection
        self._repetition = RepetitionDetector(detection) if detection else None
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

    def drafted_paths(self) -> list[tuple[int, ...]]:
        """Each draft, after those that it follows."""
        paths: list[tuple[int, ...]] = [()]
        for token, parent in zip(self.drafts, self.parents, strict=True):
            if token >= 0:
                paths.append((*paths[parent], token))
        return paths[1:]

    def take(self, drawn: list[int], offered: int, logprobs: Sequence[Logprobs] | None, last_node: int) -> Update:
        """Append one step's tokens, all but the last of them accepted drafts, as far as the first reason to stop."""
        if self.request.masks and not self.request.masks.result()[last_node].any():  # after an accepted draft
            raise RequestError(DEAD_END)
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
            self.stopped_by_host = True
            return text, "stop"
        if self.request.length == self.request.limit:
            return text + self._detokenizer.flush(), "length"
        if self.is_aborted:
            self.stopped_by_host = True
            return text + self._detokenizer.flush(), "abort"
        request = self.request
        repeats = self._repetition and self._repetition.push(request.tokens[request.prompt_length :])
        if repeats and request.generated >= params.min_tokens:
            self.stopped_by_host, self._stop_reason = True, "repetition_detected"
            return text + self._detokenizer.flush(), "repetition"
        return text, None
