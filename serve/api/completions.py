"""/v1/completions."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from jgdn.engine.results import Logprobs, Token, Update
from jgdn.errors import RequestError
from jgdn.schedule.sampling_params import SamplingParams, refusal
from jgdn.text.detokenizer import Detokenizer
from jgdn.text.grammar import GrammarCompiler
from jgdn.text.tokenizer import Tokenizer
from serve.api.choice import Choice, Generation, Plan, finite
from serve.api.formats import request_grammar
from serve.api.protocol import MAX_CHOICES, Delivery, Json, optional, refuse_unsupported, sampling_fields, token_ids

if TYPE_CHECKING:
    from jgdn.engine.engine import Engine

DEFAULT_MAX_TOKENS = 16


def plan_completion(body: Json, engine: "Engine", compiler: GrammarCompiler) -> Plan:
    refuse_unsupported(body)
    delivery, echo = Delivery.parse(body), optional(body, "echo", False)
    logprobs = None if body.get("logprobs") is False else body.get("logprobs")
    params = engine.params(
        **sampling_fields(body),
        max_tokens=body.get("max_tokens", body.get("max_completion_tokens", DEFAULT_MAX_TOKENS)),
        logprobs=logprobs,
        prompt_logprobs=logprobs if echo else None,
    )
    if params.max_tokens == 0 and not echo:
        raise RequestError("max_tokens may be 0 only with echo.", "max_tokens")
    prompts = _prompts(body.get("prompt"))
    if len(prompts) * delivery.n > MAX_CHOICES:
        raise RequestError(f"Prompts times n must be at most {MAX_CHOICES}.", "prompt")

    tokenizer, grammar = engine.tokenizer, request_grammar(body, compiler)
    choices: list[Choice] = []
    for prompt in prompts:
        ids = tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        engine.check(ids, params)
        echoed = None if not echo else prompt if isinstance(prompt, str) else tokenizer.decode(ids)
        for generation in Generation(ids, params, grammar and grammar.copy()).copies(delivery.n):
            choices.append(TextChoice(len(choices), generation, tokenizer, delivery, echoed))
    return Plan(choices, delivery, "cmpl", "text_completion", "text_completion")


def _prompts(prompt: Any) -> Sequence[str | list[int]]:
    if isinstance(prompt, str):
        return [prompt]
    if not isinstance(prompt, list) or not prompt:
        raise refusal("prompt", "text, token ids, or a list of either", prompt)
    if isinstance(prompt[0], int):
        return [token_ids("prompt", prompt)]
    return [entry if isinstance(entry, str) else token_ids("prompt", entry) for entry in prompt]


class TextChoice(Choice):
    def __init__(
        self, index: int, generation: Generation, tokenizer: Tokenizer, delivery: Delivery, echoed: str | None
    ) -> None:
        super().__init__(index, generation, tokenizer, delivery)
        self._echoed = echoed
        self._offset = 0  # of the next token in the choice's text, counted before any text is held back
        self._measure = Detokenizer(
            tokenizer, SamplingParams(skip_special_tokens=generation.params.skip_special_tokens)
        )

    def _opening(self, update: Update) -> Iterator[Json]:
        if self._echoed is None:
            return
        logprobs = None
        if update.prompt_logprobs is not None:
            measure = Detokenizer(self._tokenizer, SamplingParams(skip_special_tokens=False))
            logprobs = self._logprobs(self.generation.prompt, update.prompt_logprobs, measure)
        self._offset = len(self._echoed)
        finish_reason = None if update.tokens else update.finish_reason
        yield {"index": self.index, "text": self._echoed, "logprobs": logprobs, "finish_reason": finish_reason}

    def _event(self, token: Token) -> Json:
        logprobs = token.logprobs and self._logprobs([token.id], [token.logprobs], self._measure)
        event = {"index": self.index, "text": token.text, "logprobs": logprobs, "finish_reason": token.finish_reason}
        if self._delivery.token_ids and self.sent == 1:
            event["prompt_token_ids"] = self.generation.prompt
        return event

    def _joined(self, events: Sequence[Json]) -> Json:
        joined: Json = {"text": "".join(event["text"] for event in events)}
        if self._delivery.token_ids:
            joined["prompt_token_ids"] = self.generation.prompt
        return joined

    def _logprobs(self, tokens: Sequence[int], entries: Sequence[Logprobs | None], measure: Detokenizer) -> Json:
        table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, entry in zip(tokens, entries, strict=True):
            top = entry and {self._token_name(id): finite(value) for id, value in (*entry.top, (token, entry.logprob))}
            table["tokens"].append(self._token_name(token))
            table["token_logprobs"].append(entry and finite(entry.logprob))
            table["top_logprobs"].append(top)
            table["text_offset"].append(self._offset)
            self._offset += len(measure.push(token)[0])
        return table
