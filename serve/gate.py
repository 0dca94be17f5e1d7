"""What stands before every route, apart from any HTTP library: the key, web origins, and limits on bodies and load."""

import asyncio
import contextlib
import hashlib
import hmac
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field

from jgdn.errors import RequestError
from serve.api.protocol import MAX_BODY_BYTES, Json, to_json
from serve.errors import HttpError
from serve.settings import Settings

STALL_SECONDS = 60.0  # for a client to send its body, or to make room for one write
_OPEN_PATHS = ("/", "/health", "/metrics")


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    headers: Mapping[str, str]  # looked up by lower-case names
    body: AsyncIterable[bytes]  # read only after the key has been checked

    async def read(self) -> bytes:
        too_large = HttpError(413, f"The body is larger than {MAX_BODY_BYTES // 2**20} MiB.", code="request_too_large")
        declared = self.headers.get("content-length", "")
        if declared.isdecimal() and int(declared) > MAX_BODY_BYTES:
            raise too_large
        data = bytearray()
        try:
            async with asyncio.timeout(STALL_SECONDS):
                async for chunk in self.body:
                    data += chunk
                    if len(data) > MAX_BODY_BYTES:
                        break
        except TimeoutError:
            raise HttpError(408, f"The body did not arrive within {STALL_SECONDS:g} seconds.") from None
        except Exception as error:  # each transport has its own errors for a broken encoding or a lost connection
            raise RequestError(f"The body could not be read: {error}") from None
        if len(data) > MAX_BODY_BYTES:
            raise too_large
        return bytes(data)


@dataclass
class Response:
    body: bytes | AsyncIterator[bytes]
    content_type: str = "application/json"
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)

    @classmethod
    def json(cls, body: Json) -> "Response":
        return cls(to_json(body).encode())


# A route puts whatever it holds on the stack, which is closed once the response has been sent or the client has left.
Route = Callable[[Request, contextlib.AsyncExitStack], Awaitable[Response]]


class Gate:
    def __init__(self, settings: Settings, route: Route) -> None:
        self._settings = settings
        self._route = route
        self._keys = [_digest(key) for key in settings.api_keys]
        self._admitted = 0
        self.idle = asyncio.Event()
        self.idle.set()

    @contextlib.asynccontextmanager
    async def respond(self, request: Request) -> AsyncIterator[Response]:
        """Send the response inside this block. Leaving it, by cancellation too, frees all that the request held."""
        cross_origin = self._cross_origin(request)
        async with contextlib.AsyncExitStack() as held:
            try:
                if request.method == "OPTIONS" and cross_origin:  # browsers send no key with a preflight
                    response = Response(b"", "text/plain", 204)
                else:
                    self._check_key(request)
                    response = await self._route(request, held)
            except Exception as error:
                failure = HttpError.of(error)
                response = Response(to_json(failure.body).encode(), status=failure.status, headers=failure.headers)
            response.headers |= cross_origin
            yield response

    @contextlib.contextmanager
    def places(self, count: int) -> Iterator[None]:
        """Hold places among the requests that are running or waiting."""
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

    def _check_key(self, request: Request) -> None:
        if self._keys and request.path not in _OPEN_PATHS:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            given = _digest(key.strip())
            if not sum(hmac.compare_digest(given, known) for known in self._keys) or scheme.lower() != "bearer":
                raise HttpError(401, "The API key is missing or wrong.", code="invalid_api_key")

    def _cross_origin(self, request: Request) -> dict[str, str]:
        origin, allowed = request.headers.get("origin"), self._settings.allowed_origins
        if origin is None or not (origin in allowed or "*" in allowed):
            return {}
        headers = {"Access-Control-Allow-Origin": origin, "Vary": "Origin"}
        if asked := request.headers.get("access-control-request-headers"):
            headers["Access-Control-Allow-Headers"] = asked
        return headers


def _digest(key: str) -> bytes:
    """Digests are compared, and not keys, so that not even a key's length shows in the time taken."""
    return hashlib.sha256(key.encode(errors="backslashreplace")).digest()
