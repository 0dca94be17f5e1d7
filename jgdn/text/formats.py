"""The request fields that declare tools and ask for structured output."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct, field

from jgdn.errors import RequestError, refusal, validate
from jgdn.text.lark import Format, Kind
from jgdn.text.schema import Json
from jgdn.text.tools import NAME, Tool, ToolFormat, ToolUse, nesting

MAX_SCHEMA_VALUES = 500_000  # in a schema sent as text, since decoding it holds up every thread

Strings = Annotated[list[str], Meta(min_length=1)]
ToolName = Annotated[str, Meta(pattern=rf"\A{NAME.pattern}\Z")]


class AnswerFormat(NamedTuple):
    """The structured output that a request asks for."""

    param: str  # the field that asked
    kind: Kind
    value: Any


class _Described(Struct):
    schema: Json | None = None


class ResponseFormat(_Described):
    """A format of OpenAI's. The schema is in `json_schema` for a chat, and beside the type in the other dialects."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Described | None = None

    def asked(self, param: str) -> AnswerFormat | None:
        if self.type == "text":
            return None
        schema = {"type": "object"} if self.type == "json_object" else (self.json_schema or self).schema
        if schema is None:
            raise refusal(param, "given a JSON schema", None)
        return AnswerFormat(param, "json", schema)


class _StructuredOutputs(Struct):
    json: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Strings | None = None


class FormatConfig(Struct):
    format: ResponseFormat | None = None


class _FormatFields(Struct):
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Strings | None = None
    structured_outputs: _StructuredOutputs | None = None
    response_format: ResponseFormat | None = None
    output_config: FormatConfig = field(default_factory=FormatConfig)  # Anthropic's
    output_format: ResponseFormat | None = None  # its earlier name


FORMAT_TYPES = (_FormatFields,)
FORMAT_FIELDS = _FormatFields.__struct_fields__


def answer_format(body: Json, own: AnswerFormat | None = None) -> AnswerFormat | None:
    """The one format that a request asks for. `own` is from a field that only its dialect has."""
    fields = validate(body, _FormatFields)
    structured = fields.structured_outputs or _StructuredOutputs()
    for name, value in body.get("structured_outputs", {}).items():
        if value is not None and value is not False and name not in structured.__struct_fields__:
            raise RequestError(f"structured_outputs.{name[:40]} is not supported.", "structured_outputs")
    kinds: tuple[Kind, ...] = ("json", "regex", "choice")
    candidates = [
        *(AnswerFormat(f"guided_{kind}", kind, getattr(fields, f"guided_{kind}")) for kind in kinds),
        *(AnswerFormat("structured_outputs", kind, getattr(structured, kind)) for kind in kinds),
        AnswerFormat("structured_outputs", "json", {"type": "object"} if structured.json_object else None),
        (fields.response_format or ResponseFormat()).asked("response_format"),
        (fields.output_config.format or fields.output_format or ResponseFormat()).asked("output_config.format"),
        own,
    ]
    asked = [each for each in candidates if each and each.value is not None]
    if len(asked) > 1:
        raise RequestError(f"{asked[0].param} and {asked[1].param} each ask for a format. Give one.", asked[1].param)
    if asked and asked[0].kind == "json" and isinstance(asked[0].value, str):
        return asked[0]._replace(value=_parse_schema(asked[0].value, asked[0].param))
    return asked[0] if asked else None


def _parse_schema(text: str, param: str) -> Json:
    try:
        if sum(map(text.count, "[{:,")) <= MAX_SCHEMA_VALUES and nesting(schema := msgspec.json.decode(text)) <= 64:
            return validate(schema, Json, param)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RequestError(f"The schema is not JSON: {error}", param) from None
    raise RequestError("The schema is too large, or nests too deeply.", param)


def grammar_format(
    body: Json, asked: AnswerFormat | None, use: ToolUse, tool_format: ToolFormat | None = None, thinking: bool = False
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
    """The `ToolUse` for a tool_choice. `mode` is none, auto or required, and `only` restricts the tools."""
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
