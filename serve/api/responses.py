"""/v1/responses: the reply as a list of items. Nothing is stored, so each request brings its whole history."""

import itertools
import json
import time
from collections.abc import Iterator
from typing import Any

from jgdn.engine.results import Update
from jgdn.errors import CONTEXT_FULL, ContextLengthError, validate
from jgdn.text.events import Arguments, CallClosed, CallCutOff, CallOpened, End, Event, Text, Thinking, new_id
from jgdn.text.tools import to_json
from serve.api.errors import HttpError
from serve.api.handler import PartsHandler
from serve.api.model import ServedModel
from serve.api.protocol import Json, frame
from serve.api.responses_input import Body, Callee, conversation

# An item's type: (the start of its id, the name of its inner events, the field that its text goes in).
_ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}
_ECHOED = ("instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "text", "top_p")
_CUT_SHORT = "length", "repetition"


class ResponsesHandler(PartsHandler):
    """Sends a custom tool's call once it is whole, since a client cannot tell that free text was cut off."""

    body_type = Body

    def __init__(self, model: ServedModel, fields: Json, id: str) -> None:
        body: Body = validate(fields, Body)
        chat, self._callees = conversation(body, fields)
        self._outcome: Json = {"status": "in_progress"}
        requests = []
        try:
            requests = model.chat(chat, fields, clip=True, max_tokens=body.max_output_tokens)
        except ContextLengthError as error:
            if not body.stream:
                raise
            self._fail(CONTEXT_FULL, str(error))  # Codex shortens its history on this, and not on a 400
        super().__init__(requests, body.stream)

        self._head: Json = {"id": f"resp_{id}", "object": "response", "created_at": int(time.time())}
        self._head |= {"model": model.names[0], "error": None, "incomplete_details": None, "store": False}
        self._head |= {"tools": fields.get("tools", []), "tool_choice": fields.get("tool_choice", "auto")}
        self._head |= {"parallel_tool_calls": body.parallel_tool_calls} | {name: fields.get(name) for name in _ECHOED}
        self._context, self._limit = model.builder.max_model_len, body.max_output_tokens
        self._numbers = itertools.count()
        self._output: list[Json] = []  # the items that are finished
        self._item: Json | None = None  # the one under way
        self._callee = Callee("")

    def opening(self) -> Iterator[Json]:
        yield self._event("created", response=self._response({"status": "in_progress"}))
        yield from self.keep_alive()

    def keep_alive(self) -> Iterator[Json]:
        yield self._event("in_progress", response=self._response({"status": "in_progress"}))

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

    def _write(self, kind: str, text: str) -> Iterator[Json]:
        if not self._item or self._item["type"] != kind:
            yield from self._close()
            self._item = {"type": kind, "id": new_id(_ITEMS[kind][0]), "status": "in_progress", **self._fields(kind)}
            yield self._event("output_item.added", output_index=len(self._output), item=self._item)
            if "content" in self._item:
                yield self._inner("content_part.added", part=_part(kind, ""))
        self._pieces.append(text)
        yield self._inner(f"{_ITEMS[kind][1]}.delta", delta=text, **_no_logprobs(kind))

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
        yield self._inner(f"{name}.done", **{field: text}, **_no_logprobs(kind))
        if "content" in self._item:
            yield self._inner("content_part.done", part=_part(kind, text))
        item = self._item | ({"content": [_part(kind, text)]} if "content" in self._item else {field: text})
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


def _part(kind: str, text: str) -> Json:
    return {"type": _ITEMS[kind][1], "text": text} | ({"annotations": [], "logprobs": []} if kind == "message" else {})


def _no_logprobs(kind: str) -> Json:
    return {"logprobs": []} if kind == "message" else {}


def _free_text(arguments: Json) -> str:
    """A custom tool's input. A model may give its one argument another name."""
    value = next(iter(arguments.values())) if len(arguments) == 1 else arguments.get("input", arguments or "")
    return value if isinstance(value, str) else to_json(value)
