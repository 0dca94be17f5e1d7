"""The model as the dialects see it: its names, the request builder, and the limits on what one HTTP request may ask."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any

from msgspec import Meta

from jgdn.errors import RequestError, validate
from jgdn.text.attachments import forgiving
from jgdn.text.builder import ADAPTER, Conversation, GenerationRequest, RequestBuilder
from serve.api.errors import HttpError, too_large
from serve.api.protocol import Json, refuse_unsupported
from serve.api.stored import Storage
from serve.api.unsupported import UNSUPPORTED

MAX_TOKENS_TIMES_N = 2**23
MAX_BIASES_TIMES_N = 2**20
MAX_PROMPT_LOGPROBS = 2**20  # prompt tokens × n × (1 + alternatives)

# Each dialect spells these in its own way, and passes them as keywords.
_DIALECT_FIELDS = dict.fromkeys(("max_tokens", "logprobs", "prompt_logprobs"))
Requests = list[GenerationRequest]
Limit = Annotated[int, Meta(ge=1, lt=2**31)]  # on a reply's tokens


@dataclass(frozen=True)
class ServedModel:
    builder: RequestBuilder
    served_names: Sequence[str] = ()  # with none, it answers to any
    seeds: random.Random | None = None  # for requests that bring no seed
    tokens_as_ids: bool = False  # the default of return_tokens_as_token_ids
    always_usage: bool = False  # in every event of a chat's or a completion's stream
    storage: Storage = field(default_factory=Storage)
    adapter: str | None = None  # that the request names in place of the model

    @property
    def names(self) -> Sequence[str]:
        """Replies carry the first."""
        return (self.adapter,) if self.adapter else self.served_names or ("default",)

    def named(self, name: Any) -> "ServedModel":
        """The model, or the adapter, that a request names."""
        if validate(name, str, "model") in self.builder.adapters:
            return replace(self, adapter=name)
        if name and self.served_names and name not in self.served_names:
            message = f"The model {name[:200]!r} does not exist. This server has {', '.join(self.names)}"
            raise HttpError(404, ", ".join([message, *self.builder.adapters]) + ".", "model", "model_not_found")
        return self

    def completions(self, prompts: Iterable[Any], fields: Json, n: int, **own: Any) -> Requests:
        """`n` requests for each prompt in turn. `own` are the fields that the dialect has translated."""
        return self._copies(self.builder.completions(prompts, self._fields(fields, own)), n)

    def chat(self, chat: Conversation, fields: Json, n: int = 1, clip: bool = False, **own: Any) -> Requests:
        build = partial(self.builder.chat, chat, self._fields(fields, own), clip_max_tokens=clip)
        return self._copies([forgiving(build, chat.messages, chat.refuse)], n)

    def encode(self, chat: Conversation, fields: Json, most: int) -> list[int]:
        """A conversation's token ids, which are cut short once there are more than `most`."""
        encode = partial(self.builder.encode_messages, chat, fields, most)
        return forgiving(encode, chat.messages, chat.refuse)[1].ids.tolist()

    def tokenize(self, prompt: str | Conversation, fields: Json) -> list[int]:
        """All of a prompt's tokens, even if they do not fit in the context."""
        refuse_unsupported(fields, UNSUPPORTED)
        most = self.builder.max_prompt_tokens
        if isinstance(prompt, str):
            ids = self.builder.tokenizer.encode(prompt, most)
        else:
            ids = self.encode(prompt, fields, most)
        if len(ids) > most:
            raise too_large(f"The text has more than {most} tokens, which is the most that are counted.")
        return ids

    def _fields(self, fields: Json, own: Json) -> Json:
        refuse_unsupported(fields, UNSUPPORTED)
        seed = {"seed": self.seeds.getrandbits(64)} if self.seeds and "seed" not in fields else {}
        return fields | seed | _DIALECT_FIELDS | own | {ADAPTER: self.adapter}

    def _copies(self, requests: Iterable[GenerationRequest], n: int) -> Requests:
        copies: Requests = []
        tokens = 0
        for request in requests:
            copies += request.copies(n)
            params, tokens = request.params, tokens + len(request.prompt)
            at_most("prompt", "The tokens in all prompts", tokens, self.builder.max_prompt_tokens)
            at_most("n", "Prompt tokens × n", tokens * n, MAX_TOKENS_TIMES_N)
            biases = len(params.logit_bias) * len(copies)
            at_most("logit_bias", "The entries of logit_bias × prompts × n", biases, MAX_BIASES_TIMES_N)
            if params.prompt_logprobs is not None:
                scores = tokens * n * (1 + params.prompt_logprobs)
                at_most("prompt", "Scored prompt tokens × n × (1 + alternatives)", scores, MAX_PROMPT_LOGPROBS)
        return copies


def at_most(param: str, what: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise RequestError(f"{what} must be at most {limit}.", param)
