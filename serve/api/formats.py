"""The grammar that a request asks for, through response_format, tool_choice or a strict tool."""

import json
from typing import Any

from jgdn.errors import RequestError
from jgdn.schedule.sampling_params import refusal
from jgdn.text.grammar import Grammar, GrammarCompiler, json_rule, regex_terminal
from jgdn.text.template import END_TOOL_CALL, TOOL_CALL, ToolFormat
from serve.api.protocol import Json, optional, parse_body
from serve.tools import Tool, ToolUse, listed_values

_KINDS: tuple[str, ...] = ("json", "regex", "choice")
_ANY = "(?s:.*)"
_END_VALUE = r'"\n</parameter>\n"'
_PLAIN_TEXT = rf"/{_ANY}/ & ~/{_ANY}<\/parameter>{_ANY}/"


def request_grammar(
    body: Json,
    compiler: GrammarCompiler,
    use: ToolUse | None = None,
    tool_format: ToolFormat | None = None,
    *,
    thinking: bool = False,
) -> Grammar | None:
    use = use or ToolUse()
    asked = asked_format(body)
    if not asked and not use.required and not any(tool.strict for tool in use.tools.values()):
        return None
    param = "tool_choice" if use.required else asked[0] if asked else "tools"
    for name in ("ignore_eos", "min_tokens"):
        if body.get(name):
            raise RequestError(f"{name} cannot be used with {param}: the grammar decides where the reply ends.", name)

    rules = _Rules()
    options = [rules.add(_format_rule(*asked))] if asked and not use.required else []
    if use.tools:
        calls = _calls(rules, use, tool_format, compiler.tag(TOOL_CALL, param), compiler.tag(END_TOOL_CALL, param))
        options.append(calls if asked or use.required else f"/{_ANY}/? {calls}?")
    gap = r"/\n{1,2}/? " if thinking and (asked or use.required) else ""  # models put a blank line after </think>
    lark = "\n".join([f"start: {gap}({' | '.join(options)})", *rules.lines])
    return compiler.compile(lark, thinking=thinking, param=param)


def asked_format(body: Json) -> tuple[str, str, Any] | None:
    """(the field that asks, "json" or "regex" or "choice", its value)."""
    asked = [(f"guided_{kind}", kind, body[f"guided_{kind}"]) for kind in _KINDS if f"guided_{kind}" in body]
    structured: Json = optional(body, "structured_outputs", {})
    for kind, value in structured.items():
        if kind in _KINDS and value is not None:
            asked.append(("structured_outputs", kind, value))
        elif kind == "json_object" and value:
            asked.append(("structured_outputs", "json", {"type": "object"}))
        elif value:
            raise RequestError(f"structured_outputs.{kind[:40]} is not supported.", "structured_outputs")
    response_format: Json = optional(body, "response_format", {})
    kind = response_format.get("type", "text")
    if kind == "json_object":
        asked.append(("response_format", "json", {"type": "object"}))
    elif kind == "json_schema":
        described: Json = optional(response_format, "json_schema", {}, "response_format")
        asked.append(("response_format", "json", described.get("schema")))
    elif kind != "text":
        raise refusal("response_format.type", "text, json_object or json_schema", kind)
    if len(asked) > 1:
        raise RequestError(f"{asked[0][0]} and {asked[1][0]} each ask for a format. Give one.", asked[1][0])
    return asked[0] if asked else None


def _format_rule(param: str, kind: str, value: Any) -> str:
    if kind == "json":
        schema = parse_body(value.encode(errors="replace")) if isinstance(value, str) else value
        if not isinstance(schema, dict):
            raise refusal(param, "given a JSON schema", value)
        return json_rule(schema)
    if kind == "regex":
        if not isinstance(value, str):
            raise refusal(param, "given a regular expression", value)
        return regex_terminal(value)
    if not isinstance(value, list) or not value or not all(isinstance(choice, str) for choice in value):
        raise refusal(param, "given a list of strings", value)
    return " | ".join(map(json.dumps, value))


class _Rules:
    """The lines of a Lark grammar, under made-up names."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def add(self, body: str, *, terminal: bool = False) -> str:
        name = f"{'T' if terminal else 'r'}{len(self.lines)}"
        self.lines.append(f"{name}: {body}")
        return name


def _calls(rules: _Rules, use: ToolUse, tool_format: ToolFormat | None, opening: str, closing: str) -> str:
    bodies = []
    for tool in use.tools.values():
        if tool_format == "xml":
            head, arguments, tail = f"\n<function={tool.name}>\n", _xml_arguments(rules, tool), "</function>\n"
        else:
            head, tail = f'\n{{"name": {json.dumps(tool.name)}, "arguments": ', "}\n"
            arguments = rules.add(json_rule({"type": "object", **tool.parameters}))
        bodies.append(f"{json.dumps(head)} {arguments} {json.dumps(tail)}")
    call = rules.add(f"{opening} ({' | '.join(bodies)}) {closing}")
    return rules.add(rf'{call} ("\n" {call})*') if use.parallel else call


def _xml_arguments(rules: _Rules, tool: Tool) -> str:
    """The parameters in the schema's order, the required ones without fail."""
    listed = tool.signature.get("required")
    required = [key for key in listed if isinstance(key, str)] if isinstance(listed, list) else []
    parts = []
    for key in dict.fromkeys([*tool.properties, *required]):
        values = [_xml_value(rules, tool, variant) for variant in tool.variants(tool.properties.get(key))]
        if values:
            opening = json.dumps(f"<parameter={key}>\n")
            parts.append(rules.add(f"{opening} ({' | '.join(values)})") + ("" if key in required else "?"))
    return " ".join(parts)


def _xml_value(rules: _Rules, tool: Tool, schema: Json) -> str:
    """A value and its closing tag. For bare text they are one terminal, since only the tag shows where it ends."""
    if schema.get("type") not in ("string", None) or "allOf" in schema or "not" in schema:
        rooted = _rebased(schema)
        if rooted != schema:
            rooted["$defs"] = {"tool": _rebased(tool.parameters)}
        return f"{rules.add(json_rule(rooted))} {_END_VALUE}"
    limits = [_PLAIN_TEXT]
    if strings := [value for value in listed_values(schema) or () if isinstance(value, str)]:
        limits = [f"({' | '.join(map(json.dumps, strings))})"]
    low, high = schema.get("minLength", 0), schema.get("maxLength", "")
    if type(low) is int and (type(high) is int or (low and high == "")):
        limits.append(f"/(?s:.{{{low},{high}}})/")
    if isinstance(pattern := schema.get("pattern"), str):  # a schema's pattern matches anywhere unless anchored
        before, after = "" if pattern.startswith("^") else _ANY, "" if pattern.endswith("$") else _ANY
        limits.append(regex_terminal(f"{before}(?:{pattern.removeprefix('^').removesuffix('$')}){after}"))
    return rules.add(f"({' & '.join(limits)}) {_END_VALUE}", terminal=True)


def _rebased(node: Any) -> Any:
    """A part of a tool's schema whose references point into a copy of the whole, kept at $defs/tool."""
    if isinstance(node, list):
        return [_rebased(item) for item in node]
    if not isinstance(node, dict):
        return node
    copy = {key: _rebased(value) for key, value in node.items()}
    if isinstance(reference := node.get("$ref"), str) and reference.startswith("#"):
        copy["$ref"] = f"#/$defs/tool{reference[1:]}"
    return copy
