"""What completions and chat completions share: a list of choices, and one event for each token."""

import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, ClassVar

from msgspec import Meta, Raw, Struct, field

from jgdn.engine.results import Logprobs, Token, Update
from jgdn.schedule.sampling_params import Alternatives
from serve.api.errors import HttpError
from serve.api.handler import ApiHandler, Choice
from serve.api.long_answers import MANY_TOKENS, frame_parts
from serve.api.model import ServedModel
from serve.api.protocol import Json, frame, openai_error, to_json

MAX_N = 128
DONE = b"data: [DONE]\n\n"

# Fields of other servers that would change the answer, each with the values at which it does nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("suffix", "functions", "audio", "web_search_options", "documents", "chat_template"), ()),
    **dict.fromkeys(("prompt_embeds", "allowed_token_ids", "bad_words", "logits_processors", "lora_path"), ()),
    **dict.fromkeys(("truncate_prompt_tokens", "structural_tag"), ()),
    **dict.fromkeys(("guided_grammar", "grammar", "ebnf", "regex", "json_schema", "stop_regex"), ()),
    **dict.fromkeys(("best_of", "length_penalty", "typical_p", "tfs_z", "repeat_penalty"), (1,)),
    **dict.fromkeys(("use_beam_search", "top_a", "mirostat", "dry_multiplier", "xtc_probability"), (0,)),
    "function_call": ("none",),
    "modalities": (["text"],),
}


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ChoicesBody(Struct):
    """How many replies a prompt gets, and what is sent with them."""

    n: Annotated[int, Meta(ge=1, le=MAX_N)] = 1
    stream: bool = False
    stream_options: StreamOptions = field(default_factory=StreamOptions)
    prompt_logprobs: Alternatives | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


def stream_failure(error: HttpError) -> bytes:
    return frame([openai_error(error)]) + DONE


class ChoicesExchange(ApiHandler):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    event_object: ClassVar[str]
    prompt_on_top: ClassVar[bool]  # vLLM puts what it says of a chat's prompt beside the choices, and not in each

    def __init__(self, model: ServedModel, body: ChoicesBody, id: str, choices: Sequence[Choice], **rest: Any) -> None:
        super().__init__(choices, body.stream, **rest)
        self._tokenizer, self._body = model.tokenizer, body
        kind = self.event_object if body.stream else self.whole_object
        self._head = {"id": f"{self.id_prefix}-{id}", "object": kind, "created": int(time.time())}
        self._head["model"] = model.names[0]
        self._sent = [0] * len(choices)  # tokens that have become events
        self._entries: list[list[Json]] = [[] for _ in choices]  # kept only for a whole response
        self._prompts: list[Json] = [{} for _ in choices]
        prompts = choices[:: body.n] if body.return_token_ids else ()
        self._prompt_ids = [Raw(to_json(choice.prompt.tolist())) for choice in prompts]  # once, and not n times

    def tokens_in(self, index: int, update: Update) -> int:
        repeats_prompt = self._repeats_prompt() and not self._sent[index]
        return len(update.tokens) + (len(self.choices[index].prompt) if repeats_prompt else 0)

    def framed(self, index: int, update: Update) -> Iterable[bytes]:
        if self.tokens_in(index, update) > MANY_TOKENS:
            return frame_parts(self.events(index, update))
        return super().framed(index, update)

    def events(self, index: int, update: Update) -> Iterator[Json]:
        about_prompt = {} if self._sent[index] else self._about_prompt(index, update)
        if not self.stream:
            self._prompts[index] |= about_prompt
            self._entries[index] += self._choice_entries(index, update)
            return
        for entry in self._choice_entries(index, update):
            event = self._head | {"choices": [entry]}
            (event if self.prompt_on_top else entry).update(about_prompt)
            about_prompt = {}
            if self._body.stream_options.continuous_usage_stats:
                event["usage"] = _counts(len(self.choices[index].prompt), self._sent[index])
            yield event

    def frame(self, events: Iterable[Json]) -> bytes:
        return frame(events)

    def closing(self) -> bytes:
        wanted = self._body.stream_options.include_usage
        return frame([self._head | {"choices": [], "usage": self._usage()}] if wanted else []) + DONE

    def failure(self, error: HttpError) -> bytes:
        return stream_failure(error)

    def whole(self) -> Json:
        choices = []
        for index, entries in enumerate(self._entries):
            choice = {"index": index, **self._joined(entries)}
            choice |= {name: entries[-1].get(name) for name in ("finish_reason", "stop_reason")}
            logprobs = [entry["logprobs"] for entry in entries if entry["logprobs"]]
            keys = logprobs[0] if logprobs else ()
            choice["logprobs"] = {key: [each for part in logprobs for each in part[key]] for key in keys} or None
            if self._body.return_token_ids:
                choice["token_ids"] = [token for entry in entries for token in entry.get("token_ids", ())]
            choices.append(choice if self.prompt_on_top else choice | self._prompts[index])
        return (
            self._head | {"choices": choices, "usage": self._usage()} | (self._prompts[0] if self.prompt_on_top else {})
        )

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
        about: Json = {}
        prompt, count = self.choices[index].prompt, self._body.prompt_logprobs
        if self._body.return_token_ids:
            about["prompt_token_ids"] = self._prompt_ids[index // self._body.n]
        if count is not None and update.prompt_logprobs is not None:
            scored = zip(prompt.tolist(), update.prompt_logprobs, strict=True)
            about["prompt_logprobs"] = [scores and self._ranked(token, scores, count) for token, scores in scored]
        return about

    def _ranked(self, token: int, scores: Logprobs, count: int) -> Raw:
        """As vLLM gives a prompt's token. Its rank is known only if it is among the alternatives."""
        ranks = {id: (logprob, rank) for rank, (id, logprob) in enumerate(scores.top[:count], 1)}
        entries = {
            str(id): {"logprob": finite(logprob), "rank": rank, "decoded_token": self._token_name(id)}
            for id, (logprob, rank) in ({token: (scores.logprob, None)} | ranks).items()
        }
        return Raw(to_json(entries))  # or a long prompt's would be a million dicts to hold and to collect

    def _usage(self) -> Json:
        prompts = [choice.usage for choice in self.choices[:: self._body.n]]
        usage = _counts(sum(each.prompt_tokens for each in prompts), sum(self._sent))
        usage["prompt_tokens_details"] = {"cached_tokens": sum(each.cached_tokens for each in prompts)}
        usage["completion_tokens_details"] = {
            "reasoning_tokens": self._thinking_tokens(),
            "accepted_prediction_tokens": sum(choice.usage.accepted_drafts for choice in self.choices),
            "rejected_prediction_tokens": sum(choice.usage.rejected_drafts for choice in self.choices),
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

    def _repeats_prompt(self) -> bool:
        return self._body.return_token_ids or self._body.prompt_logprobs is not None

    def _thinking_tokens(self) -> int:
        return 0

    @abstractmethod
    def _first_entries(self, index: int, update: Update) -> Iterator[Json]:
        """Entries of `choices` that come before the first token's."""

    @abstractmethod
    def _entry(self, index: int, token: Token, update: Update) -> Json: ...

    @abstractmethod
    def _joined(self, entries: Sequence[Json]) -> Json:
        """The text or the message that a choice's entries add up to."""


def _counts(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def finite(logprob: float) -> float:
    """JSON has no -Infinity. This is the floor that OpenAI and vLLM use."""
    return max(-9999.0, logprob)
