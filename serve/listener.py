"""A `Service` on a socket, through aiohttp."""

import asyncio
import concurrent.futures
import contextlib
import socket
import threading
from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import TYPE_CHECKING

from aiohttp import web

from serve.gate import STALL_SECONDS, Incoming
from serve.service import Service
from serve.settings import Settings

if TYPE_CHECKING:
    from jgdn.engine.engine import Engine

_BACKLOG = 2048


def bind(host: str, port: int) -> socket.socket:
    """A socket that holds the port. Only one that listens does, so connections wait in its queue until it is served."""
    family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    both_families = host == "::" and socket.has_dualstack_ipv6()
    return socket.create_server(address, family=family, backlog=_BACKLOG, dualstack_ipv6=both_families)


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextlib.asynccontextmanager
async def listening(engine: "Engine", settings: Settings, listener: socket.socket) -> AsyncIterator[None]:
    """Serve during the block, and drain after it. The port stays open while draining, so that /health can say so."""
    service = Service(engine, settings)
    server = web.Server(
        partial(_handle, service),
        handler_cancellation=True,  # or a request that waits for a slot would not notice that its client has left
        auto_decompress=False,  # the gate does that, within a limit and after it has seen the key
        access_log=None,
    )
    runner = web.ServerRunner(server, shutdown_timeout=1.0)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        yield
    finally:
        with contextlib.suppress(asyncio.CancelledError):  # a second signal cuts the wait short
            await service.drain()
        await runner.cleanup()


@contextlib.contextmanager
def in_background(engine: "Engine", settings: Settings, host: str, port: int) -> Iterator[str]:
    ready: concurrent.futures.Future[None] = concurrent.futures.Future()
    stop: concurrent.futures.Future[None] = concurrent.futures.Future()

    async def run(listener: socket.socket) -> None:
        try:
            async with listening(engine, settings, listener):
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


async def _handle(service: Service, request: web.BaseRequest) -> web.StreamResponse:
    async def body() -> AsyncIterator[bytes]:
        if request.headers.get("expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        async for chunk in request.content.iter_any():
            yield chunk

    async with service.gate.respond(Incoming(request.method, request.path, request.headers, body())) as response:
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
