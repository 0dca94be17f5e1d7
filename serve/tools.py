"""A request's tools, and what their schemas say of each argument's type."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from jgdn.errors import RequestError
from jgdn.schedule.sampling_params import refusal
from serve.api.protocol import Json, optional, refuse_constant

_NAME = re.compile(r"[^\s<>]{1,256}")
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # some templates write arguments with str()
_MAX_VARIANTS = 256  # references can make a small schema branch without end


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Json = field(default_factory=dict)
    strict: bool = False

    @property
    def signature(self) -> Json:
        """The schema of the arguments, through a reference at its top."""
        return next(iter(self.variants(self.parameters)), {})

    @property
    def properties(self) -> Json:
        properties = self.signature.get("properties")
        return properties if isinstance(properties, dict) else {}

    def variants(self, schema: Any) -> list[Json]:
        """A schema's alternatives, each with one `type` or, where anything goes, none."""
        return list(islice(self._variants(schema, 0, iter(range(8 * _MAX_VARIANTS))), _MAX_VARIANTS))

    def types(self, key: str) -> set[str | None]:
        return {variant.get("type") for variant in self.variants(self.properties.get(key))} or {None}

    def _variants(self, schema: Any, depth: int, fuel: Iterator[int]) -> Iterator[Json]:
        if schema is False or depth > 16 or next(fuel, None) is None:
            return
        rest = dict(schema) if isinstance(schema, dict) else {}
        branches: list[Any]
        if isinstance(rest.get("$ref"), str):
            branches = [self._resolve(rest.pop("$ref"))]
        elif isinstance(rest.get("allOf"), list) and len(rest["allOf"]) == 1:
            branches = rest.pop("allOf")
        elif union := next((key for key in ("anyOf", "oneOf") if isinstance(rest.get(key), list)), None):
            branches = rest.pop(union)
        elif isinstance(rest.get("type"), list):
            branches = [{"type": kind} for kind in rest.pop("type")]
        elif isinstance(rest.get("type"), str):
            yield rest
            return
        else:
            rest.pop("type", None)
            implied = [kind for key, kind in (("properties", "object"), ("items", "array")) if key in rest]
            kinds = dict.fromkeys(map(json_type, listed_values(rest) or ())) or implied
            yield from [rest | {"type": kind} for kind in kinds] or [rest]
            return
        for branch in branches:
            yield from self._variants(rest | branch if isinstance(branch, dict) else rest, depth + 1, fuel)

    def _resolve(self, reference: str) -> Any:
        """What a reference within the tool's own schema points at. Nothing is ever fetched."""
        node: Any = self.parameters if reference.startswith("#") else None
        for key in reference.split("/")[1:]:
            node = node.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
        return node


def json_type(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def listed_values(schema: Json) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema["enum"] if isinstance(schema.get("enum"), list) else None


def argument_json(text: str, types: set[str | None]) -> str:
    """The JSON for an argument that the model wrote as `text`: a string is bare, and any other value is JSON."""
    literal = text.strip()
    if types.isdisjoint(("string", None)):
        literal = _PYTHON_WORDS.get(literal, literal)
    try:
        kind = json_type(json.loads(literal, parse_constant=refuse_constant))
    except (ValueError, RecursionError):
        return json.dumps(text, ensure_ascii=False)
    declared = kind in types or (kind == "integer" and "number" in types)
    bare = not types.isdisjoint(("string", None)) if kind == "string" else "string" in types and not declared
    return json.dumps(text, ensure_ascii=False) if bare else literal


@dataclass(frozen=True)
class ToolUse:
    """The tools that a reply may call, and whether it must."""

    tools: Mapping[str, Tool] = field(default_factory=dict)
    required: bool = False
    parallel: bool = True

    @classmethod
    def parse(cls, body: Json) -> "ToolUse":
        listed: list[Any] = optional(body, "tools", [])
        tools = {tool.name: tool for tool in (_tool(entry, f"tools[{i}]") for i, entry in enumerate(listed))}
        parallel = optional(body, "parallel_tool_calls", True)
        choice = body.get("tool_choice", "auto")
        if choice in ("none", "auto"):
            return cls(tools if choice == "auto" else {}, parallel=parallel)
        if not tools:
            raise RequestError("tool_choice asks for a call, but the request has no tools.", "tool_choice")
        if choice == "required":
            return cls(tools, required=True, parallel=parallel)
        function = choice.get("function") if isinstance(choice, dict) else None
        name = function.get("name") if isinstance(function, dict) else None
        if not isinstance(name, str) or name not in tools:
            raise refusal("tool_choice", "none, auto, required or a function that is in tools", choice)
        return cls({name: tools[name]}, required=True, parallel=False)


def _tool(entry: Any, path: str) -> Tool:
    if not isinstance(entry, dict):
        raise refusal(path, "an object", entry)
    if entry.get("type") not in (None, "function"):
        raise refusal(f"{path}.type", "function", entry["type"])
    function: Json = optional(entry, "function", {}, path)
    path += ".function"
    name = optional(function, "name", "", path)
    if not _NAME.fullmatch(name):
        raise refusal(f"{path}.name", "1 to 256 characters with no spaces or angle brackets", name)
    return Tool(name, optional(function, "parameters", {}, path), optional(function, "strict", False, path))
