"""/v1/chat/completions."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

from msgspec import Meta

from jgdn.engine.results import Token, Update
from jgdn.errors import RequestError, validate
from jgdn.schedule.sampling_params import Alternatives
from jgdn.text.events import Arguments, CallOpened, End, Event, Text, Thinking
from jgdn.text.formats import ToolFields, asked_format
from serve.api.choices import UNSUPPORTED, ChoicesBody, ChoicesExchange, finite
from serve.api.conversation import ChatPrompt, Conversation
from serve.api.model import ServedModel
from serve.api.protocol import Json, new_id, parse_body, refuse_unsupported
from serve.api.thinking import ChatOptions

Limit = Annotated[int, Meta(ge=1, lt=2**31)]


class _Body(ChoicesBody):
    max_completion_tokens: Limit | None = None
    max_tokens: Limit | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0


def conversation(model: ServedModel, fields: Json) -> Conversation:
    options, use = ChatOptions.of(fields, model.template_defaults), validate(fields, ToolFields).use
    return Conversation(
        fields.get("messages", ()), options, fields.get("tools", ()), use, asked_format(fields, parse_body)
    )


class ChatExchange(ChoicesExchange):
    id_prefix, whole_object, event_object, prompt_on_top = "chatcmpl", "chat.completion", "chat.completion.chunk", True

    def __init__(self, model: ServedModel, fields: Json, id: str) -> None:
        refuse_unsupported(fields, UNSUPPORTED | {"echo": (False,)})
        body: _Body = validate(fields, _Body)
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        chat = conversation(model, fields)
        prompt = ChatPrompt(model, chat, fields)
        params = prompt.params(
            max_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
            prompt_logprobs=body.prompt_logprobs,
        )
        choices = prompt.choices(params, body.n)
        super().__init__(model, body, id, choices, format=prompt.format, warnings=prompt.warnings)
        self._replies = [prompt.reply() for _ in choices]
        self._deltas = [Deltas(chat.options.shown) for _ in choices]

    def _first_entries(self, index: int, update: Update) -> Iterator[Json]:
        yield {"index": index, "delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}

    def _entry(self, index: int, token: Token, update: Update) -> Json:
        deltas, logprobs = self._deltas[index], None
        delta = deltas.of(self._replies[index].events(token, update))
        if token.logprobs:
            top = [self._logprob(*alternative) for alternative in token.logprobs.top]
            logprobs = {"content": [self._logprob(token.id, token.logprobs.logprob) | {"top_logprobs": top}]}
        return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": deltas.finish_reason}

    def _joined(self, entries: Sequence[Json]) -> Json:
        return {"message": _join_deltas([entry["delta"] for entry in entries])}

    def _thinking_tokens(self) -> int:
        return sum(reply.thinking_tokens for reply in self._replies)

    def _logprob(self, token: int, logprob: float) -> Json:
        data = list(self._tokenizer.token_bytes(token))
        return {"token": self._token_name(token), "logprob": finite(logprob), "bytes": data}


class Deltas:
    """One reply's events as OpenAI's deltas."""

    def __init__(self, with_thinking: bool) -> None:
        self.finish_reason: str | None = None
        self._with_thinking = with_thinking
        self._calls = 0

    def of(self, events: Iterable[Event]) -> Json:
        delta: Json = {}
        for event in events:
            match event:
                case Thinking(text) if self._with_thinking:
                    delta["reasoning"] = delta["reasoning_content"] = delta.get("reasoning", "") + text
                case Text(text):
                    delta["content"] = delta.get("content", "") + text
                case CallOpened(name):
                    call: Any = {"index": self._calls, "id": new_id("call"), "type": "function"}
                    delta.setdefault("tool_calls", []).append(call | {"function": {"name": name, "arguments": ""}})
                    self._calls += 1
                case Arguments(text):
                    calls = delta.setdefault("tool_calls", [{"index": self._calls - 1, "function": {"arguments": ""}}])
                    calls[-1]["function"]["arguments"] += text
                case End(reason):
                    self.finish_reason = reason
        return delta


def _join_deltas(deltas: Sequence[Json]) -> Json:
    """The message that a client builds from a stream."""
    content = "".join(delta.get("content", "") for delta in deltas)
    reasoning = "".join(delta.get("reasoning", "") for delta in deltas) or None
    calls: dict[int, list[Json]] = {}
    for delta in deltas:
        for piece in delta.get("tool_calls", ()):
            calls.setdefault(piece["index"], []).append(piece)
    message: Json = {"role": "assistant", "content": content or (None if calls else "")}
    message |= {"reasoning": reasoning, "reasoning_content": reasoning}
    for pieces in calls.values():
        arguments = "".join(piece["function"]["arguments"] for piece in pieces)
        function = {"name": pieces[0]["function"]["name"], "arguments": arguments}
        message.setdefault("tool_calls", []).append({"id": pieces[0]["id"], "type": "function", "function": function})
    return message
