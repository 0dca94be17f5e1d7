"""/v1/messages and /v1/messages/count_tokens: Anthropic's dialect."""

import base64
import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct, field

from jgdn.engine.results import Update
from jgdn.errors import CONTEXT_FULL, ContextLengthError, RequestError, validate
from jgdn.text.builder import Conversation
from jgdn.text.events import Arguments, CallClosed, CallCutOff, CallOpened, End, Event, Text, Thinking, new_id
from jgdn.text.formats import ToolName, function_entry, tool_use
from jgdn.text.history import SIGNED, History, Parts
from jgdn.text.thinking import default_settings
from jgdn.text.tools import Tool
from serve.api.errors import HttpError
from serve.api.handler import PartsHandler
from serve.api.model import Limit, ServedModel
from serve.api.protocol import Json, refuse_unsupported

_MODES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 429: "rate_limit_error"}


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: Parts = None


class _Tool(Struct):
    type: str | None = None  # any but custom, such as web search, is run by Anthropic's servers
    name: ToolName | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Body(Struct):
    messages: list[_Message]
    system: Parts = None
    max_tokens: Limit | None = None
    stop_sequences: list[str] | None = None
    stop_in_thinking: bool = False
    stream: bool = False
    tools: list[_Tool] = field(default_factory=list)
    tool_choice: _ToolChoice = field(default_factory=_ToolChoice)


def error_body(error: HttpError) -> Json:
    kind = "overloaded_error" if error.status == 503 else "api_error" if error.status >= 500 else None
    kind = kind or _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


def count_tokens(model: ServedModel, fields: Json) -> Json:
    chat = _conversation(model, validate(fields, _Body), fields)
    return {"input_tokens": len(model.tokenize(chat, fields))}


def _conversation(model: ServedModel, body: _Body, fields: Json) -> Conversation:
    refuse_unsupported(fields, {"mcp_servers": (), "container": ()})
    history = History()
    history.add_system(body.system, "system")
    history.extend(fields["messages"], "\n\n")
    messages = history.messages

    # As on Anthropic's servers, the model thinks only if asked to, and a last message of its own is continued.
    defaults = {"enable_thinking": default_settings(model.builder.template_defaults).get("enable_thinking", False)}
    if messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"):
        defaults["continue_final_message"] = True

    tools, entries = [], []
    for index, tool in enumerate(body.tools + _added_tools(fields["messages"], body.tools)):
        if tool.type not in (None, "custom"):
            raise RequestError(f"A tool of type {tool.type[:80]!r} is not supported.", f"tools[{index}].type")
        name = validate(tool.name, ToolName, f"tools[{index}].name")
        tools.append(Tool(name, tool.input_schema or {}, bool(tool.strict)))
        entries.append(function_entry(name, tool.description, tool.input_schema))
    choice, named = body.tool_choice, body.tool_choice.type == "tool"
    parallel = not choice.disable_parallel_tool_use and not named
    use = tool_use(tools, _MODES[choice.type], parallel, [choice.name or ""] if named else None)
    # Claude Code joins a refused message to the next, so not even a new question can be taken back.
    return Conversation(messages, entries, use, None, defaults, history.left_out, refuse="opening")


def _added_tools(messages: Sequence[Json], declared: Sequence[_Tool]) -> list[_Tool]:
    """The tools that `tool_addition` blocks define, and that the client runs."""
    names, added = {tool.name for tool in declared}, {}
    for message in messages:
        for block in message["content"] if isinstance(message.get("content"), list) else ():
            match block:
                case {"type": "tool_addition", "tool": {"definition": {"input_schema": _} as definition}}:
                    tool = validate(definition, _Tool, "tool_addition")
                    added[tool.name] = tool
    return [tool for name, tool in added.items() if name not in names]


class MessagesHandler(PartsHandler):
    """Sends a tool call once it is whole, since clients complete half an input and run it. One cut off is text."""

    body_type = _Body
    error_body = staticmethod(error_body)

    def __init__(self, model: ServedModel, fields: Json, id: str) -> None:
        body: _Body = validate(fields, _Body)
        chat, self._context = _conversation(model, body, fields), model.builder.max_model_len
        own: Json = {"max_tokens": body.max_tokens, "stop_in_thinking": body.stop_in_thinking}
        own |= {"stop": body.stop_sequences} if body.stop_sequences else {}
        try:
            (request,) = model.chat(chat, fields, clip=True, **own)
        except ContextLengthError as error:  # Claude Code shortens its history on these words
            message = f"prompt is too long: {error.prompt_tokens} tokens > {self._context - 1} maximum"
            raise RequestError(message, "messages", CONTEXT_FULL) from None
        super().__init__([request], body.stream)
        self._head = {"id": f"msg_{id}", "type": "message", "role": "assistant", "model": model.names[0]}
        self._shown = request.shows_thinking
        self._context_ends_it = body.max_tokens is None or len(request.prompt) + body.max_tokens > self._context
        self._started = False
        self._blocks: list[Json] = []  # those that are finished
        self._open: str | None = None  # the type of the one under way
        self._name = ""  # of the call under way
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}

    def keep_alive(self) -> bytes:
        return self.frame([*self._start(), {"type": "ping"}])

    def events(self, index: int, update: Update) -> Iterator[Json]:
        yield from self._start()
        yield from super().events(index, update)

    def closing(self) -> bytes:
        last = {"type": "message_delta", "delta": self._stop, "usage": self._usage()}
        return self.frame([last, {"type": "message_stop"}])

    def whole(self) -> Json:
        return self._message(self._blocks)

    def _start(self) -> Iterator[Json]:
        """message_start, which waits for the first update to say how much of the prompt was cached."""
        if not self._started:
            self._started = True
            message = self._message([])
            message["usage"]["output_tokens"] = 0
            yield {"type": "message_start", "message": message}

    def _message(self, content: Sequence[Json]) -> Json:
        return self._head | {"content": content, **self._stop, "usage": self._usage()}

    def _usage(self) -> Json:
        usage = self.usages[0]
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }

    def _translate(self, event: Event, update: Update) -> Iterator[Json]:
        match event:
            case Thinking(text):
                yield from self._write("thinking", text, self._shown)
            case Text(text):
                yield from self._write("text", text)
            case CallOpened(name):
                yield from self._close()
                self._name = name
            case Arguments(text):
                self._pieces.append(text)
            case CallClosed():
                block, arguments = {"type": "tool_use", "id": new_id("toolu"), "name": self._name}, self._take()
                yield self._event("start", content_block=block | {"input": {}})
                yield self._event("delta", delta={"type": "input_json_delta", "partial_json": arguments})
                yield self._event("stop")
                self._blocks.append(block | {"input": json.loads(arguments)})
            case CallCutOff(source):
                self._take()
                yield from self._write("text", source)
            case End(reason):
                yield from self._close()
                self._stop = self._stop_fields(reason, update)

    def _stop_fields(self, reason: str, update: Update) -> Json:
        full = self._context_ends_it and update.usage.prompt_tokens + update.usage.completion_tokens >= self._context
        if reason == "stop" and isinstance(update.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": update.stop_reason}
        cut = "model_context_window_exceeded" if full else "max_tokens"
        return {"stop_reason": {"stop": "end_turn", "tool_calls": "tool_use"}.get(reason, cut), "stop_sequence": None}

    def _write(self, kind: str, text: str, shown: bool = True) -> Iterator[Json]:
        if self._open != kind:
            yield from self._close()
            self._open = kind
            unsigned = {"signature": ""} if kind == "thinking" else {}
            yield self._event("start", content_block={"type": kind, kind: "", **unsigned})
        self._pieces.append(text)
        if shown:
            yield self._event("delta", delta={"type": f"{kind}_delta", kind: text})

    def _close(self) -> Iterator[Json]:
        kind, self._open = self._open, None
        if kind is None:
            return
        text = self._take()
        block = {"type": kind, kind: text}
        if kind == "thinking":
            shown, hidden = (text, "") if self._shown else ("", text)
            block |= {"thinking": shown, "signature": SIGNED + base64.b64encode(hidden.encode()).decode()}
            yield self._event("delta", delta={"type": "signature_delta", "signature": block["signature"]})
        yield self._event("stop")
        self._blocks.append(block)

    def _event(self, step: str, **fields: Any) -> Json:
        return {"type": f"content_block_{step}", "index": len(self._blocks), **fields}
