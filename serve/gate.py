"""Middleware for every route, free of any HTTP library: the API key, Host and Origin, limits, and the access log."""

import asyncio
import contextlib
import fnmatch
import hashlib
import hmac
import re
import time
import uuid
import zlib
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from urllib.parse import quote

from jgdn.errors import RequestError
from serve.access_log import AccessLog
from serve.api.errors import HttpError, too_large
from serve.api.large_bodies import MAX_TEXT_BYTES, text_too_large
from serve.api.long_answers import json_parts, writes_of
from serve.api.protocol import MAX_BODY_BYTES, Json, to_json
from serve.api.routes import dialect_of
from serve.body_memory import BodyMemory
from serve.page.files import FILES as PAGE_FILES
from serve.settings import Settings, is_loopback, is_private_name

STALL_SECONDS = 60.0  # for a client to send its body, or to make room for one write
_BLOCK = 2**20
_SLOWEST_UPLOAD = 2**19  # bytes a second: what has arrived of a body earns it more time
_MOST_INFLATION = 4  # of a body that is larger than text may be. Images and files hardly compress
_OPEN_PATHS = (*PAGE_FILES, "/health", "/metrics", "/version", "/openapi.json")
_AROUND_HOST = re.compile(r"\A\[|\]?\.?(:\d+)?\Z")  # what is not the name: brackets, a final dot and the port
_CLIENTS_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


@dataclass
class Incoming:
    """An HTTP request."""

    method: str
    path: str
    headers: Mapping[str, str]  # looked up by lower-case names
    body: AsyncIterable[bytes]  # read only after the key has been checked
    query: Mapping[str, str] = field(default_factory=dict)
    id: str = field(init=False)
    key_id: str | None = field(default=None, init=False)  # the digest of its API key, once that has been checked
    had_body: bool = field(default=False, init=False)  # one has been read to its end
    outcome: str | None = ""  # what its line in the log says besides the status. None: it has no line unless it fails
    hold: Callable[[int], None] = field(default=lambda size: None, init=False)  # see BodyMemory

    def __post_init__(self) -> None:
        given = self.headers.get("x-request-id", "")
        self.id = given if _CLIENTS_ID.fullmatch(given) else uuid.uuid4().hex

    async def read(self) -> bytes:
        """The body, inflated if it came compressed."""
        declared = self.headers.get("content-length", "")
        _check_size(int(declared) if declared.isdecimal() else 0)
        blocks, tail, size = list[bytes](), bytearray(), 0  # one buffer would be copied whole each time it grew
        try:
            async with asyncio.timeout(STALL_SECONDS) as limit:
                deadline = limit.when() or 0
                async for chunk in self.body:
                    _check_size(size := size + len(chunk))
                    self.hold(size)
                    tail += chunk
                    if len(tail) >= _BLOCK:
                        blocks.append(bytes(tail))
                        tail.clear()
                        limit.reschedule(deadline + size / _SLOWEST_UPLOAD)
        except TimeoutError:
            raise HttpError(408, f"The body did not arrive within {STALL_SECONDS:g} seconds.") from None
        except HttpError:
            raise
        except Exception as error:  # each transport has its own errors for a lost connection
            raise RequestError(f"The body could not be read: {error}") from None
        data = await asyncio.to_thread(b"".join, [*blocks, bytes(tail)]) if blocks else bytes(tail)
        blocks.clear()
        self.had_body = bool(data)
        encoding = self.headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate", ""):
            raise HttpError(415, "Content-Encoding must be gzip or deflate.", code="unsupported_encoding")
        if encoding not in ("gzip", "deflate"):
            return data
        self.hold(most := min(MAX_BODY_BYTES, max(MAX_TEXT_BYTES, _MOST_INFLATION * len(data))))
        self.hold(len(inflated := await asyncio.to_thread(_inflate, data, most)))
        return inflated


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise too_large(f"The body is larger than {MAX_BODY_BYTES // 2**20} MiB.")


def _inflate(data: bytes, most: int) -> bytes:
    try:
        inflated = zlib.decompressobj(32 + zlib.MAX_WBITS).decompress(data, most + 1)  # either header
    except zlib.error as error:
        raise RequestError(f"The body could not be read: {error}") from None
    _check_size(len(inflated))
    if len(inflated) > most:
        raise text_too_large()
    return inflated


@dataclass
class Response:
    body: bytes | AsyncIterator[bytes]
    content_type: str = "application/json"
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)

    @classmethod
    def json(cls, body: Json) -> "Response":
        writes = writes_of(json_parts(body))
        if len(writes) == 1:
            return cls(writes[0])
        return cls(in_turn(writes), headers={"Content-Length": str(sum(map(len, writes)))})


async def in_turn(writes: list[bytes]) -> AsyncIterator[bytes]:
    """Yields these writes, and lets other requests run between them even if the client reads as fast as they come."""
    for position, data in enumerate(filter(None, writes)):
        if position:
            await asyncio.sleep(0)
        yield data


# A route puts whatever it holds on the stack, which is closed once the response has been sent or the client has left.
Route = Callable[[Incoming, contextlib.AsyncExitStack], Awaitable[Response]]


class Gate:
    def __init__(self, settings: Settings, route: Route, observe: Callable[[str, str, int, float], None]) -> None:
        """`observe` gets each request's method, path, status and seconds."""
        self._settings = settings
        self._route, self._observe, self._log = route, observe, AccessLog()
        self._keys = [_digest(key) for key in settings.api_keys]
        self._admitted, self._bodies = 0, BodyMemory()
        self.idle = asyncio.Event()
        self.idle.set()

    @contextlib.asynccontextmanager
    async def respond(self, request: Incoming) -> AsyncIterator[Response]:
        """Gives the block the response to send. Leaving it, by cancellation too, frees all that the request held."""
        cross_origin, arrived = self._cross_origin(request), time.monotonic()
        status = 499  # what proxies log for a client that left before its answer
        root, path = self._settings.root_path, request.path
        request.path = path.removeprefix(root) if path.startswith(f"{root}/") else path
        try:
            async with contextlib.AsyncExitStack() as held:
                request.hold = partial(self._bodies.hold, object())
                held.callback(request.hold, 0)
                try:
                    if request.method == "OPTIONS" and cross_origin:  # browsers send no key with a preflight
                        response = Response(b"", "text/plain", 204)
                    elif root and path == root:  # the page's own URLs are relative, and need the slash
                        response = Response(b"", "text/plain", 307, {"Location": quote(f"{root}/")})
                    else:
                        self._check_site(request, allowed_origin=bool(cross_origin))
                        self._check_key(request)
                        response = await self._route(request, held)
                except Exception as error:
                    failure = HttpError.of(error)
                    body, request.outcome = to_json(dialect_of(request.path).error_body(failure)), failure.summary
                    response = Response(body, status=failure.status, headers=failure.headers)
                status = response.status
                # OpenAI's clients read the first of these, and Anthropic's the second.
                response.headers |= cross_origin | {"X-Request-Id": request.id, "Request-Id": request.id}
                yield response
        finally:
            self._observe(request.method, request.path, status, seconds := time.monotonic() - arrived)
            if request.outcome is not None:
                line = f"{request.id} {request.method} {quote(request.path[:100], errors='replace')} {status}"
                line += f" in {seconds:.2f} s{request.outcome and f': {request.outcome}'}"
                self._log.write(line, status, request.had_body)

    @contextlib.contextmanager
    def places(self, count: int) -> Iterator[None]:
        """Counts this many requests as running or waiting during the block, or refuses them with a 429."""
        limit = self._settings.max_concurrent_requests
        if self._admitted + count > limit:
            raise HttpError(429, f"The server is at its limit of {limit} requests.", code="rate_limit_exceeded")
        self._admitted += count
        self.idle.clear()
        try:
            yield
        finally:
            self._admitted -= count
            if not self._admitted:
                self.idle.set()

    def _check_site(self, request: Incoming, allowed_origin: bool) -> None:
        """Keeps other sites' pages from using the server through a browser: by DNS rebinding, or by a form's POST."""
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        name, patterns = _AROUND_HOST.sub("", host), self._settings.allowed_hosts
        if patterns:
            known = is_loopback(name) or any(fnmatch.fnmatch(name, pattern.lower()) for pattern in patterns)
        else:  # the server cannot know its public names, so it refuses only what a rebound page could gain from
            reads_private = request.method in ("GET", "HEAD") and request.path not in _OPEN_PATHS
            reads_private &= not request.path.startswith("/v1/models")  # /metrics names the model too
            maybe_a_page = origin is not None or reads_private  # a browser sends Origin with every other method
            known = bool(self._keys) or allowed_origin or is_private_name(name) or not maybe_a_page
        if host and not known:
            raise HttpError(403, f"The Host {name[:100]!a} is not in --allowed-hosts.", code="host_not_allowed")
        if self._keys or origin is None or allowed_origin or request.method in ("GET", "HEAD"):
            return
        # Only the browser can set Sec-Fetch-Site, which stays true where a proxy has rewritten Host.
        if origin.lower().partition("://")[2] != host and request.headers.get("sec-fetch-site") != "same-origin":
            raise HttpError(403, f"The Origin {origin[:100]!a} is not in --allowed-origins.", code="origin_not_allowed")

    def _check_key(self, request: Incoming) -> None:
        if self._keys and request.path not in _OPEN_PATHS:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            keys = key if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
            matched = [
                known for key in keys for known in self._keys if hmac.compare_digest(_digest(key.strip()), known)
            ]
            if not matched:
                raise HttpError(401, "The API key is missing or wrong.", code="invalid_api_key")
            request.key_id = matched[0].hex()

    def _cross_origin(self, request: Incoming) -> dict[str, str]:
        origin, allowed = request.headers.get("origin"), self._settings.allowed_origins
        if origin is None or not (origin in allowed or "*" in allowed):
            return {}
        headers = {"Access-Control-Allow-Origin": origin, "Vary": "Origin"}
        if asked := request.headers.get("access-control-request-headers"):
            headers["Access-Control-Allow-Headers"] = asked
        return headers


def _digest(key: str) -> bytes:
    """A key's SHA-256. Comparing digests keeps even a key's length from showing in the time taken."""
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()
