"""/openapi.json, made from the types that check each request."""

import dataclasses
import functools
from typing import Any

import msgspec
from msgspec import Struct

from jgdn.engine.command import version
from jgdn.schedule.sampling_params import Count, SamplingParams
from jgdn.text.formats import FORMAT_TYPES, ToolFields
from jgdn.text.image_options import BOUNDS, MEDIA_IO
from jgdn.text.messages import Message
from jgdn.text.prediction import PREDICTION, Predicted
from jgdn.text.thinking import CHAT_TYPES
from serve.api.chat import ChatHandler
from serve.api.completions import CompletionHandler
from serve.api.messages import MessagesHandler
from serve.api.protocol import Json
from serve.api.responses import ResponsesHandler

Fields = dict[str, tuple[Any, bool]]  # each one's type, and whether it is required

_WITH_KEY: list[Json] = [{"bearer": []}, {"header": []}]
_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "X-Api-Key"},
}
# Each route without a body: what it does, and whether it needs the key.
_OTHERS = {
    "get /v1/models": ("The served names", True),
    "get /v1/models/{id}": ("One of the served names", True),
    "get /v1/responses/{id}": ("A stored response", True),
    "delete /v1/responses/{id}": ("Forgets a stored response", True),
    "get /health": ("200, or 503 while requests would get 503", False),
    "get /metrics": ("Prometheus series", False),
    "get /version": ("jgdn's version", False),
}


class Cause(Struct):
    message: str
    type: str
    param: str | None = None
    code: str | None = None


class Failure(Struct):
    error: Cause


def _fields(*structs: type[Struct]) -> Fields:
    return {each.encode_name: (each.type, each.required) for kind in structs for each in msgspec.structs.fields(kind)}


def _optional(**kinds: Any) -> Fields:
    return {name: (kind, False) for name, kind in kinds.items()}


def _bodies() -> dict[str, tuple[str, str, Fields]]:
    """Each route that takes a body: what it gives, the name of the body's type, and its fields."""
    sampling = {each.name: each.type for each in dataclasses.fields(SamplingParams)} | {"stop": str | list[str]}
    for name in ("max_tokens", "logprobs", "prompt_logprobs"):  # each dialect declares its own
        del sampling[name]
    model = _optional(model=str)
    generating = model | _optional(**sampling, **{PREDICTION: Predicted}) | _fields(*FORMAT_TYPES)
    template = _fields(*CHAT_TYPES) | _optional(**{BOUNDS: Json, MEDIA_IO: Json})
    chat = template | _fields(ToolFields) | {"messages": (list[Message], True)}
    messages = template | generating | _fields(MessagesHandler.body_type)
    text = _optional(prompt=str, messages=list[Message], return_token_strs=bool)
    return {
        "/v1/chat/completions": ("A reply to messages", "Chat", chat | generating | _fields(ChatHandler.body_type)),
        "/v1/completions": ("A prompt's continuation", "Completion", generating | _fields(CompletionHandler.body_type)),
        "/v1/responses": ("A reply as items", "Responses", template | generating | _fields(ResponsesHandler.body_type)),
        "/v1/messages": ("A reply in Anthropic's form", "Messages", messages),
        "/v1/messages/count_tokens": ("The length of its prompt", "CountTokens", messages),
        "/tokenize": ("The tokens of a prompt or of messages", "Tokenize", model | chat | text),
        "/detokenize": ("The text that tokens spell", "Detokenize", model | {"tokens": (list[Count], True)}),
    }


def _struct(name: str, fields: Fields) -> type[Struct]:
    """A body's type. It states no defaults, since many come from the checkpoint or the server's flags."""
    declared = [(key, kind, msgspec.NODEFAULT if needed else msgspec.UNSET) for key, (kind, needed) in fields.items()]
    return msgspec.defstruct(f"{name}Request", declared, kw_only=True)


def _content(schema: Json) -> Json:
    return {"content": {"application/json": {"schema": schema}}}


@functools.cache
def document(root_path: str, has_key: bool) -> Json:
    bodies, paths = _bodies(), dict[str, Json]()
    kinds = [Failure, *(_struct(name, fields) for _, name, fields in bodies.values())]
    (failure, *schemas), components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")

    def add(method: str, path: str, summary: str, needs_key: bool, **more: Any) -> None:
        responses = {"200": {"description": summary}, "default": {"description": "An error", **_content(failure)}}
        if "{id}" in path:
            more["parameters"] = [{"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}]
        security = _WITH_KEY if has_key and needs_key else []
        paths.setdefault(path, {})[method] = {"summary": summary, "responses": responses, "security": security, **more}

    for (path, (summary, *_)), schema in zip(bodies.items(), schemas, strict=True):
        add("post", path, summary, True, requestBody={"required": True, **_content(schema)})
    for route, (summary, needs_key) in _OTHERS.items():
        method, path = route.split()
        add(method, path, summary, needs_key)
    return {
        "openapi": "3.1.0",
        "info": {"title": "jgdn", "version": version()},
        "servers": [{"url": root_path or "/"}],
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": _SCHEMES},
    }
