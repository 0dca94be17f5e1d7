"""/v1/responses: the reply as a list of items."""

import itertools
import json
import time
from collections.abc import Iterator
from typing import Any

from msgspec import Raw, structs

from jgdn.engine.results import Token, Update, reply_events
from jgdn.errors import CONTEXT_FULL, ContextLengthError, validate
from jgdn.text.events import Arguments, CallClosed, CallCutOff, CallOpened, End, Event, Text, Thinking, new_id
from jgdn.text.tools import to_json
from serve.api.choices import finite
from serve.api.errors import HttpError
from serve.api.handler import PartsHandler
from serve.api.model import ServedModel
from serve.api.protocol import Json, frame
from serve.api.protocol import to_json as to_bytes
from serve.api.responses_input import Body, Callee, conversation
from serve.api.stored import Input, not_found
from serve.api.truncation import truncated

MAX_LOGPROBS = 2**18  # tokens × (1 + alternatives), since the last events each repeat them all

# An item's type: (the start of its id, the name of its inner events, the field that its text goes in).
_ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}
_ECHOED = ("instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "text", "top_p")
_CUT_SHORT = "length", "repetition", "abort"
_ECHOED_CHECKED = ("parallel_tool_calls", "previous_response_id", "top_logprobs", "truncation")


class ResponsesHandler(PartsHandler):
    """Sends a custom tool's call once it is whole, since a client cannot tell that free text was cut off."""

    body_type = Body

    def __init__(self, model: ServedModel, fields: Json, id: str) -> None:
        body: Body = validate(fields, Body)
        self._storage, self._tokenizer, earlier = model.storage, model.builder.tokenizer, list[Json]()
        if store := model.storage.store:
            earlier, items = store.recall(body.previous_response_id, body.items)
            body = structs.replace(body, input=items)
        elif body.previous_response_id:
            raise not_found(body.previous_response_id, "previous_response_id")
        chat, self._callees = conversation(body, fields, earlier)
        self._context, self._limit = model.builder.max_model_len, body.max_output_tokens
        if body.truncation == "auto":
            most = self._context - min(self._limit or self._context, self._context // 8)  # the reply needs room too
            chat = truncated(chat, lambda shorter: len(model.encode(shorter, fields, most)) <= most)
        scored = body.top_logprobs or "message.output_text.logprobs" in body.include
        logprobs = model.builder.alternatives(body.top_logprobs, "top_logprobs") if scored else None
        if logprobs is not None:
            self._limit = min(self._limit or MAX_LOGPROBS, max(1, MAX_LOGPROBS // (1 + logprobs)))
        self._outcome: Json = {"status": "in_progress"}
        requests = []
        try:
            requests = model.chat(chat, fields, clip=True, max_tokens=self._limit, logprobs=logprobs)
        except ContextLengthError as error:
            if not body.stream:
                raise
            self._fail(CONTEXT_FULL, str(error))  # Codex shortens its history on this, and not on a 400
        super().__init__(requests, body.stream)

        self._input = Input.of([*earlier, *body.items]) if store and body.store and requests else None
        self._head: Json = {"id": f"{self._storage.new_id('resp')}_{id}", "object": "response"}
        self._head |= {"created_at": int(time.time()), "model": model.names[0], "store": self._input is not None}
        self._head |= {"error": None, "incomplete_details": None}
        self._head |= {"tools": fields.get("tools", []), "tool_choice": fields.get("tool_choice", "auto")}
        self._head |= {name: getattr(body, name) for name in _ECHOED_CHECKED}
        self._head |= {name: fields.get(name) for name in _ECHOED}
        self._end_tokens = model.builder.end_tokens
        self._unsent: list[Token] = []  # with logprobs: the tokens whose text is still held back
        self._logprobs: list[Raw] = []  # of the message under way
        self._numbers = itertools.count()
        self._output: list[Json] = []  # the items that are finished
        self._item: Json | None = None  # the one under way
        self._callee = Callee("")

    def opening(self) -> Iterator[Json]:
        yield self._event("created", response=self._response({"status": "in_progress"}))
        yield self._event("in_progress", response=self._response({"status": "in_progress"}))

    def keep_alive(self) -> bytes:
        return self.frame([self._event("in_progress", response=self._response({"status": "in_progress"}))])

    def events(self, index: int, update: Update) -> Iterator[Json]:
        for token in update.tokens:
            if token.logprobs and not (token.finish_reason == "stop" and token.id in self._end_tokens):
                self._unsent.append(token)
            for event in (events := reply_events(self._parsers[index], token, update)):
                yield from self._translate(event, update)
            if events:
                self._unsent.clear()

    def closing(self) -> bytes:
        return self.frame([self._event(self._outcome["status"], response=self.whole())])

    @classmethod
    def error_event(cls, error: HttpError) -> bytes:
        about = {"code": error.code, "message": str(error), "param": error.param}
        return frame([{"type": "error", "sequence_number": 0, **about}], named=True)

    def failure(self, error: HttpError) -> bytes:
        self._fail("invalid_prompt" if error.status == 400 else "server_error", str(error))
        return self.closing()

    def whole(self) -> Json:
        return self._response(self._outcome | {"usage": self._usage() if self.requests else None})

    def _response(self, outcome: Json) -> Json:
        return self._head | {"output": list(self._output), "usage": None} | outcome

    def _fail(self, code: str, message: str) -> None:
        self._outcome = {"status": "failed", "error": {"code": code, "message": message}}

    def _usage(self) -> Json:
        usage = self.usages[0]
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._parsers[0].thinking_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }

    def _translate(self, event: Event, update: Update) -> Iterator[Json]:
        match event:
            case Thinking(text) if self.requests[0].shows_thinking:
                yield from self._write("reasoning", text)
            case Text(text):
                yield from self._write("message", text)
            case CallOpened(name):
                yield from self._close()
                self._callee = self._callees.get(name, Callee(name))
            case Arguments(text) if self._callee.custom:
                self._pieces.append(text)
            case Arguments(text):
                yield from self._write("function_call", text)
            case CallClosed():
                if self._callee.custom:
                    yield from self._write("custom_tool_call", _free_text(json.loads(self._take())))
                yield from self._close()
            case CallCutOff(source) if self._callee.custom:
                self._take()
                yield from self._write("message", source)
            case End(reason):
                yield from self._close("incomplete" if reason in _CUT_SHORT else "completed")
                self._end(reason, update)

    def _end(self, reason: str, update: Update) -> None:
        usage = update.usage
        full = usage.prompt_tokens + usage.completion_tokens >= self._context and usage.completion_tokens != self._limit
        if reason not in _CUT_SHORT:
            self._outcome = {"status": "completed"}
        elif full:
            self._fail(CONTEXT_FULL, f"The reply reached this model's maximum context length, {self._context} tokens.")
        else:
            self._outcome = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        if self._input is not None and self._storage.store:
            self._storage.store.put(response := self.whole(), to_bytes(response), self._input)

    def _write(self, kind: str, text: str) -> Iterator[Json]:
        if opens := not self._item or self._item["type"] != kind:
            yield from self._close()
            id = self._storage.new_id(_ITEMS[kind][0])
            self._item = {"type": kind, "id": id, "status": "in_progress", **self._fields(kind)}
            yield self._event("output_item.added", output_index=len(self._output), item=self._item)
            if "content" in self._item:
                yield self._inner("content_part.added", part=_part(kind, "", []))
        self._pieces.append(text)
        yield self._inner(f"{_ITEMS[kind][1]}.delta", delta=text, **_scored(kind, self._scores(kind, text, opens)))

    def _scores(self, kind: str, text: str, opens: bool) -> list[Raw]:
        """The logprobs of the tokens that spell a message's new text, and not of the tags that came before it."""
        if kind != "message" or not self._unsent:
            return []
        tokens, self._unsent = self._unsent, []
        if opens:
            start, spelt, wanted = len(tokens), b"", text.encode()
            while start and wanted not in spelt:
                spelt = self._tokenizer.token_bytes(tokens[start := start - 1].id) + spelt
            tokens = tokens[start:]
        scores = []
        for token in tokens:
            assert token.logprobs
            top = [self._logprob(*alternative) for alternative in token.logprobs.top]
            scores.append(Raw(to_bytes(self._logprob(token.id, token.logprobs.logprob) | {"top_logprobs": top})))
        self._logprobs += scores
        return scores

    def _logprob(self, token: int, logprob: float) -> Json:
        data = self._tokenizer.token_bytes(token)
        return {"token": data.decode(errors="backslashreplace"), "logprob": finite(logprob), "bytes": list(data)}

    def _fields(self, kind: str) -> Json:
        if kind in ("reasoning", "message"):
            return {"content": [], "summary": []} if kind == "reasoning" else {"content": [], "role": "assistant"}
        namespace = {"namespace": self._callee.namespace} if self._callee.namespace else {}
        return {"call_id": new_id("call"), "name": self._callee.name, **namespace, _ITEMS[kind][2]: ""}

    def _close(self, status: str = "completed") -> Iterator[Json]:
        if not self._item:
            return
        kind, text = self._item["type"], self._take()
        _, name, field = _ITEMS[kind]
        scores, self._logprobs = self._logprobs, []
        yield self._inner(f"{name}.done", **{field: text}, **_scored(kind, scores))
        if "content" in self._item:
            yield self._inner("content_part.done", part=_part(kind, text, scores))
        item = self._item | ({"content": [_part(kind, text, scores)]} if "content" in self._item else {field: text})
        item["status"] = status
        yield self._event("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)
        self._item = None

    def _inner(self, name: str, **fields: Any) -> Json:
        assert self._item
        place = {"content_index": 0} if "content" in self._item else {}
        return self._event(name, item_id=self._item["id"], output_index=len(self._output), **place, **fields)

    def _event(self, name: str, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}


def _part(kind: str, text: str, logprobs: list[Raw]) -> Json:
    annotations: Json = {"annotations": []} if kind == "message" else {}
    return {"type": _ITEMS[kind][1], "text": text} | annotations | _scored(kind, logprobs)


def _scored(kind: str, logprobs: list[Raw]) -> Json:
    return {"logprobs": logprobs} if kind == "message" else {}


def _free_text(arguments: Json) -> str:
    """A custom tool's input. A model may give its one argument another name."""
    value = next(iter(arguments.values())) if len(arguments) == 1 else arguments.get("input", arguments or "")
    return value if isinstance(value, str) else to_json(value)
