"""Translates a request to /v1/responses into a `Conversation`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct, field

from jgdn.errors import refusal, validate
from jgdn.schedule.sampling_params import Alternatives
from jgdn.text.builder import Conversation
from jgdn.text.formats import FormatConfig, ResponseFormat, ToolName, function_entry, tool_use
from jgdn.text.history import History
from jgdn.text.tools import Tool, ToolUse
from serve.api.model import Limit
from serve.api.protocol import Json, refuse_unsupported
from serve.api.responses_items import qualified_name, read_items

FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {"conversation": (), "prompt": (), "background": (False,)}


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
    format: Json | None = None
    tools: "list[_Tool] | None" = None  # those of a namespace, or those that tool_choice allows
    mode: Literal["auto", "required"] = "auto"


class Body(Struct):
    input: str | list[Json] = field(default_factory=list)
    instructions: str | None = None
    max_output_tokens: Limit | None = None
    stream: bool = False
    tools: list[_Tool] = field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    text: FormatConfig = field(default_factory=FormatConfig)
    previous_response_id: str | None = None
    store: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    include: list[str] = field(default_factory=list)
    top_logprobs: Alternatives = 0

    @property
    def items(self) -> list[Json]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input


@dataclass(frozen=True)
class Callee:
    """A tool as its client knows it. The model sees a function, under the name that `qualified_name` gives."""

    name: str
    namespace: str | None = None
    custom: bool = False  # it takes free text, which the model writes as the argument `input`


def conversation(body: Body, fields: Json, earlier: Sequence[Json] = ()) -> tuple[Conversation, dict[str, Callee]]:
    """The conversation, and the tool behind each name that the model sees. `earlier` items come before the input."""
    refuse_unsupported(fields, _UNSUPPORTED)
    items = [(f"previous_response_id[{index}]", item) for index, item in enumerate(earlier)]
    items += [(f"input[{index}]", item) for index, item in enumerate(body.items)]
    history = History()
    history.messages += [{"role": "system", "content": body.instructions}] if body.instructions else []
    read_items(history, items)
    if not history.messages:
        raise refusal("input", "text, or at least one item that the model can read", body.input)

    declared = list(_callable(body.tools, "tools"))
    for path, item in items:
        if item.get("type") in ("additional_tools", "tool_search_output"):
            declared += _callable(validate(item.get("tools") or [], list[_Tool], f"{path}.tools"), f"{path}.tools")
    tools, entries, callees = [], [], {}
    for callee, tool in declared:
        if (name := qualified_name(callee.namespace, callee.name)) not in callees:
            callees[name] = callee
            parameters = FREE_TEXT if callee.custom else tool.parameters
            tools.append(Tool(name, parameters or {}, bool(tool.strict)))
            entries.append(function_entry(name, described(tool.description, tool.format), parameters))
    answer, use = (body.text.format or ResponseFormat()).asked("text.format"), _use(body, tools)
    return Conversation(history.messages, entries, use, answer, left_out=history.left_out, refuse="question"), callees


def described(description: str | None, format: Any) -> str | None:
    """A tool's description, with the grammar of its input if it has one."""
    grammar: _Grammar = validate(format or {}, _Grammar, "tools.format")
    if not grammar.definition:
        return description
    return f"{description or ''}\n\nThe input follows this {grammar.syntax} grammar:\n{grammar.definition}"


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
