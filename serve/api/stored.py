"""Keeps responses in memory, for `previous_response_id`, `item_reference`, GET and DELETE. Each key has its own."""

import contextlib
import hashlib
import pickle
import re
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cachetools import LRUCache

from jgdn.text.events import new_id
from serve.api.errors import HttpError
from serve.api.protocol import Json

STORE_BYTES = 512 * 2**20  # shared equally among the API keys
ROUTE_HEADER = "x-jgdn-route"  # from Ray's ingress: what it chose this replica by
_ROUTE = re.compile(r"[a-z]+_([0-9a-f]{12})[0-9a-f]{24}(_|\Z)")
_VALUE_BYTES = 64  # of a Python object, apart from its text


class Packed(NamedTuple):
    """A value as bytes, which the garbage collector need not walk. No client's bytes are ever unpickled."""

    data: bytes
    size: int  # that it takes once unpacked

    @classmethod
    def of(cls, value: Any) -> "Packed":
        data = pickle.dumps(value)
        return cls(data, len(data) + _VALUE_BYTES * (4 + _count(value)))


# By ("response", id), by ("item", id), and items by their digests, so that the turns of a conversation share them.
Entries = dict[Any, Packed]


def _count(value: Any) -> int:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + sum(map(_count, inner)) if inner else 1


class Input(NamedTuple):
    """A request's items, packed."""

    digests: list[bytes]
    entries: Entries

    @classmethod
    def of(cls, items: Iterable[Json]) -> "Input":
        packed = [(hashlib.sha256(each.data).digest(), each) for each in map(Packed.of, items)]
        return cls([digest for digest, _ in packed], dict(packed))


class ResponseStore:
    """One key's responses, of which the least recently used give way. Safe to share between threads."""

    def __init__(self, size: int) -> None:
        self._cache: LRUCache[Any, Packed] = LRUCache(size, lambda packed: packed.size)
        self._lock = threading.Lock()

    def put(self, response: Json, data: bytes, input: Input) -> None:
        """Keeps a response, whose JSON is `data`, and the items that led to it."""
        items = [_without_logprobs(item) for item in response["output"]]
        output = Input.of(items)
        digests = b"".join(input.digests + output.digests)
        entries = {**input.entries, **output.entries}
        for item, digest in zip(items, output.digests, strict=True):
            entries["item", item["id"]] = Packed.of(digest)
        entries["response", response["id"]] = Packed.of((data, digests, [item["id"] for item in items]))
        self.update(entries)

    def update(self, entries: Entries) -> None:
        with self._lock:
            for key, packed in entries.items():
                with contextlib.suppress(ValueError):  # larger than the store
                    self._cache[key] = packed

    def export(self, ids: Iterable[str]) -> Entries:
        """All that is kept here of these responses and items, for another replica's `update`."""
        entries: Entries = {}
        for key in ((kind, id) for id in set(ids) for kind in ("response", "item")):
            if packed := self._find(key):
                value, entries[key] = pickle.loads(packed.data), packed
                for digest in _split(value[1] if key[0] == "response" else value):
                    entries |= {digest: item} if (item := self._find(digest)) else {}
        return entries

    def get(self, id: str) -> bytes:
        return self._response(id, "response_id")[0]

    def delete(self, id: str) -> None:
        items = self._response(id, "response_id")[2]
        with self._lock:
            for key in (("response", id), *(("item", item) for item in items)):
                self._cache.pop(key, None)

    def history(self, id: str) -> list[Packed]:
        """The input and output items of a response."""
        items = list(map(self._find, _split(self._response(id, "previous_response_id")[1])))
        if None in items:
            raise not_found(id, "previous_response_id")
        return list(filter(None, items))

    def item(self, id: str) -> Packed | None:
        return (digest := self._find(("item", id))) and self._find(pickle.loads(digest.data))

    def _response(self, id: str, param: str) -> tuple[bytes, bytes, list[str]]:
        if not (packed := self._find(("response", id))):
            raise not_found(id, param)
        return pickle.loads(packed.data)

    def _find(self, key: Any) -> Packed | None:
        with self._lock:
            return self._cache.get(key)

    def recall(self, previous: str | None, items: Sequence[Json]) -> tuple[list[Json], list[Json]]:
        """The items before these, and these with each reference replaced by its item, if that is still stored."""
        earlier = self.history(previous) if previous else []
        named = [self.item(id) if id else None for id in map(referenced_id, items)]
        if sum(packed.size for packed in filter(None, earlier + named)) > self._cache.maxsize:
            raise not_found(previous or "", "previous_response_id" if previous else "input")
        own = [pickle.loads(packed.data) if packed else item for item, packed in zip(items, named, strict=True)]
        return [pickle.loads(packed.data) for packed in earlier], own


@dataclass(frozen=True)
class Storage:
    """What one HTTP request may read and write."""

    store: ResponseStore | None = None
    route: str = "0" * 12  # in every id, so that the next turn reaches the replica that has cached its prefix

    @classmethod
    def of(cls, store: ResponseStore, route: str | None) -> "Storage":
        return cls(store, route) if re.fullmatch("[0-9a-f]{12}", route or "") and route else cls(store)

    def new_id(self, prefix: str) -> str:
        return new_id(prefix).replace("_", f"_{self.route}", 1)


def referenced_id(item: Any) -> str | None:
    match item:
        case {"id": str(id), **rest} if rest.get("type") == "item_reference" or rest in ({}, {"type": None}):
            return id
    return None


def stored_ids(body: Json) -> list[str]:
    """The ids of the stored responses and items that a body names, the newest first."""
    items = body["input"] if isinstance(body.get("input"), list) else []
    ids = [body.get("previous_response_id"), *map(referenced_id, reversed(items))]
    return [id for id in ids if id and isinstance(id, str)]


def response_id_in(path: str) -> str | None:
    return found[1] if (found := re.fullmatch("/v1/responses/([^/]+)", path)) else None


def route_in(ids: Iterable[str]) -> str | None:
    return next((found[1] for id in ids if (found := _ROUTE.match(id))), None)


def route_of(session: str) -> str:
    return hashlib.sha256(session.encode(errors="replace")).hexdigest()[:12]


def not_found(id: str, param: str) -> HttpError:
    message = f"Response with id {id[:200]!r} not found. Send the whole history as input."
    return HttpError(404, message, param, "previous_response_not_found" if param != "response_id" else "not_found")


def _split(digests: bytes) -> list[bytes]:
    return [digests[start : start + 32] for start in range(0, len(digests), 32)]


def _without_logprobs(item: Json) -> Json:
    return item | {"content": [part | {"logprobs": []} for part in item["content"]]} if "content" in item else item
