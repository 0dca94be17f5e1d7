"""Which dialect each path speaks."""

from collections.abc import Callable
from typing import NamedTuple

from serve.api import choices, messages, responses, tokens
from serve.api.chat import ChatHandler
from serve.api.completions import CompletionHandler
from serve.api.errors import HttpError
from serve.api.handler import ApiHandler
from serve.api.model import ServedModel
from serve.api.protocol import Json, openai_error

# Each takes the body's fields, and those that generate take the request's id too.
GENERATING: dict[str, Callable[[ServedModel, Json, str], ApiHandler]] = {
    "/v1/completions": CompletionHandler,
    "/v1/chat/completions": ChatHandler,
    "/v1/messages": messages.MessagesHandler,
    "/v1/responses": responses.ResponsesHandler,
}
COMPUTING: dict[str, Callable[[ServedModel, Json], Json]] = {
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
    "/v1/messages/count_tokens": messages.count_tokens,
}


class Errors(NamedTuple):
    body: Callable[[HttpError], Json]
    in_stream: Callable[[HttpError], bytes]


def errors_of(path: str) -> Errors:
    if path.startswith("/v1/messages"):
        return Errors(messages.error_body, messages.stream_failure)
    return Errors(openai_error, responses.stream_failure if path == "/v1/responses" else choices.stream_failure)
