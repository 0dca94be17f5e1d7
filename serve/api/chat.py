"""/v1/chat/completions."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

from msgspec import Meta

from jgdn.engine.results import Token, Update, reply_events
from jgdn.errors import RequestError, validate
from jgdn.schedule.sampling_params import Alternatives
from jgdn.text.builder import Conversation
from jgdn.text.events import Arguments, CallOpened, End, Event, Text, Thinking
from serve.api.choices import UNSUPPORTED, ChoicesBody, ChoicesHandler, finite
from serve.api.handler import parsers_for
from serve.api.model import ServedModel
from serve.api.protocol import Json, new_id, refuse_unsupported

Limit = Annotated[int, Meta(ge=1, lt=2**31)]


class _Body(ChoicesBody):
    max_completion_tokens: Limit | None = None
    max_tokens: Limit | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0


class ChatHandler(ChoicesHandler):
    id_prefix, whole_object, event_object, prompt_on_top = "chatcmpl", "chat.completion", "chat.completion.chunk", True

    def __init__(self, model: ServedModel, fields: Json, id: str) -> None:
        refuse_unsupported(fields, UNSUPPORTED | {"echo": (False,)})
        body: _Body = validate(fields, _Body)
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        requests = model.chat(
            Conversation.of(fields.get("messages", ()), fields),
            fields,
            body.n,
            max_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
            prompt_logprobs=body.prompt_logprobs,
        )
        super().__init__(model, body, id, requests)
        self._parsers = parsers_for(requests)
        self._deltas = [Deltas(request.shows_thinking) for request in requests]

    def _first_entries(self, index: int, update: Update) -> Iterator[Json]:
        yield {"index": index, "delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}

    def _entry(self, index: int, token: Token, update: Update) -> Json:
        deltas, logprobs = self._deltas[index], None
        delta = deltas.of(reply_events(self._parsers[index], token, update))
        if token.logprobs:
            top = [self._logprob(*alternative) for alternative in token.logprobs.top]
            logprobs = {"content": [self._logprob(token.id, token.logprobs.logprob) | {"top_logprobs": top}]}
        return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": deltas.finish_reason}

    def _joined(self, pieces: Sequence[Json]) -> Json:
        return {"message": _join_deltas(pieces)}

    def _thinking_tokens(self) -> int:
        return sum(parser.thinking_tokens for parser in self._parsers)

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
