"""/v1/chat/completions."""

from collections.abc import Iterator, Sequence
from typing import Annotated

from msgspec import Meta

from jgdn.engine.results import Token, Update, reply_events
from jgdn.errors import RequestError, validate
from jgdn.schedule.sampling_params import Alternatives
from jgdn.text.builder import Conversation
from jgdn.text.events import Deltas, join_deltas
from serve.api.choices import UNSUPPORTED, ChoicesBody, ChoicesHandler, finite
from serve.api.model import ServedModel
from serve.api.protocol import Json, refuse_unsupported

Limit = Annotated[int, Meta(ge=1, lt=2**31)]


class _Body(ChoicesBody):
    max_completion_tokens: Limit | None = None
    max_tokens: Limit | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0


class ChatHandler(ChoicesHandler):
    body_type = _Body
    names, prompt_on_top = ("chatcmpl", "chat.completion", "chat.completion.chunk"), True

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
        return {"message": join_deltas(pieces)}

    def _logprob(self, token: int, logprob: float) -> Json:
        data = list(self._tokenizer.token_bytes(token))
        return {"token": self._token_name(token), "logprob": finite(logprob), "bytes": data}
