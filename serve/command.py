"""The server's command, from binding its port to its exit: with one engine in this process, or with Ray replicas."""

import asyncio
import contextlib
import importlib.util
import logging
import signal
import socket
import ssl
import threading
from typing import TYPE_CHECKING, NoReturn

from jgdn.engine.command import SIGNALS, leave
from serve import process
from serve.flags import Launch
from serve.listener import bind, listening, url_of
from serve.settings import Settings, is_loopback

if TYPE_CHECKING:
    from jgdn.engine.engine import Engine

log = logging.getLogger("jgdn.serve")

_DRAINING = "Shutting down: open requests have %g seconds to finish"


def serve(launch: Launch, on_interrupt: contextlib.ExitStack) -> None:
    process.set_up(launch.settings.log_level, launch.environment, launch.notes)
    try:
        listener = bind(launch.host, launch.port)  # first, since loading a model can take minutes
    except OSError as error:
        leave(f"Cannot listen on {launch.host}:{launch.port}: {error}")
    address = listener.getsockname()[0]
    settings = launch.settings.bound_to(launch.host, address)
    if not settings.api_keys and not is_loopback(address):
        log.warning("Anyone who can reach %s can use this server. Consider --api-key.", launch.host)
    try:
        if launch.replicas:
            return _serve_replicas(launch, settings, listener, on_interrupt)
        from jgdn.engine.engine import Engine

        engine = Engine(launch.model, **launch.options)
    except (ValueError, OSError, RuntimeError) as error:  # an EngineError is one, and so are Ray's
        leave(f"Cannot serve {launch.model}: {error}")
    process.tune_interpreter()
    asyncio.run(_serve_engine(engine, settings, listener, launch.tls))


async def _serve_engine(
    engine: "Engine", settings: Settings, listener: socket.socket, tls: ssl.SSLContext | None
) -> NoReturn:
    loop, task, stop = asyncio.get_running_loop(), asyncio.current_task(), asyncio.Event()

    def on_signal() -> None:
        if stop.is_set() and task:
            task.cancel()
        stop.set()

    for number in SIGNALS:
        loop.add_signal_handler(number, on_signal)
    with contextlib.suppress(asyncio.CancelledError):
        async with listening(engine, settings, listener, tls):
            log.info("Serving %s at %s", settings.model_names[0], url_of(listener, secure=tls is not None))
            await stop.wait()
            log.info(_DRAINING, settings.shutdown_timeout)
    leave(f"The engine had failed: {engine.error}" if engine.error else None)  # not closed: its thread may be stuck


def _serve_replicas(
    launch: Launch, settings: Settings, listener: socket.socket, on_interrupt: contextlib.ExitStack
) -> None:
    if importlib.util.find_spec("ray") is None:
        leave("Replicas need Ray Serve, which the `ray` extra installs: pip install '.[ray]'")
    from serve.ray import cluster

    url, stop = url_of(listener), threading.Event()
    on_interrupt.callback(cluster.kill_local)
    with cluster.connected(launch.ray_address):
        from serve.ray import application

        if launch.ray_address is not None:
            on_interrupt.callback(application.abandon)
        with application.running(launch, settings, listener):
            signal.set_wakeup_fd(-1)  # from now on a signal drains
            for number in SIGNALS:
                signal.signal(number, lambda *_: stop.set())
            log.info("Serving %d replicas of %s at %s", launch.replicas, settings.model_names[0], url)
            stop.wait()
            log.info(_DRAINING, settings.shutdown_timeout)
