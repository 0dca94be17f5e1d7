"""What a JSON schema says of a value's type. Enforcing the rest of it is the grammar's work."""

from collections.abc import Iterator
from functools import cached_property
from itertools import takewhile
from typing import Any
from urllib.parse import unquote

Json = dict[str, Any]

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_MAX_DEPTH = 16
_MAX_WORK = 100_000  # keywords and values looked at: references can make a small schema branch without end


class Schema:
    """One node of the schema `root`. A node that is not an object allows anything.

    It and its children share a limit on their work, past which they see only some alternatives, or say nothing.
    """

    def __init__(self, node: Any, root: Json, parent: "Schema | None" = None) -> None:
        self.node, self.root = node, root
        self._top: Schema = parent._top if parent else self
        self._work = 0
        self._children: dict[str | None, Schema] = {}

    @cached_property
    def variants(self) -> list[Json]:
        """Its alternatives, each with one `type` or, where anything goes, none."""
        return list(self._variants(self.node, 0))

    @cached_property
    def types(self) -> set[str | None]:
        return {variant.get("type") for variant in self.variants} or {None}

    @cached_property
    def objects(self) -> list[Json]:
        """Its alternatives as objects: each has `properties` and `required`, those of its `allOf` included."""
        found = []
        for variant in self.variants:
            for part in takewhile(lambda _: not self._spent, _list(variant.get("allOf"))):
                variant = _merged(variant, next(self._variants(part, 0), {}))
                self._top._work += len(_dict(variant.get("properties")))
            required = [key for key in _list(variant.get("required")) if isinstance(key, str)]
            found.append({"properties": _dict(variant.get("properties")), "required": required})
        return found

    def child(self, key: str | None) -> "Schema":
        """The schema of a property in any alternative, or for None of an array's items."""
        if key not in self._children:
            self._top._work += len(self.variants)
            if self._spent:
                nodes = []
            elif key is None:
                nodes = [variant["items"] for variant in self.variants if "items" in variant]
            else:
                nodes = [each["properties"][key] for each in self.objects if key in each["properties"]]
            self._children[key] = Schema({"anyOf": nodes}, self.root, self)
        return self._children[key]

    def resolve(self, reference: str) -> Any:
        """What a reference within the root points at. Nothing is ever fetched."""
        node: Any = self.root if reference.partition("/")[0] == "#" else None
        for step in unquote(reference).split("/", 64)[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            listed = isinstance(node, list) and key.isdecimal() and len(key) < 9 and int(key) < len(node)
            node = node[int(key)] if listed else _dict(node).get(key)
        return node

    @property
    def _spent(self) -> bool:
        return self._top._work > _MAX_WORK

    def _variants(self, node: Any, depth: int) -> Iterator[Json]:
        if node is False or depth > _MAX_DEPTH:
            return
        rest = {key: value for key, value in _dict(node).items() if key not in ("$defs", "definitions")}
        self._top._work += 1 + sum(len(value) if isinstance(value, list | dict) else 1 for value in rest.values())
        branches: list[Any]
        if isinstance(rest.get("$ref"), str):
            branches = [self.resolve(rest.pop("$ref"))]
        elif len(_list(rest.get("allOf"))) == 1:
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
            kinds = dict.fromkeys(map(json_type, listed_values(rest))) or implied
            yield from [rest | {"type": kind} for kind in kinds] or [rest]
            return
        for index, branch in enumerate(branches):
            if index and self._spent:
                return
            if branch is not False:
                yield from self._variants(_merged(rest, _dict(branch)), depth + 1)


def json_type(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def listed_values(schema: Json) -> list[Any]:
    return [schema["const"]] if "const" in schema else _list(schema.get("enum"))


def _merged(outer: Json, inner: Json) -> Json:
    """Two schemas that hold together. An object has the properties of both."""
    both = outer | inner
    if "properties" in outer and "properties" in inner:
        shared = _dict(outer["properties"])
        both["properties"] = shared | {
            key: _dict(shared[key]) | _dict(node) if key in shared and node is not False else node
            for key, node in _dict(inner["properties"]).items()
        }
    if "required" in outer and "required" in inner:
        both["required"] = _list(outer["required"]) + _list(inner["required"])
    return both


def _dict(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
