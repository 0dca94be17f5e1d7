"""The engine as the dialects see it: its names, the server's defaults, and the limits on what one request may ask."""

import random
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jgdn.errors import RequestError, refusal, validate
from jgdn.schedule.sampling_params import SamplingParams
from jgdn.text.images import Chat
from serve.api.errors import CONTEXT_FULL, HttpError, too_large
from serve.api.handler import Choice
from serve.api.protocol import Json

if TYPE_CHECKING:
    from jgdn.engine.engine import Engine

MAX_PROMPT_TOKENS = 2**20  # in all of a request's prompts, unless the context is longer
MAX_TOKENS_TIMES_N = 2**23
MAX_BIASES_TIMES_N = 2**20
MAX_PROMPT_LOGPROBS = 2**20  # prompt tokens × n × (1 + alternatives)

_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("stop", "stop_token_ids", "stop_in_thinking", "min_tokens", "ignore_eos", "include_stop_str_in_output"),
    *("skip_special_tokens", "cache_salt"),
)


class ServedModel:
    """With no `names`, it answers to any. `seed` makes the seeds of requests that bring none."""

    def __init__(
        self,
        engine: "Engine",
        names: Sequence[str] = (),
        template_defaults: Mapping[str, Any] | None = None,
        stop_in_thinking: bool = True,
        seed: int | None = None,
    ) -> None:
        self.engine, self.tokenizer, self.context = engine, engine.tokenizer, engine.max_model_len
        self.names = tuple(names) or ("default",)
        self.template_defaults = dict(template_defaults or {})
        self.most_tokens = max(MAX_PROMPT_TOKENS, self.context)
        self._most_read = min(self.most_tokens, max(4 * self.context, 2**16))  # of a prompt that is too long
        self._any_name = not names
        self._stop_in_thinking = stop_in_thinking
        self._seeds = None if seed is None else random.Random(seed)

    def check_name(self, name: Any) -> None:
        if validate(name, str, "model") and not self._any_name and name not in self.names:
            message = f"The model {name[:200]!r} does not exist. This server has {', '.join(self.names)}."
            raise HttpError(404, message, "model", "model_not_found")

    def params(self, body: Json, **fields: Any) -> SamplingParams:
        """From the sampling fields that every dialect takes under vLLM's names, and its own in `fields`."""
        sampling = {"stop_in_thinking": self._stop_in_thinking} | {
            name: body[name] for name in _SAMPLING if name in body
        }
        biases = validate(body.get("logit_bias", {}), dict, "logit_bias")
        try:
            sampling["logit_bias"] = {int(token): bias for token, bias in biases.items()}  # type: ignore[assignment]
        except ValueError:
            raise refusal("logit_bias", "keyed by token ids", biases) from None
        return self.engine.params(**sampling | fields)

    def encode(self, text: str) -> list[int]:
        """A prompt's tokens, or as many as show that it is far too long."""
        return self.tokenizer.encode(text, self._most_read)

    def chat(self, messages: Sequence[Json], variables: Json, bounds: Any, *, whole: bool = False) -> Chat:
        """As `encode`, or if `whole` as `count`."""
        most = self.most_tokens if whole else self._most_read
        chat = self.engine.image_reader.chat(self.tokenizer, messages, variables, bounds, most=most)
        self._countable(chat.ids if whole else [])
        return chat

    def count(self, text: str) -> list[int]:
        """All of a text's tokens, though they may not fit in the context."""
        return self._countable(self.tokenizer.encode(text, self.most_tokens))

    def _countable(self, ids: list[int]) -> list[int]:
        if len(ids) > self.most_tokens:
            raise too_large(f"The text has more than {self.most_tokens} tokens, which is the most that are counted.")
        return ids

    def choices(self, prompts: Iterable[list[int]], params: SamplingParams, n: int = 1) -> list[Choice]:
        """`n` replies to each prompt in turn."""
        seed = self._seeds.getrandbits(64) if self._seeds and params.seed is None else params.seed
        copies = params.changed(seed=seed).copies(n)
        choices: list[Choice] = []
        tokens = 0
        for ids in prompts:
            if len(ids) > self._most_read:
                message = f"This model's maximum context length is {self.context} tokens, but the prompt has more than"
                raise RequestError(f"{message} {self._most_read}.", "prompt", CONTEXT_FULL)
            self.engine.check(ids, params)
            prompt, tokens = np.array(ids, np.int32), tokens + len(ids)
            choices += [Choice(prompt, each) for each in copies]
            at_most("prompt", "The tokens in all prompts", tokens, self.most_tokens)
            at_most("n", "Prompt tokens × n", tokens * n, MAX_TOKENS_TIMES_N)
            biases = len(params.logit_bias) * len(choices)
            at_most("logit_bias", "The entries of logit_bias × prompts × n", biases, MAX_BIASES_TIMES_N)
            if params.prompt_logprobs is not None:
                scores = tokens * n * (1 + params.prompt_logprobs)
                at_most("prompt", "Scored prompt tokens × n × (1 + alternatives)", scores, MAX_PROMPT_LOGPROBS)
        return choices


def at_most(param: str, what: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise RequestError(f"{what} must be at most {limit}.", param)
