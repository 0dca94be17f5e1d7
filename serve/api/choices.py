"""What completions and chat completions share: a list of choices, and one event for each token."""

import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta, Raw, Struct, field

from jgdn.engine.results import Logprobs, Token, Update
from jgdn.errors import RequestError
from jgdn.schedule.sampling_params import Alternatives
from jgdn.text.builder import GenerationRequest
from serve.api.handler import ApiHandler
from serve.api.long_answers import MANY_TOKENS, PackedList, frame_parts
from serve.api.model import ServedModel
from serve.api.protocol import DONE, Json, frame, to_json

MAX_N = 128
MAX_ECHOED = 2**26  # characters × n
MAX_WHOLE_BYTES = 512 * 2**20  # of the JSON of a response that is not streamed


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ChoicesBody(Struct):
    """How many replies a prompt gets, and what is sent with them."""

    n: Annotated[int, Meta(ge=1, le=MAX_N)] = 1
    stream: bool = False
    stream_options: StreamOptions = field(default_factory=StreamOptions)
    prompt_logprobs: Alternatives | None = None
    logprob_token_ids: list[int] = []
    request_id: Annotated[str, Meta(max_length=256)] = ""
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None

    def check_named_tokens(self, *, has_logprobs: bool) -> None:
        if self.logprob_token_ids and not has_logprobs:
            raise RequestError("logprob_token_ids needs logprobs to be set.", "logprob_token_ids")


class ChoicesHandler(ApiHandler):
    names: ClassVar[tuple[str, str, str]]  # the prefix of its id, and the `object` of a whole response and of an event
    prompt_on_top: ClassVar[bool]  # vLLM puts what it says of a chat's prompt beside the choices, and not in each

    def __init__(self, model: ServedModel, body: ChoicesBody, id: str, requests: Sequence[GenerationRequest]) -> None:
        super().__init__(requests, body.stream)
        if body.return_tokens_as_token_ids is None:
            body.return_tokens_as_token_ids = model.tokens_as_ids
        if model.always_usage:
            body.stream_options = StreamOptions(include_usage=True, continuous_usage_stats=True)
        self._tokenizer, self._body = model.builder.tokenizer, body
        prefix, kind = self.names[0], self.names[1 + body.stream]
        self._head: Json = {"id": f"{prefix}-{body.request_id or id}", "object": kind, "created": int(time.time())}
        self._head["model"] = model.names[0]
        self._prompt_alternatives = model.builder.alternatives(body.prompt_logprobs, "prompt_logprobs")
        self._prompt_text: str | None = None  # if it is to be sent
        self._repeats_prompt = body.return_token_ids or body.prompt_logprobs is not None
        self._sent = [0] * len(requests)  # tokens that have become events
        # Without a stream: each choice so far, its entries' lists by their names, and the size of those as JSON.
        self._whole: list[Json] = [{"index": index} for index in range(len(requests))]
        self._lists, self._size = [defaultdict[str, PackedList](PackedList) for _ in requests], 0
        prompts = requests[:: body.n] if body.return_token_ids else ()
        self._prompt_ids = [Raw(to_json(request.prompt.tolist())) for request in prompts]  # once, and not n times

    def tokens_in(self, index: int, update: Update) -> int:
        repeats_prompt = self._repeats_prompt and not self._sent[index]
        return len(update.tokens) + (len(self.requests[index].prompt) if repeats_prompt else 0)

    def framed(self, index: int, update: Update) -> Iterable[bytes]:
        if self.tokens_in(index, update) > MANY_TOKENS:
            return frame_parts(self.events(index, update))
        return super().framed(index, update)

    def events(self, index: int, update: Update) -> Iterator[Json]:
        about_prompt = {} if self._sent[index] else self._about_prompt(index, update)
        for entry in self._choice_entries(index, update):
            if not self.stream:
                self._keep(index, entry, about_prompt)
                continue
            event = self._head | {"choices": [entry]}
            (event if self.prompt_on_top else entry).update(about_prompt)
            about_prompt = {}
            if self._body.stream_options.continuous_usage_stats:
                event["usage"] = _counts(len(self.requests[index].prompt), self._sent[index])
            yield event

    def closing(self) -> bytes:
        wanted = self._body.stream_options.include_usage
        return frame([self._head | {"choices": [], "usage": self._usage()}] if wanted else []) + DONE

    def whole(self) -> Json:
        for choice, lists in zip(self._whole, self._lists, strict=True):
            choice |= self._joined(msgspec.json.decode(b"".join(lists.pop("pieces").parts())))
            token_ids = lists.pop("token_ids")
            choice |= {"logprobs": lists or None, "token_ids": token_ids if self._body.return_token_ids else None}
            for name in ("prompt_token_ids", "prompt_logprobs"):  # vLLM's clients read these even when they are null
                (self._head if self.prompt_on_top else choice).setdefault(name, None)
        return self._head | {"choices": self._whole, "usage": self._usage()}

    def _keep(self, index: int, entry: Json, about_prompt: Json) -> None:
        """Adds an entry that a stream would send to the whole response."""
        (self._head if self.prompt_on_top else self._whole[index]).update(about_prompt)
        self._whole[index] |= {name: entry.get(name) for name in ("finish_reason", "stop_reason")}
        lists = {"pieces": [entry.get("delta", entry.get("text"))], "token_ids": entry.get("token_ids", ())}
        for name, values in (lists | (entry["logprobs"] or {})).items():
            self._size += self._lists[index][name].extend(values)
        if self._size > MAX_WHOLE_BYTES:
            message = f"The response has passed {MAX_WHOLE_BYTES >> 20} MiB. Stream it, or ask for less."
            raise RequestError(message, "stream", "response_too_large")

    def _choice_entries(self, index: int, update: Update) -> Iterator[Json]:
        if not self._sent[index]:
            yield from self._first_entries(index, update)
        for token in update.tokens:
            self._sent[index] += 1
            entry = self._entry(index, token, update)
            entry["drafted"] = token.drafted
            if token.finish_reason:
                entry["stop_reason"] = update.stop_reason
            if self._body.return_token_ids:
                entry["token_ids"] = [token.id]
            yield entry

    def _about_prompt(self, index: int, update: Update) -> Json:
        about: Json = {} if index or self._prompt_text is None else {"prompt_text": self._prompt_text}
        prompt, count = self.requests[index].prompt, self._prompt_alternatives
        if self._body.return_token_ids:
            about["prompt_token_ids"] = self._prompt_ids[index // self._body.n]
        if count is not None and update.prompt_logprobs is not None:
            scored = zip(prompt.tolist(), update.prompt_logprobs, strict=True)
            about["prompt_logprobs"] = [scores and self._ranked(token, scores, count) for token, scores in scored]
        return about

    def _ranked(self, token: int, scores: Logprobs, count: int) -> Raw:
        """A prompt token's logprobs in vLLM's form. Its rank is known only if it is among the alternatives."""
        ranks = {id: (logprob, rank) for rank, (id, logprob) in enumerate(scores.top[:count], 1)}
        entries = {
            str(id): {"logprob": finite(logprob), "rank": rank, "decoded_token": self._token_name(id)}
            for id, (logprob, rank) in ({token: (scores.logprob, None)} | ranks).items()
        }
        return Raw(to_json(entries))  # or a long prompt's would be a million dicts to hold and to collect

    def _usage(self) -> Json:
        prompts = self.usages[:: self._body.n]
        usage = _counts(sum(each.prompt_tokens for each in prompts), sum(self._sent))
        usage["prompt_tokens_details"] = {"cached_tokens": sum(each.cached_tokens for each in prompts)}
        usage["completion_tokens_details"] = {
            "reasoning_tokens": sum(parser.thinking_tokens for parser in self._parsers),
            "accepted_prediction_tokens": sum(each.accepted_drafts for each in self.usages),
            "rejected_prediction_tokens": sum(each.rejected_drafts for each in self.usages),
        }
        return usage

    def _token_name(self, token: int) -> str:
        """A token as logprobs name it. No two tokens share a name, though some are only part of a character."""
        data = self._tokenizer.token_bytes(token)
        if self._body.return_tokens_as_token_ids or not data:
            return f"token_id:{token}"
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    @abstractmethod
    def _first_entries(self, index: int, update: Update) -> Iterator[Json]:
        """Entries of `choices` that come before the first token's."""

    @abstractmethod
    def _entry(self, index: int, token: Token, update: Update) -> Json: ...

    @abstractmethod
    def _joined(self, pieces: Sequence[Any]) -> Json:
        """The text or the message that a choice's texts or deltas add up to."""


def _counts(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def finite(logprob: float) -> float:
    """JSON has no -Infinity. This is the floor that OpenAI and vLLM use."""
    return max(-9999.0, logprob)
