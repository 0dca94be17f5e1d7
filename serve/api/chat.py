"""/v1/chat/completions."""

from collections.abc import Iterator, Sequence

from jgdn.engine.results import Token, Update, reply_events
from jgdn.errors import RequestError, validate
from jgdn.schedule.sampling_params import Alternatives
from jgdn.text.events import Deltas, join_deltas
from jgdn.text.history import History
from serve.api.chat_input import conversation
from serve.api.choices import MAX_ECHOED, ChoicesBody, ChoicesHandler, finite
from serve.api.model import Limit, ServedModel, at_most
from serve.api.protocol import Json


class _Body(ChoicesBody):
    max_completion_tokens: Limit | None = None
    max_tokens: Limit | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    echo: bool = False
    return_prompt_text: bool = False


class ChatHandler(ChoicesHandler):
    body_type = _Body
    names, prompt_on_top = ("chatcmpl", "chat.completion", "chat.completion.chunk"), True

    def __init__(self, model: ServedModel, fields: Json, id: str) -> None:
        body: _Body = validate(fields, _Body)
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        body.check_named_tokens(has_logprobs=body.logprobs)
        requests = model.chat(
            conversation(fields),
            fields,
            body.n,
            max_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=model.builder.alternatives(body.top_logprobs, "top_logprobs") if body.logprobs else None,
            prompt_logprobs=body.prompt_logprobs,
        )
        super().__init__(model, body, id, requests)
        self._deltas = [Deltas(request.shows_thinking) for request in requests]
        self._echoed = _reply_so_far(fields["messages"]) if body.echo and "messages" in fields else ""
        at_most("echo", "Echoed characters × n", len(self._echoed) * body.n, MAX_ECHOED)
        self._repeats_prompt |= bool(self._echoed) or body.return_prompt_text
        if body.return_prompt_text:
            self._prompt_text = self._tokenizer.decode(requests[0].prompt.tolist())

    def _first_entries(self, index: int, update: Update) -> Iterator[Json]:
        delta = {"role": "assistant", "content": self._echoed}
        yield {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}

    def _entry(self, index: int, token: Token, update: Update) -> Json:
        deltas, logprobs = self._deltas[index], None
        delta = deltas.of(reply_events(self._parsers[index], token, update))
        if token.logprobs:
            own = {token.id: token.logprobs.logprob} if self._body.logprob_token_ids else {}
            top = [self._logprob(*alternative) for alternative in (own | dict(token.logprobs.top)).items()]
            logprobs = {"content": [self._logprob(token.id, token.logprobs.logprob) | {"top_logprobs": top}]}
        return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": deltas.finish_reason}

    def _joined(self, pieces: Sequence[Json]) -> Json:
        return {"message": join_deltas(pieces)}

    def _logprob(self, token: int, logprob: float) -> Json:
        data = list(self._tokenizer.token_bytes(token))
        return {"token": self._token_name(token), "logprob": finite(logprob), "bytes": data}


def _reply_so_far(messages: Sequence[Json]) -> str:
    """The last message's text, if it is the assistant's."""
    content = (messages[-1].get("content") or "") if messages[-1].get("role") == "assistant" else ""
    return History().text(content, "messages")
