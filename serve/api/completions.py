"""/v1/completions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from jgdn.engine.results import Logprobs, Token, Update
from jgdn.errors import RequestError, refusal, validate
from jgdn.schedule.sampling_params import Alternatives, Count, SamplingParams
from jgdn.text.detokenizer import Detokenizer
from serve.api.choices import MAX_ECHOED, ChoicesBody, ChoicesHandler, finite
from serve.api.model import ServedModel, at_most
from serve.api.protocol import Json

DEFAULT_MAX_TOKENS = 16
MAX_CHOICES = 1024  # prompts × n


class _Body(ChoicesBody, kw_only=True):
    prompt: str | list[Count | str | list[Count]]
    max_tokens: Count | None = None
    max_completion_tokens: Count = DEFAULT_MAX_TOKENS
    echo: bool = False
    logprobs: Alternatives | bool | None = None

    @property
    def prompts(self) -> Sequence[Any]:
        """The request's prompts, each text or token ids."""
        if isinstance(self.prompt, str):
            return [self.prompt]
        kinds = {type(entry) is int for entry in self.prompt}
        if len(kinds) != 1:
            raise refusal("prompt", "text, token ids, or a list of either", self.prompt)
        return [self.prompt] if True in kinds else self.prompt


class CompletionHandler(ChoicesHandler):
    body_type = _Body
    names, prompt_on_top = ("cmpl", "text_completion", "text_completion"), False

    def __init__(self, model: ServedModel, fields: Json, id: str) -> None:
        body: _Body = validate(fields, _Body)
        self._alternatives = model.builder.alternatives(None if body.logprobs is False else body.logprobs, "logprobs")
        body.check_named_tokens(has_logprobs=self._alternatives is not None)
        for_prompt = model.builder.alternatives(body.prompt_logprobs, "prompt_logprobs")
        scored = [count for count in (for_prompt, self._alternatives if body.echo else None) if count is not None]
        max_tokens = body.max_completion_tokens if body.max_tokens is None else body.max_tokens
        if max_tokens == 0 and not body.echo:
            raise RequestError("max_tokens may be 0 only with echo.", "max_tokens")
        if max_tokens == 0 and body.logprob_token_ids:
            raise RequestError("logprob_token_ids scores the reply, and max_tokens is 0.", "logprob_token_ids")
        prompts, tokenizer = body.prompts, model.builder.tokenizer
        at_most("prompt", "Prompts × n", len(prompts) * body.n, MAX_CHOICES)
        own = {"max_tokens": max_tokens, "logprobs": self._alternatives, "prompt_logprobs": max(scored, default=None)}
        requests = model.completions(prompts, fields, body.n, **own)
        super().__init__(model, body, id, requests)

        if requests[0].params.truncate_prompt_tokens:
            prompts = [request.prompt.tolist() for request in requests[:: body.n]]
        self._echoed = [p if isinstance(p, str) else tokenizer.decode(p) for p in prompts] if body.echo else []
        at_most("echo", "Echoed characters × n", sum(map(len, self._echoed)) * body.n, MAX_ECHOED)
        self._repeats_prompt |= body.echo
        # A token's offset in its choice's text is counted before any text is held back.
        self._offsets = [0] * len(requests)
        plain = SamplingParams(skip_special_tokens=requests[0].params.skip_special_tokens)
        self._measures = [Detokenizer(tokenizer, plain) for _ in requests]

    def _first_entries(self, index: int, update: Update) -> Iterator[Json]:
        if not self._echoed:
            return
        text, logprobs = self._echoed[index // self._body.n], None
        if self._alternatives is not None and update.prompt_logprobs is not None:
            measure = Detokenizer(self._tokenizer, SamplingParams(skip_special_tokens=False))
            scores = [each and replace(each, top=each.top[: self._alternatives]) for each in update.prompt_logprobs]
            logprobs = self._logprobs(index, self.requests[index].prompt.tolist(), scores, measure)
        self._offsets[index] = len(text)
        finish_reason = None if update.tokens else update.finish_reason
        yield {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish_reason}

    def _entry(self, index: int, token: Token, update: Update) -> Json:
        logprobs = token.logprobs and self._logprobs(index, [token.id], [token.logprobs], self._measures[index])
        return {"index": index, "text": token.text, "logprobs": logprobs, "finish_reason": token.finish_reason}

    def _joined(self, pieces: Sequence[str]) -> Json:
        return {"text": "".join(pieces)}

    def _logprobs(
        self, index: int, tokens: Sequence[int], scores: Sequence[Logprobs | None], measure: Detokenizer
    ) -> Json:
        table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, score in zip(tokens, scores, strict=True):
            named = ((token, score.logprob), *score.top) if score else ()
            table["tokens"].append(self._token_name(token))
            table["token_logprobs"].append(score and finite(score.logprob))
            table["top_logprobs"].append({self._token_name(id): finite(value) for id, value in named} or None)
            table["text_offset"].append(self._offsets[index])
            self._offsets[index] += len(measure.push(token)[0])
        return table
