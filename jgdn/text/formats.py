"""The fields in which OpenAI's and vLLM's clients declare tools and ask for a format."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct, field

from jgdn.errors import RequestError, refusal, validate
from jgdn.text.lark import Format, Kind
from jgdn.text.template import ToolFormat
from jgdn.text.tools import NAME, Tool, ToolUse

Json = dict[str, Any]
Strings = Annotated[list[str], Meta(min_length=1)]
ToolName = Annotated[str, Meta(pattern=rf"\A{NAME.pattern}\Z")]


class Asked(NamedTuple):
    """A format for the answer."""

    param: str
    kind: Kind
    value: Any


class _Described(Struct):
    schema: Json | None = None


class ResponseFormat(_Described):
    """The schema is in `json_schema` for a chat, and beside the type in the other dialects."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Described | None = None

    def asked(self, param: str) -> Asked | None:
        if self.type == "text":
            return None
        schema = {"type": "object"} if self.type == "json_object" else (self.json_schema or self).schema
        if schema is None:
            raise refusal(param, "given a JSON schema", None)
        return Asked(param, "json", schema)


class _StructuredOutputs(Struct):
    json: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Strings | None = None


class _FormatFields(Struct):
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Strings | None = None
    structured_outputs: _StructuredOutputs | None = None
    response_format: ResponseFormat | None = None


def asked_format(body: Json, parse: Callable[[bytes], Any], *others: Asked | None) -> Asked | None:
    """The one format that a request asks for. `parse` reads a schema sent as text. `others` are its dialect's own."""
    fields = validate(body, _FormatFields)
    structured = fields.structured_outputs or _StructuredOutputs()
    for name, value in body.get("structured_outputs", {}).items():
        if value and name not in structured.__struct_fields__:
            raise RequestError(f"structured_outputs.{name[:40]} is not supported.", "structured_outputs")
    kinds: tuple[Kind, ...] = ("json", "regex", "choice")
    candidates = [
        *(Asked(f"guided_{kind}", kind, getattr(fields, f"guided_{kind}")) for kind in kinds),
        *(Asked("structured_outputs", kind, getattr(structured, kind)) for kind in kinds),
        Asked("structured_outputs", "json", {"type": "object"} if structured.json_object else None),
        (fields.response_format or ResponseFormat()).asked("response_format"),
        *others,
    ]
    asked = [each for each in candidates if each and each.value is not None]
    if len(asked) > 1:
        raise RequestError(f"{asked[0].param} and {asked[1].param} each ask for a format. Give one.", asked[1].param)
    if asked and asked[0].kind == "json" and isinstance(asked[0].value, str):
        return asked[0]._replace(value=parse(asked[0].value.encode()))
    return asked[0] if asked else None


def grammar_format(
    body: Json, asked: Asked | None, use: ToolUse, tool_format: ToolFormat | None = None, *, thinking: bool = False
) -> Format | None:
    """What a grammar must enforce, if anything."""
    if not (asked or use.required or any(tool.strict or use.restricted for tool in use.tools.values())):
        return None
    param = "tool_choice" if use.required else asked.param if asked else "tools"
    for name in ("ignore_eos", "min_tokens"):
        if body.get(name):
            raise RequestError(f"{name} cannot be used with {param}: the grammar decides where the reply ends.", name)
    return Format(param, asked and (asked.kind, asked.value), use, tool_format, thinking)


def tool_use(tools: Iterable[Tool], mode: str, parallel: bool, only: Iterable[str] | None = None) -> ToolUse:
    """`mode` is none, auto or required. `only` names the tools that may be called, if not all may."""
    callable_tools: Mapping[str, Tool] = {tool.name: tool for tool in tools}
    if only is not None:
        try:
            callable_tools = {name: callable_tools[name] for name in only}
        except KeyError as error:
            raise refusal("tool_choice", "a choice among the request's tools", error.args[0]) from None
    if mode == "required" and not callable_tools:
        raise RequestError("tool_choice asks for a call, but the request has no tools.", "tool_choice")
    return ToolUse({} if mode == "none" else callable_tools, mode == "required", parallel, only is not None)


def function_entry(name: str, description: str | None, parameters: Json | None) -> Json:
    """A tool of another dialect in the form that chat templates show to the model."""
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


class _Function(Struct):
    name: ToolName
    parameters: Json | None = None
    strict: bool | None = None


class _Tool(Struct):
    type: Literal["function"] | None = None
    function: _Function | None = None


class _AllowedTools(Struct):
    tools: list[_Tool]
    mode: Literal["auto", "required"] = "auto"


class _ToolChoice(Struct):
    function: _Function | None = None
    allowed_tools: _AllowedTools | None = None


class ToolFields(Struct):
    tools: list[_Tool] = field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | _ToolChoice = "auto"
    parallel_tool_calls: bool = True

    @property
    def use(self) -> ToolUse:
        tools = [Tool(f.name, f.parameters or {}, bool(f.strict)) for f in _functions(self.tools, "tools")]
        choice = self.tool_choice
        if isinstance(choice, str):
            return tool_use(tools, choice, self.parallel_tool_calls)
        if allowed := choice.allowed_tools:
            names = [function.name for function in _functions(allowed.tools, "tool_choice.allowed_tools.tools")]
            return tool_use(tools, allowed.mode, self.parallel_tool_calls, names)
        if choice.function is None:
            raise RequestError("tool_choice must name a function, or have allowed_tools.", "tool_choice")
        return tool_use(tools, "required", False, [choice.function.name])


def _functions(tools: Sequence[_Tool], path: str) -> Iterator[_Function]:
    for index, tool in enumerate(tools):
        yield tool.function or validate({}, _Function, f"{path}[{index}].function")
