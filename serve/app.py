"""The server: python -m serve.app [MODEL] [flags]."""

import asyncio
import concurrent.futures
import contextlib
import gc
import ipaddress
import logging
import signal
import socket
import sys
import threading
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from aiohttp import web

from jgdn.errors import EngineError
from serve.gate import STALL_SECONDS, Request
from serve.service import Service
from serve.settings import Settings, argument_parser

if TYPE_CHECKING:
    from jgdn.engine.engine import Engine

log = logging.getLogger("jgdn.serve")


def tune_interpreter() -> None:
    """For a process whose engine is ready."""
    sys.setswitchinterval(0.0005)  # the engine's thread waits this long for a busy thread's GIL, several times a step
    gc.freeze()  # or a full collection walks all that compiling left, and stalls every stream


async def _handle(service: Service, incoming: web.BaseRequest) -> web.StreamResponse:
    async def body() -> AsyncIterator[bytes]:
        if incoming.headers.get("expect", "").lower() == "100-continue" and incoming.transport:
            incoming.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        async for chunk in incoming.content.iter_any():
            yield chunk

    async with service.gate.respond(Request(incoming.method, incoming.path, incoming.headers, body())) as response:
        headers = response.headers | {"Content-Type": response.content_type}
        if isinstance(response.body, bytes):
            return web.Response(body=response.body, status=response.status, headers=headers)
        outgoing = web.StreamResponse(status=response.status, headers=headers)
        try:
            await outgoing.prepare(incoming)
            async for chunk in response.body:
                async with asyncio.timeout(STALL_SECONDS):
                    await outgoing.write(chunk)
        except (TimeoutError, ConnectionError):  # the client has stopped reading, or left
            if incoming.transport:
                incoming.transport.abort()
        return outgoing


@contextlib.asynccontextmanager
async def _listening(engine: "Engine", settings: Settings, listener: socket.socket) -> AsyncIterator[None]:
    """Serve during the block, and drain after it. The port stays open while draining, so that /health can say so."""
    tune_interpreter()
    service = Service(engine, settings)
    # Without handler_cancellation, a request that waits for a slot would not notice that its client has left.
    server = web.Server(partial(_handle, service), handler_cancellation=True, access_log=None)
    runner = web.ServerRunner(server, shutdown_timeout=1.0)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=2048).start()
        yield
    finally:
        with contextlib.suppress(asyncio.CancelledError):  # a second signal cuts the wait short
            await service.drain()
        await runner.cleanup()


def _bind(host: str, port: int) -> socket.socket:
    """A socket that holds the port, and refuses connections until the server listens on it."""
    family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    listener = socket.socket(family, kind, protocol)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError:
        listener.close()
        raise
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextlib.contextmanager
def serving(
    engine: "Engine", settings: Settings | None = None, *, host: str = "127.0.0.1", port: int = 0
) -> Iterator[str]:
    """Serve an engine from a background thread during the block, and give its URL. The engine is left open."""
    ready: concurrent.futures.Future[None] = concurrent.futures.Future()
    stop: concurrent.futures.Future[None] = concurrent.futures.Future()

    async def run(listener: socket.socket) -> None:
        try:
            async with _listening(engine, settings or Settings(), listener):
                ready.set_result(None)
                await asyncio.wrap_future(stop)
        except Exception as error:
            if ready.done():
                raise
            ready.set_exception(error)

    with _bind(host, port) as listener:
        thread = threading.Thread(target=asyncio.run, args=(run(listener),), name="jgdn-http", daemon=True)
        thread.start()
        try:
            ready.result()
            yield url_of(listener)
        finally:
            stop.set_result(None)
            thread.join()


async def _serve_until_signalled(engine: "Engine", settings: Settings, listener: socket.socket) -> None:
    loop, task, stop = asyncio.get_running_loop(), asyncio.current_task(), asyncio.Event()

    def on_signal() -> None:
        if stop.is_set() and task:
            task.cancel()
        stop.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, on_signal)
    async with _listening(engine, settings, listener):
        log.info("Serving %s at %s", settings.model_names[0], url_of(listener))
        await stop.wait()
        log.info("Shutting down: open requests have %g seconds to finish", settings.shutdown_timeout)


def claim_port(host: str, port: int, settings: Settings) -> socket.socket:
    try:
        listener = _bind(host, port)
    except OSError as error:
        sys.exit(f"Cannot listen on {host}:{port}: {error}")
    if not settings.api_keys and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        log.warning("Anyone who can reach %s can use this server. Consider --api-key.", host)
    return listener


def configure_logging() -> None:
    logger = logging.getLogger("jgdn")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
        logger.addHandler(handler)
        logger.propagate = False
    logger.setLevel(logging.INFO)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argument_parser("python -m serve.app", "Serve a model through OpenAI's API.")
    args = parser.parse_args(argv)
    settings = Settings.from_arguments(args)
    configure_logging()
    listener = claim_port(args.host, args.port, settings)  # first, since loading a model can take minutes

    from jgdn.engine.engine import Engine
    from jgdn.engine.options import from_arguments

    with listener:
        try:
            engine = Engine(args.model, **from_arguments(args))
        except (ValueError, OSError, EngineError) as error:
            sys.exit(f"Cannot serve {args.model}: {error}")
        with contextlib.closing(engine):
            asyncio.run(_serve_until_signalled(engine, settings, listener))
            if engine.error is not None:
                sys.exit(f"The engine had failed: {engine.error}")


if __name__ == "__main__":
    main()
