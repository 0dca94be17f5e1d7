"""Writes the grammar for a reply's format and its calls, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Literal

from jgdn.text.schema import Json, Schema, listed_values
from jgdn.text.tags import END_FUNCTION, END_PARAMETER, END_TOOL_CALL, FUNCTION, PARAMETER, TOOL_CALL
from jgdn.text.tools import Tool, ToolFormat, ToolUse

Kind = Literal["json", "regex", "choice"]

# Room for indented JSON. With no bound, a model that is denied its next word can write spaces for ever.
_JSON_OPTIONS = {"whitespace_pattern": r"[ ]|\n[ \t]{0,40}"}
_ANY = "(?s:.*)"
_END_VALUE = json.dumps(f"\n{END_PARAMETER}\n")
# Text in which the reply's parser finds no call that the grammar has not seen.
_PROSE = f"/{_ANY}/ & ~/{_ANY}({FUNCTION}|{TOOL_CALL}){_ANY}/"
# A line that does not start with the closing tag. Said with "not", this and a length together exhaust the lexer.
_OTHER_LINE = reduce(lambda rest, c: rf"(?:[^{c}\n][^\n]*|{c}{rest})?", END_PARAMETER[-2::-1], r"(?:[^>\n][^\n]*)?")
# Keywords that relate a tool's parameters to each other, which a grammar of tags cannot express.
_ACROSS = {"minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "dependencies", "if", "not"}
# JSON Schema's formats, for unquoted strings: llguidance's own rules for them include the quotes.
_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_HOST = r"[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*(\.[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*)*"
_BYTE, _URI = r"(25[0-5]|(2[0-4]|1\d|[1-9])?\d)", r"([\w.~:/?@!$&'()*+,;=-]|%[0-9a-fA-F]{2})*"
_FORMATS = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}T{_TIME}", "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}"}
_FORMATS |= {"hostname": _HOST, "email": rf"[\w+-]+(\.[\w+-]+)*@{_HOST}", "uri": f"[a-z][a-z0-9+.-]*:{_URI}(#{_URI})?"}
_FORMATS["uuid"] = "-".join(f"[0-9a-fA-F]{{{digits}}}" for digits in (8, 4, 4, 4, 12))


@dataclass(frozen=True)
class Format:
    """What a grammar enforces on a reply: a structured answer, tool calls, or either."""

    param: str  # the field to blame if it cannot be enforced
    answer: tuple[Kind, Any] | None = None  # with a schema, a regular expression or a list of strings
    use: ToolUse = field(default_factory=ToolUse)
    tool_format: ToolFormat | None = None
    thinking: bool = False  # the reply starts inside the thinking, and the format holds from the end of it


class Writer:
    """Writes one grammar. `added` has the added tokens' ids, and `enforceable` says if llguidance takes a grammar."""

    def __init__(self, added: Mapping[str, int], enforceable: Callable[[str], bool]) -> None:
        self._enforceable = enforceable
        self._rules: dict[str, str] = {}  # from all that follows a rule's name, to the name
        self._opening, self._closing = (
            self._rule(f"<[{added[tag]}]>" if tag in added else json.dumps(tag)) for tag in (TOOL_CALL, END_TOOL_CALL)
        )

    def grammar(self, wanted: Format) -> str:
        use = wanted.use
        options = [self._rule(_answer(*wanted.answer))] if wanted.answer and not use.required else []
        if use.tools:
            calls = self._calls(use, wanted.tool_format)
            options.append(calls if wanted.answer or use.required else f"{self._prose(wanted.tool_format)} {calls}?")
        gap = r"/\n{1,2}/? " if wanted.thinking and (wanted.answer or use.required) else ""  # models leave a blank line
        return "\n".join([f"start: {gap}({' | '.join(options)})", *(name + rest for rest, name in self._rules.items())])

    def _rule(self, body: str, *, terminal: bool = False) -> str:
        return self._rules.setdefault(_definition(body), f"{'T' if terminal else 'r'}{len(self._rules)}")

    def _prose(self, tool_format: ToolFormat | None) -> str:
        """Free text, which may mention the opening tag in a sentence."""
        text = self._rule(f"/{_ANY}/" if tool_format == "qwen4" else _PROSE, terminal=True)
        after_mention = self._rule(rf"{text} & / ?[^\s<{{]{_ANY}/", terminal=True)
        return f"{text}? ({self._opening} {after_mention})*"

    def _calls(self, use: ToolUse, tool_format: ToolFormat | None) -> str:
        bodies = []
        for tool in use.tools.values():
            if tool_format != "json":
                for keyword in (key for each in tool.schema.variants for key in _ACROSS & each.keys() if tool.strict):
                    raise ValueError(f"{tool.name} is strict, and has {keyword} across its parameters.")
                head, tail = f"\n{FUNCTION}{tool.name}>\n", f"{END_FUNCTION}\n"
                branches = [self._parameters(tool, each) for each in tool.schema.objects]
                arguments = f"({' | '.join(branches)})" if any(branches) else ""
            else:
                head, tail = f'\n{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "arguments": ', "}\n"
                arguments = self._json(tool, {"type": "object", **tool.parameters})
            bodies.append(f"{json.dumps(head)} {arguments} {json.dumps(tail)}")
        call = self._rule(f"{self._opening} ({' | '.join(bodies)}) {self._closing}")
        between = "" if tool_format == "qwen4" else r'"\n" '
        return self._rule(f"{call} ({between}{call})*") if use.parallel else call

    def _parameters(self, tool: Tool, signature: Json) -> str:
        """The parameters in the schema's order, the required ones without fail."""
        properties, required, parts = signature["properties"], dict.fromkeys(signature["required"]), []
        for key in properties | required:
            node = properties.get(key)
            variants = Schema(node, tool.parameters).variants or ([] if node is False else [{}])
            if values := [self._value(tool, variant) for variant in variants]:
                rule = self._rule(f"{json.dumps(f'{PARAMETER}{key}>')} ({' | '.join(values)})")
                parts.append(rule if key in required else f"{rule}?")
        return " ".join(parts)

    def _value(self, tool: Tool, schema: Json) -> str:
        """A value, with the newline before it and its closing tag."""
        if schema.get("type") not in ("string", None) or "allOf" in schema or "not" in schema:
            return rf'"\n" {self._json(tool, _self_contained(schema, tool.schema))} {_END_VALUE}'
        without_pattern = {key: value for key, value in schema.items() if key != "pattern"}
        if tool.strict and (name := schema.get("format")) is not None:
            if str(name) not in _FORMATS:
                raise ValueError(f"{tool.name} is strict, and the format {name!r} is not supported.")
            return self._rule(_bare_string(schema, _regex(_FORMATS[name])))
        return self._strictest(tool, _bare_string(schema), _bare_string(without_pattern), _bare_string({}))

    def _json(self, tool: Tool, schema: Json) -> str:
        kind = {"type": schema["type"]} if schema.get("type") in ("object", "array", "integer", "number") else {}
        exact, lenient = _json_rule(schema, coerce_one_of=True), _json_rule(schema, coerce_one_of=True, lenient=True)
        return self._strictest(tool, exact, lenient, _json_rule(kind))

    def _strictest(self, tool: Tool, *bodies: str) -> str:
        """The first of these rules that can be enforced. A strict tool gets the first, or its request is refused."""
        for body in dict.fromkeys(bodies):
            rest = _definition(body)
            if tool.strict or rest in self._rules or self._enforceable(f"start: rule\nrule{rest}"):
                break
        return self._rule(body)


def _definition(body: str) -> str:
    """All that follows a rule's name."""
    return body if body.startswith("[lazy]:") else f": {body}"


def _regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/"


def _json_rule(schema: Json, **options: bool) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _JSON_OPTIONS | options})


def _answer(kind: Kind, value: Any) -> str:
    if kind == "choice":
        return " | ".join(map(json.dumps, value))
    return _json_rule(value) if kind == "json" else _regex(value)


def _bare_string(schema: Json, *regexes: str) -> str:
    """The rule for an unquoted string. It and its closing tag are one lexeme, which ends at the first such tag.

    The parser ends the value there too. So that tag is ruled out wherever the value could not yet end.
    """
    low, high = (n if type(n := schema.get(key)) is int else None for key in ("minLength", "maxLength"))
    limits = [f"/(?s:.{{{low or 0},{'' if high is None else high}}})/", *regexes]
    guard = rf" & ~/(?s:.{{0,{low}}})\n<\{END_PARAMETER[1:]}{_ANY}/" if low else ""
    if strings := [value for value in listed_values(schema) if isinstance(value, str)]:
        limits.append(f"({' | '.join(map(json.dumps, strings))})")
    if isinstance(pattern := schema.get("pattern"), str):  # a schema's pattern matches anywhere unless anchored
        before, after = "" if pattern.startswith("^") else _ANY, "" if pattern.endswith("$") else _ANY
        limits.append(_regex(f"{before}(?:{pattern.removeprefix('^').removesuffix('$')}){after}"))
        guard = " & " + _regex(rf"(?:\n{_OTHER_LINE})*")
    may_be_left_out = "?" if len(limits) == 1 and not low else ""
    return rf'[lazy]: (("\n" ({" & ".join(limits)})){guard}){may_be_left_out} {_END_VALUE}'


def _self_contained(part: Json, whole: Schema) -> Json:
    """A part of a tool's schema, with a copy of just those definitions that it reaches."""
    numbers: dict[str, int] = {}
    pending: list[str] = []

    def renumbered(node: Any) -> Any:
        if isinstance(node, list):
            return [renumbered(item) for item in node]
        if not isinstance(node, dict):
            return node
        copy = {key: renumbered(value) for key, value in node.items()}
        if isinstance(reference := node.get("$ref"), str) and re.match("#(/|$)", reference):
            if reference not in numbers:
                numbers[reference] = len(numbers)
                pending.append(reference)
            copy["$ref"] = f"#/$defs/{numbers[reference]}"
        return copy

    result = renumbered(part)
    for reference in pending:  # it grows meanwhile
        result.setdefault("$defs", {})[str(numbers[reference])] = renumbered(whole.resolve(reference))
    return result
