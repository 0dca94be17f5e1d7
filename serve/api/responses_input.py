"""Translates a request to /v1/responses into a `Conversation`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct, field

from jgdn.errors import RequestError, refusal, validate
from jgdn.text.builder import Conversation
from jgdn.text.formats import FormatConfig, ResponseFormat, ToolName, function_entry, tool_use
from jgdn.text.messages import Content, content_of, text_of
from jgdn.text.tools import Tool, ToolUse
from serve.api.chat import Limit
from serve.api.errors import HttpError
from serve.api.protocol import Json, refuse_unsupported

_UNSUPPORTED = {
    "conversation": (),
    "prompt": (),
    "background": (False,),
    "top_logprobs": (0,),
    "truncation": ("disabled",),
}
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _Item(Struct):
    """The fields of every type of item."""

    type: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: Content = None
    summary: Content = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: Any = None
    output: Any = None


class _Grammar(Struct):
    syntax: str | None = None
    definition: str | None = None


class _Tool(Struct):
    type: str = "function"
    name: ToolName | None = None
    namespace: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: _Grammar | None = None
    tools: "list[_Tool] | None" = None  # those of a namespace, or those that tool_choice allows
    mode: Literal["auto", "required"] = "auto"


class Body(Struct):
    input: str | list[_Item]
    instructions: str | None = None
    max_output_tokens: Limit | None = None
    stream: bool = False
    tools: list[_Tool] = field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    text: FormatConfig = field(default_factory=FormatConfig)
    previous_response_id: str | None = None


@dataclass(frozen=True)
class Callee:
    """A tool as its client knows it. The model sees a function, under the name that `qualified_name` gives."""

    name: str
    namespace: str | None = None
    custom: bool = False  # it takes free text, which the model writes as the argument `input`


def qualified_name(namespace: str | None, name: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name or ""


def conversation(body: Body, fields: Json) -> tuple[Conversation, dict[str, Callee]]:
    """The conversation, and the tool behind each name that the model sees."""
    refuse_unsupported(fields, _UNSUPPORTED)  # type: ignore[arg-type]
    if body.previous_response_id:
        message = "This server stores no responses. Send the whole history as input."
        raise HttpError(404, message, "previous_response_id", "previous_response_not_found")
    items = [_Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    system = [{"role": "system", "content": body.instructions}] if body.instructions else []
    if not system and not items:
        raise refusal("input", "text, or at least one item", items)

    tools, entries, callees = [], [], {}
    for callee, tool in _callable(body.tools, "tools"):
        name, description = qualified_name(callee.namespace, callee.name), tool.description
        parameters = _FREE_TEXT if callee.custom else tool.parameters
        if tool.format and tool.format.definition:
            description = f"{description or ''}\n\nThe input follows this {tool.format.syntax} grammar:\n"
            description += tool.format.definition
        callees[name] = callee
        tools.append(Tool(name, parameters or {}, bool(tool.strict)))
        entries.append(function_entry(name, description, parameters))
    answer = (body.text.format or ResponseFormat()).asked("text.format")
    return Conversation(system + _messages(items), entries, _use(body, tools), answer), callees


def _callable(tools: Sequence[_Tool], path: str, namespace: str | None = None) -> Iterator[tuple[Callee, _Tool]]:
    """The function and custom tools. Built-in ones, such as web search, are left out: Codex sends them unasked."""
    for index, tool in enumerate(tools):
        if tool.type in ("function", "custom", "namespace"):
            name = validate(tool.name, ToolName, f"{path}[{index}].name")
            if tool.type == "namespace":
                yield from _callable(tool.tools or (), f"{path}[{index}].tools", name)
            else:
                yield Callee(name, namespace or tool.namespace, tool.type == "custom"), tool


def _use(body: Body, tools: Sequence[Tool]) -> ToolUse:
    choice = body.tool_choice
    if isinstance(choice, str):
        return tool_use(tools, choice, body.parallel_tool_calls)
    several = choice.type == "allowed_tools"
    chosen = _callable((choice.tools or ()) if several else [choice], "tool_choice")
    names = [qualified_name(callee.namespace, callee.name) for callee, _ in chosen]
    return tool_use(tools, choice.mode if several else "required", several and body.parallel_tool_calls, names)


def _messages(items: Sequence[_Item]) -> list[Json]:
    """The thinking, text and calls of one turn are several items, and become one message."""
    messages: list[Json] = []

    def turn() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": [], "reasoning_content": [], "tool_calls": []})
        return messages[-1]

    def write(part: str, text: str) -> None:
        if text:
            turn()[part].append(f"\n\n{text}" if turn()[part] else text)

    for index, item in enumerate(items):
        path, kind = f"input[{index}]", item.type or "message"
        if kind == "message" and item.role == "assistant":
            write("content", text_of(item.content, f"{path}.content"))
        elif kind == "message" and item.role:
            messages.append({"role": item.role, "content": content_of(item.content, f"{path}.content", "\n\n")})
        elif kind == "reasoning":
            write("reasoning_content", text_of(item.content or item.summary, f"{path}.content", "\n\n"))
        elif kind in ("function_call", "custom_tool_call"):
            arguments = item.arguments if kind == "function_call" else {"input": item.input}
            call = {"id": item.call_id, "name": qualified_name(item.namespace, item.name), "arguments": arguments}
            turn()["tool_calls"].append(call)
        elif kind in ("function_call_output", "custom_tool_call_output"):
            output = content_of(validate(item.output, Content, f"{path}.output"), f"{path}.output", "\n")
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": output})
        elif kind == "message":
            raise refusal(f"{path}.role", "user, assistant, system or developer", None)
        elif not kind.endswith(("_call", "_output")):  # a built-in tool's work is left out, as the tool is
            raise RequestError(f"{path}: an item of type {kind[:40]!r} is not supported.", f"{path}.type")
    return messages
