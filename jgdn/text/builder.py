"""The request builder: a prompt and its fields in, a checked `GenerationRequest` out.

Python and every HTTP dialect build their requests here, so a field means the same whichever way it comes. Fields have
the names of OpenAI's chat API and vLLM's extensions, and `engine/client.py` runs the result.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from jgdn.common.table import DEFAULT_MAX_LOGPROBS
from jgdn.errors import ContextLengthError, RequestError, refusal, validate
from jgdn.schedule.adapters import LoadedAdapter
from jgdn.schedule.images import NO_IMAGES, PromptImages
from jgdn.schedule.request import Limits
from jgdn.schedule.sampling_params import MAX_BIAS, SamplingParams
from jgdn.text.attachments import AttachmentReader, Refuse
from jgdn.text.documents import DocumentReader
from jgdn.text.formats import FORMAT_FIELDS, AnswerFormat, ToolFields, answer_format, grammar_format
from jgdn.text.history import History, warnings_of
from jgdn.text.image_options import BOUNDS, MEDIA_IO, processor_settings
from jgdn.text.images import EncodedChat, ImageReader
from jgdn.text.lark import Format
from jgdn.text.prediction import PREDICTION, predicted_ids
from jgdn.text.reply import ReplyParser
from jgdn.text.restriction import Restriction
from jgdn.text.schema import Json
from jgdn.text.tags import END_THINK, THINK, TOOL_CALL
from jgdn.text.thinking import CHAT_FIELDS, ChatOptions
from jgdn.text.tokenizer import Tokenizer
from jgdn.text.tools import ToolUse

MAX_PROMPT_TOKENS = 2**20  # no text is tokenised beyond this, unless the context is longer
ADAPTER = "lora_request"  # a field too. Over HTTP the server sets it, from the name of the model
SAMPLING_FIELDS = SamplingParams.__dataclass_fields__.keys()
FIELDS = {*SAMPLING_FIELDS, *CHAT_FIELDS, *FORMAT_FIELDS, *ToolFields.__struct_fields__, BOUNDS, MEDIA_IO, PREDICTION}


@dataclass(frozen=True, eq=False)
class GenerationRequest:
    """One reply to generate, checked and ready for the engine."""

    prompt: np.ndarray
    params: SamplingParams
    format: Format | None = None  # what a grammar must enforce
    images: PromptImages = NO_IMAGES
    new_parser: Callable[[], ReplyParser] | None = None  # for a reply to messages
    shows_thinking: bool = True
    warnings: Sequence[str] = ()  # options that the chat template cannot honour, and what the prompt leaves out
    restriction: Restriction | None = None
    caller: str | None = None
    prediction: Sequence[int] = ()  # what the caller expects the reply to hold, for drafts to be looked up in
    adapter: LoadedAdapter | None = None

    def copies(self, n: int) -> list["GenerationRequest"]:
        """`n` samples of this prompt, with consecutive seeds."""
        return [replace(self, params=params) for params in self.params.copies(n)]


@dataclass(frozen=True)
class Conversation:
    """Messages and tools in the form of OpenAI's chat API, into which the other dialects translate theirs."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Json] = ()  # as the template shows them
    use: ToolUse = field(default_factory=ToolUse)
    answer: AnswerFormat | None = None  # from a field that only this dialect has
    template_defaults: Json = field(default_factory=dict)  # the dialect's, which override the builder's
    left_out: dict[str, str] = field(default_factory=dict)  # why each of these places is not in the prompt
    refuse: Refuse = "always"

    @classmethod
    def of(cls, messages: Sequence[Mapping[str, Any]], fields: Json) -> "Conversation":
        (history := History()).extend(messages)
        use = validate(fields, ToolFields).use
        return cls(history.messages, fields.get("tools", ()), use, left_out=history.left_out)


@dataclass(frozen=True)
class RequestBuilder:
    """Builds requests for one model, and refuses those that could never run. Safe to share between threads."""

    tokenizer: Tokenizer
    max_model_len: int
    vocab_size: int
    end_tokens: tuple[int, ...]
    images: ImageReader = field(default_factory=ImageReader)
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)
    max_new_tokens: int | None = None  # caps every reply
    template_defaults: Mapping[str, Any] = field(default_factory=dict)
    max_logprobs: int = DEFAULT_MAX_LOGPROBS
    takes_priority: bool = False
    documents: DocumentReader = field(default_factory=DocumentReader)
    adapters: Mapping[str, LoadedAdapter] = field(default_factory=dict)  # by name. The engine loads more into it
    # The server makes a copy for each HTTP request, with these three.
    caller: str | None = None  # the scheduler shares the engine fairly among callers
    cache_scope: str | None = None  # requests share the prefix and image caches only if this is equal
    abandoned: threading.Event = field(default_factory=threading.Event)  # once set, no more images are decoded

    @cached_property
    def limits(self) -> Limits:
        added = self.tokenizer.added
        think_tags = (added[THINK], added[END_THINK]) if THINK in added and END_THINK in added else None
        messages = self.tokenizer.message_start, self.tokenizer.own_turns
        return Limits(self.max_model_len, self.vocab_size, self.end_tokens, think_tags, *messages)

    @property
    def max_prompt_tokens(self) -> int:
        return max(MAX_PROMPT_TOKENS, self.max_model_len)

    def alternatives(self, count: int | None, name: str) -> int | None:
        """How many logprobs the field `name` asks for beside each token's own. -1 is the whole vocabulary."""
        wanted = self.vocab_size if count == -1 else count
        if wanted and wanted > self.max_logprobs:
            message = f"{name} asks for {wanted} alternatives, which is greater than max allowed: {self.max_logprobs}"
            raise RequestError(f"{message} (max_logprobs).", name)
        return wanted

    def completions(self, prompts: Iterable[Any], fields: Json) -> Iterator[GenerationRequest]:
        """A request for each prompt of text or token ids. The fields are checked once for all of them."""
        params = self._params(fields | {"thinking_token_budget": ChatOptions.of(fields, {}).budget})
        format = grammar_format(fields, answer_format(fields), ToolUse())
        restriction = self._restriction(params, format)
        shared: Json = {"restriction": restriction, "prediction": predicted_ids(fields, self.tokenizer, self.limits)}
        shared["adapter"] = self._adapter(fields)
        for prompt in prompts:
            ids = self.tokenizer.encode(prompt, self._max_encoded(params)) if isinstance(prompt, str) else prompt
            ids = self._truncated(ids, params)
            fitted = self._fit(ids, params)
            yield GenerationRequest(np.array(ids, np.int32), fitted, format, caller=self.caller, **shared)

    def chat(self, conversation: Conversation, fields: Json, *, clip_max_tokens: bool = False) -> GenerationRequest:
        """The request for a reply to messages. `clip_max_tokens` cuts a limit that the context has no room for."""
        use, answer, added = conversation.use, answer_format(fields, conversation.answer), self.tokenizer.added
        params, adapter = self._params(fields | {"thinking_token_budget": None}), self._adapter(fields)
        options, (whole, decode_images) = self.encode_messages(conversation, fields, self._max_encoded(params))
        ids = self._truncated(whole, params).copy()  # a view would keep all that was cut off
        chat_format, thinking = self.tokenizer.chat_format, self.limits.ends_in_thinking(ids)
        if use.tools and chat_format.tool_format is None:
            raise RequestError("This model's chat template has no format for tool calls.", "tools")
        format = grammar_format(fields, answer, use, chat_format.tool_format, thinking=thinking)

        # A model without the tags has no thinking to limit.
        params = params.changed(thinking_token_budget=options.budget if self.limits.think_tags else None)
        params = self._fit(ids, params, clip=clip_max_tokens)
        restriction = self._restriction(params, format)
        # With tool_choice "none" the tools stay in the prompt, to keep its cached prefix, and the tag is suppressed.
        if conversation.tools and not use.tools and TOOL_CALL in added:
            params = params.changed(logit_bias=params.logit_bias | {added[TOOL_CALL]: -MAX_BIAS})

        constrained = {"verbatim": answer is not None, "exact": format is not None}
        new_parser = partial(chat_format.parser, added, thinking=thinking, use=use, **constrained)
        images = decode_images(params.cache_salt, self.abandoned)  # last, since it is the costly part
        if images and len(ids) < len(whole):
            raise RequestError("truncate_prompt_tokens cannot shorten a prompt with images.", "truncate_prompt_tokens")
        warnings = [*chat_format.warnings(options, thinking), *warnings_of(conversation.left_out)]
        reply = new_parser, options.shown, warnings, restriction, self.caller
        prediction = predicted_ids(fields, self.tokenizer, self.limits)
        return GenerationRequest(ids, params, format, images, *reply, prediction, adapter)

    def encode_messages(self, chat: Conversation, fields: Json, most: int) -> tuple[ChatOptions, EncodedChat]:
        """Its options, and its token ids, which are cut short once there are more than `most`."""
        options = ChatOptions.of(fields, {**self.template_defaults, **chat.template_defaults})
        self.tokenizer.chat_format.check(options)
        variables = ({"tools": list(chat.tools)} if chat.tools else {}) | options.variables
        tokenizer = self.tokenizer.caching(scope := repr((self.cache_scope, fields.get("cache_salt"))))
        reader = AttachmentReader(
            self.tokenizer, self.images, self.documents, self.max_model_len, scope, self.abandoned, chat.left_out
        )
        messages = reader.read(chat.messages, chat.refuse)
        return options, self.images.chat(tokenizer, messages, variables, processor_settings(fields), most=most)

    def _params(self, fields: Json) -> SamplingParams:
        """The sampling fields among these. One that is None or left out takes its default."""
        given = {name: fields[name] for name in SAMPLING_FIELDS if fields.get(name) is not None}
        if isinstance(biases := given.get("logit_bias"), dict):  # JSON's keys are strings
            try:
                given["logit_bias"] = {int(key) if isinstance(key, str) else key: bias for key, bias in biases.items()}
            except ValueError:
                raise refusal("logit_bias", "keyed by token ids", biases) from None
        params, scope = SamplingParams(**{**self.sampling_defaults, **given}), self.cache_scope
        if params.priority and not self.takes_priority:
            raise refusal("priority", "0 unless the engine's scheduling_policy is priority", params.priority)
        for name in ("logprobs", "prompt_logprobs"):
            params = params.changed(**{name: self.alternatives(getattr(params, name), name)})
        for name in ("logit_bias", "stop_token_ids", "allowed_token_ids", "logprob_token_ids"):
            self._check_token_ids(list(getattr(params, name) or ()), name)
        return params if scope is None else params.changed(cache_salt=repr((scope, params.cache_salt)))

    def _adapter(self, fields: Json) -> LoadedAdapter | None:
        if (name := fields.get(ADAPTER)) is None:
            return None
        if (adapter := self.adapters.get(validate(name, str, ADAPTER))) is None:
            raise refusal(
                ADAPTER, f"the name of a loaded adapter ({', '.join([*self.adapters]) or 'there is none'})", name
            )
        return adapter

    def _max_encoded(self, params: SamplingParams) -> int:
        """Tokenising a prompt stops here, where it is clearly too long."""
        if params.truncate_prompt_tokens is not None:
            return self.max_prompt_tokens
        return min(self.max_prompt_tokens, max(4 * self.max_model_len, 2**16))

    def _truncated(self, ids: Any, params: SamplingParams) -> Any:
        if (kept := params.truncate_prompt_tokens) is None:
            return ids
        if kept == 0 or kept > self.max_model_len:
            raise refusal("truncate_prompt_tokens", f"-1, or from 1 to max_model_len ({self.max_model_len})", kept)
        kept = self.max_model_len - 1 if kept == -1 else kept
        if params.truncation_side == "right":
            return ids[:kept]
        return ids if len(ids) > self.max_prompt_tokens else ids[-kept:]  # its end was not read, so it is refused

    def _restriction(self, params: SamplingParams, format: Format | None) -> Restriction | None:
        wanted = params.allowed_token_ids or params.bad_words
        return Restriction(params, self.tokenizer, self.limits, format is not None) if wanted else None

    def _fit(self, ids: Sequence[int] | np.ndarray, params: SamplingParams, *, clip: bool = False) -> SamplingParams:
        """Checks a request against the model, and applies `max_new_tokens`. What passes fits in the KV cache."""
        length, most_encoded = len(ids), self._max_encoded(params)
        if params.max_tokens and (clip or params.truncate_prompt_tokens):
            params = _capped(params, max(1, self.max_model_len - length))
        wanted = 1 if params.max_tokens is None else params.max_tokens
        if not length:
            raise RequestError("The prompt is empty.", "prompt")
        if length + wanted > self.max_model_len:
            why = f"the request needs {length + wanted}: {length} in the prompt and {wanted} for the completion"
            why = f"the prompt has more than {most_encoded}" if length > most_encoded else why
            message = f"This model's maximum context length is {self.max_model_len} tokens, but {why}."
            raise ContextLengthError(message, length)
        if params.thinking_token_budget is not None and not self.limits.think_tags:
            message = f"thinking_token_budget needs a model whose tokenizer has {THINK} and {END_THINK}."
            raise RequestError(message, "thinking_token_budget")
        self._check_token_ids(ids, "prompt")
        if self.max_new_tokens is None:
            return params
        return _capped(params, min(self.max_new_tokens, self.max_model_len - length))

    def _check_token_ids(self, values: Any, name: str) -> None:
        if not _are_token_ids(values, size := self.vocab_size):
            beyond = (value for value in values if isinstance(value, int | np.integer) and not 0 <= value < size)
            which = next((f" {id} is out of vocabulary, which has {size} tokens." for id in beyond), "")
            raise RequestError(f"The token ids in {name} must be integers from 0 to {size - 1}.{which}", name)


def _capped(params: SamplingParams, most: int) -> SamplingParams:
    if params.max_tokens is not None and params.max_tokens <= most:
        return params
    return params.changed(max_tokens=most, min_tokens=min(params.min_tokens, most))


def _are_token_ids(values: Any, vocab: int) -> bool:
    try:
        ids = np.asarray(values)
    except ValueError:  # ragged
        return False
    return not len(ids) or (ids.ndim == 1 and ids.dtype.kind in "iu" and 0 <= ids.min() <= ids.max() < vocab)
