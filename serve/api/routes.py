"""Which dialect each path speaks."""

from collections.abc import Callable

from serve.api import messages, responses, tokens
from serve.api.chat import ChatHandler
from serve.api.completions import CompletionHandler
from serve.api.handler import ApiHandler
from serve.api.model import ServedModel
from serve.api.protocol import Json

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


def dialect_of(path: str) -> type[ApiHandler]:
    """The handler class in whose form this path reports its errors."""
    if path.startswith("/v1/messages"):
        return messages.MessagesHandler
    return responses.ResponsesHandler if path == "/v1/responses" else ChatHandler
