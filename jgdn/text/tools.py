"""The tools that a reply may call, and the JSON for the arguments that it writes."""

import ast
import contextlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, Literal

import msgspec

from jgdn.text.schema import Json, Schema, json_type

# What is inside <tool_call>: function and parameter tags, or one JSON object. Qwen4 has the tags too, but only that
# token opens its calls, and nothing stands between them.
ToolFormat = Literal["xml", "json", "qwen4"]

NAME = re.compile(r"[^\s<>]{1,256}")

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_NUMBER = re.compile(r"[+-]?(\d{1,300}\.?\d{0,300}|\.\d{1,300})([eE][+-]?\d{1,2})?", re.ASCII)
_LONGEST_PYTHON = 2**16  # characters: Python's parser takes far more time and memory than JSON's
_UNREADABLE: Any = object()
_CONTAINERS = dict, list


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Json = field(default_factory=dict)
    strict: bool = False

    @cached_property
    def schema(self) -> Schema:
        return Schema(self.parameters, self.parameters)

    @cached_property
    def keys(self) -> set[str]:
        return {key for each in self.schema.objects for key in each["properties"]}

    def argument_json(self, key: str, text: str) -> str | None:
        """The JSON for an argument that the model wrote between tags, or None if it means to give none.

        A string is bare, and any other value should be JSON. Any spelling with one meaning under the schema gets that
        meaning, and what has none is passed on for the tool to complain of.
        """
        schema, value = self.schema.child(key), _from_json(text)
        if schema.types & {"string", None}:
            fits = _fits(value, schema) or None in schema.types
            return to_json(value if value is not _UNREADABLE and not isinstance(value, str) and fits else text)
        if not text.strip():
            return None if not self._requires(key) else "null" if "null" in schema.types else '""'
        value = conform(text if value is _UNREADABLE else value, schema)
        return None if value is None and "null" not in schema.types and not self._requires(key) else to_json(value)

    def _requires(self, key: str) -> bool:
        return all(key in each["required"] for each in self.schema.objects)


@dataclass(frozen=True)
class ToolUse:
    """The tools that a reply may call, and whether it must."""

    tools: Mapping[str, Tool] = field(default_factory=dict)
    required: bool = False
    parallel: bool = True
    restricted: bool = False  # the prompt shows other tools too


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def conform(value: Any, schema: Schema) -> Any:
    """Coerces a value, and those inside it, to the schema's types, wherever that changes no meaning."""
    if None in schema.types:
        return value
    if not _fits(value, schema):
        value = _coerced(value, schema)
    if isinstance(value, list):
        return [conform(item, schema.child(None)) for item in value]
    if isinstance(value, dict):
        return {key: conform(item, schema.child(key)) for key, item in value.items()}
    return value


def read_value(text: str) -> Any:
    """JSON, or a Python literal. Raises a ValueError for anything else."""
    if (value := _from_json(text)) is _UNREADABLE and (value := _from_python(text)) is _UNREADABLE:
        raise ValueError("neither JSON nor a Python literal")
    return value


def _fits(value: Any, schema: Schema) -> bool:
    return json_type(value) in schema.types or (type(value) is int and "number" in schema.types)


def _coerced(value: Any, schema: Schema) -> Any:
    types = schema.types
    if isinstance(value, str):
        word = value.strip().strip("'\"").lower()
        if _NUMBER.fullmatch(word) and types & {"integer", "number"}:
            value = int(word) if word.lstrip("+-").isdecimal() else _from_json(repr(float(word)), value)
        elif word in _BOOLEANS and "boolean" in types:
            return _BOOLEANS[word]
        else:
            with contextlib.suppress(ValueError):
                value = _WORDS[word] if word in _WORDS else read_value(value)
    if _fits(value, schema):
        return value
    if isinstance(value, float) and value.is_integer() and "integer" in types:
        return int(value)
    if type(value) is int and value in (0, 1) and "boolean" in types:
        return bool(value)
    if type(value) in (int, float) and "string" in types:
        return to_json(value)
    several = isinstance(value, str) and re.search(r"[,\n\[\]{}]", value.strip())
    if "array" in types and "array" not in schema.child(None).types and value is not None and not several:
        return [value]  # one item, without its brackets
    return value


def _from_json(text: str, otherwise: Any = _UNREADABLE) -> Any:
    """Parses JSON whose strings may hold raw line breaks."""
    try:
        return _checked(json.loads(text, strict=False))
    except (ValueError, RecursionError):
        return otherwise


def _from_python(text: str) -> Any:
    """Parses a Python literal, in which JSON's true, false and null may appear."""
    if len(text) > _LONGEST_PYTHON:
        return _UNREADABLE
    try:
        tree = _JsonWords().visit(ast.parse(text.strip(), mode="eval"))
        return _checked(ast.literal_eval(tree))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return _UNREADABLE


def _checked(value: Any) -> Any:
    """Refuses what JSON cannot hold, such as NaN or half a surrogate pair, and what is nested too deeply to walk."""
    plain = msgspec.json.decode(to_json(value).encode())
    if nesting(plain) > 64:
        raise ValueError("nested too deeply")
    return plain


def nesting(value: Any) -> int:
    """How many lists and objects deep JSON-like data goes."""
    depth, level = 0, [value] * isinstance(value, _CONTAINERS)
    while level:
        depth += 1
        children = chain.from_iterable(node.values() if isinstance(node, dict) else node for node in level)
        level = [child for child in children if isinstance(child, _CONTAINERS)]
    return depth


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_WORDS[node.id]) if node.id in _WORDS else node
