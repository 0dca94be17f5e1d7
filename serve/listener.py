"""Serves a `Service` on a socket, through aiohttp."""

import asyncio
import concurrent.futures
import contextlib
import logging
import resource
import socket
import ssl
import threading
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING

from aiohttp import web
from aiohttp.http import HttpProcessingError

from serve.api.errors import HttpError
from serve.gate import STALL_SECONDS, Incoming, Response
from serve.process import MAX_OPEN_FILES
from serve.service import Service
from serve.settings import Settings
from serve.tls import accept_forever

if TYPE_CHECKING:
    from jgdn.engine.engine import Engine

_BACKLOG = 2048
_ACCEPTS = 16  # connections accepted in one turn of the event loop, before any can be closed to make room


def _is_servers_fault(record: logging.LogRecord) -> bool:
    """aiohttp answers malformed HTTP with a 400, and would also log a traceback that quotes it."""
    error = record.exc_info and record.exc_info[1]
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


_log = logging.getLogger("jgdn.serve.http")
_log.addFilter(_is_servers_fault)


def bind(host: str, port: int) -> socket.socket:
    """A listening socket. It holds the port, and connections wait in its queue until it is served."""
    family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    both_families = host == "::" and socket.has_dualstack_ipv6()
    return socket.create_server(address, family=family, backlog=_BACKLOG, dualstack_ipv6=both_families)


def url_of(listener: socket.socket, secure: bool = False) -> str:
    host, port = listener.getsockname()[:2]
    return f"{'https' if secure else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


@contextlib.asynccontextmanager
async def listening(
    engine: "Engine", settings: Settings, listener: socket.socket, tls: ssl.SSLContext | None = None
) -> AsyncIterator[None]:
    """Serves during the block, and drains after it. The port stays open while draining, so that /health can say so."""
    service = Service(engine, settings)
    runner = web.ServerRunner(server := _Server(service), shutdown_timeout=1.0)
    await runner.setup()
    accepting = tls and asyncio.create_task(accept_forever(listener, server, tls, server.limit // 2))
    try:
        if not accepting:
            await web.SockSite(runner, listener, backlog=_ACCEPTS).start()
            listener.listen(_BACKLOG)  # asyncio takes one number for both
        yield
    finally:
        with contextlib.suppress(asyncio.CancelledError):  # a second signal cuts the wait short
            await service.drain()
        if accepting:
            accepting.cancel()
        await runner.cleanup()


@contextlib.contextmanager
def in_background(engine: "Engine", settings: Settings, host: str, port: int) -> Iterator[str]:
    ready: concurrent.futures.Future[None] = concurrent.futures.Future()
    stop: concurrent.futures.Future[None] = concurrent.futures.Future()

    async def run(listener: socket.socket) -> None:
        try:
            async with listening(engine, settings.bound_to(host, listener.getsockname()[0]), listener):
                ready.set_result(None)
                await asyncio.wrap_future(stop)
        except Exception as error:
            if ready.done():
                raise
            ready.set_exception(error)

    with bind(host, port) as listener:
        thread = threading.Thread(target=asyncio.run, args=(run(listener),), name="jgdn-http", daemon=True)
        thread.start()
        try:
            ready.result()
            yield url_of(listener)
        finally:
            stop.set_result(None)
            thread.join()


class _Server(web.Server):
    """An HTTP server whose connections take at most half of the open files that the process may have.

    A connection is idle until a whole request has arrived on it. At the limit, the longest idle one is closed for each
    new one, and a tenth of the limit is never given to requests, so that /health can always connect.
    """

    def __init__(self, service: Service) -> None:
        # Cancellation lets a queued request notice that its client has left. The gate inflates bodies, within a limit.
        super().__init__(self._handle, handler_cancellation=True, auto_decompress=False, access_log=None, logger=_log)
        self._gate, self.limit = service.gate, min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], MAX_OPEN_FILES) // 2
        self._idle: dict[web.RequestHandler, asyncio.Transport] = {}  # the longest idle first
        self._busy: set[web.RequestHandler] = set()

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        if self._idle and len(self._idle) + len(self._busy) >= self.limit:
            self._idle.pop(next(iter(self._idle))).abort()
        self._idle[handler] = transport

    def connection_lost(self, handler: web.RequestHandler, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self._idle.pop(handler, None)

    async def _body(self, request: web.BaseRequest) -> AsyncIterator[bytes]:
        if request.headers.get("expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        async for chunk in request.content.iter_any():
            yield chunk
        if len(self._busy) >= 0.9 * self.limit:
            raise HttpError(429, "The server is at its limit of open files.", code="rate_limit_exceeded")
        self._idle.pop(request.protocol, None)
        self._busy.add(request.protocol)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        incoming = Incoming(request.method, request.path, request.headers, self._body(request), request.query)
        try:
            async with self._gate.respond(incoming) as response:
                return await _send(request, response)
        finally:
            self._busy.discard(request.protocol)
            self._idle.pop(request.protocol, None)
            if request.transport:
                self._idle[request.protocol] = request.transport


async def _send(request: web.BaseRequest, response: Response) -> web.StreamResponse:
    headers = response.headers | {"Content-Type": response.content_type}
    if isinstance(response.body, bytes):
        return web.Response(body=response.body, status=response.status, headers=headers)
    outgoing = web.StreamResponse(status=response.status, headers=headers)
    try:
        await outgoing.prepare(request)
        async for chunk in response.body:
            async with asyncio.timeout(STALL_SECONDS):
                await outgoing.write(chunk)
    except (TimeoutError, ConnectionError):  # the client has stopped reading, or left
        if request.transport:
            request.transport.abort()
    return outgoing
