"""The chat page's routes: one for each of its files, and one that parses Markdown."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from jgdn.common.workers import Workers
from jgdn.errors import validate
from serve.api.errors import too_large
from serve.api.protocol import parse_body
from serve.gate import Incoming, Response
from serve.page import markdown
from serve.page.files import FILES, HEADERS, TYPES

MAX_MARKDOWN = 2**18  # characters in one request. markdown.js has the same number

# The parser is pure Python, so it runs in a process of its own, where it cannot hold the GIL against any stream.
_PARSER, _WAITER = Workers(1), ThreadPoolExecutor(1, "markdown")


def send_file(request: Incoming) -> Response:
    file = FILES[request.path]
    if request.path != "/":
        request.outcome = None
    return Response(file.read_bytes(), f"{TYPES[file.suffix]}; charset=utf-8", headers=dict(HEADERS))


async def parse_markdown(request: Incoming) -> Response:
    """Answers `{"text": ...}` with its `blocks`. The page asks several times a second, so only failures are logged."""
    request.outcome, data = None, await request.read()

    def parse() -> Response:
        text = validate(parse_body(data).get("text"), str, "text")
        if len(text) > MAX_MARKDOWN:
            raise too_large(f"text may have {MAX_MARKDOWN} characters at most.", "text")
        return Response(_PARSER.call(markdown.blocks_as_json, text))

    return await asyncio.get_running_loop().run_in_executor(_WAITER, parse)
