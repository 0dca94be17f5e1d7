"""A process whose one job is to serve, from claiming its port to its exit. Only here is the interpreter tuned."""

import asyncio
import contextlib
import gc
import importlib.util
import ipaddress
import logging
import os
import signal
import socket
import sys
import threading
from typing import TYPE_CHECKING, NoReturn

from jgdn.engine.command import SIGNALS, leave
from jgdn.engine.options import MOST_REQUESTS
from jgdn.errors import EngineError
from serve.flags import Launch
from serve.listener import bind, listening, url_of
from serve.settings import Settings

if TYPE_CHECKING:
    from jgdn.engine.engine import Engine

log = logging.getLogger("jgdn.serve")


def configure_logging() -> None:
    logger = logging.getLogger("jgdn")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
        logger.addHandler(handler)
        logger.propagate = False
    logger.setLevel(logging.INFO)


def tune_interpreter() -> None:
    """For a process whose engine is ready."""
    sys.setswitchinterval(0.0005)  # the engine's thread waits this long for a busy thread's GIL, several times a step
    gc.freeze()  # or a full collection walks all that compiling left, and stalls every stream


def serve_alone(launch: Launch) -> None:
    listener = _begin(launch)  # first, since loading a model can take minutes

    from jgdn.engine.engine import Engine

    try:
        engine = Engine(launch.model, **launch.options)
    except (ValueError, OSError, EngineError) as error:
        leave(f"Cannot serve {launch.model}: {error}")
    tune_interpreter()
    asyncio.run(_serve_until_signalled(engine, launch.settings, listener))


async def _serve_until_signalled(engine: "Engine", settings: Settings, listener: socket.socket) -> NoReturn:
    loop, task, stop = asyncio.get_running_loop(), asyncio.current_task(), asyncio.Event()

    def on_signal() -> None:
        if stop.is_set() and task:
            task.cancel()
        stop.set()

    for number in SIGNALS:
        loop.add_signal_handler(number, on_signal)
    with contextlib.suppress(asyncio.CancelledError):
        async with listening(engine, settings, listener):
            log.info("Serving %s at %s", settings.model_names[0], url_of(listener))
            await stop.wait()
            _log_shutdown(settings)
    leave(f"The engine had failed: {engine.error}" if engine.error else None)  # not closed: its thread may be stuck


def serve_replicas(launch: Launch, on_interrupt: contextlib.ExitStack) -> None:
    if importlib.util.find_spec("ray") is None:
        leave("Replicas need Ray Serve, which the `ray` extra installs: pip install '.[ray]'")
    listener, settings, replicas = _begin(launch), launch.settings, launch.replicas
    url, port = url_of(listener), listener.getsockname()[1]

    from serve.ray import cluster

    on_interrupt.callback(cluster.kill_local)
    with cluster.connected(replicas.ray_address) as available:
        from serve.deployments import Front, Replica
        from serve.ray import application

        gpus = replicas.gpus_each
        if gpus is None:
            gpus = launch.options["tensor_parallel_size"] if available else 0
        if replicas.ray_address is None and gpus * replicas.count > available:  # a cluster may grow to fit
            sys.exit(f"{replicas.count} replicas need {gpus * replicas.count:g} GPUs. There are {available:g}.")
        sizes = application.Sizes(
            replicas.count,
            gpus,
            launch.options["max_num_seqs"] or MOST_REQUESTS,
            settings.max_concurrent_requests,
            settings.shutdown_timeout,
        )
        app = application.build(Front, (settings,), Replica, (launch.model, launch.options, settings), sizes)
        listener.close()  # Ray's proxy takes the port over, before any replica loads its model
        if replicas.ray_address is not None:
            on_interrupt.callback(application.abandon)
        try:
            with application.running(app, launch.host, port):
                stop = threading.Event()
                signal.set_wakeup_fd(-1)  # from now on a signal drains
                for number in SIGNALS:
                    signal.signal(number, lambda *_: stop.set())
                log.info("Serving %d replicas of %s at %s", replicas.count, settings.model_names[0], url)
                stop.wait()
                _log_shutdown(settings)
        except RuntimeError as error:
            sys.exit(f"Cannot serve {launch.model}: {error}")


def _begin(launch: Launch) -> socket.socket:
    configure_logging()
    os.environ.update(launch.environment)
    for note in launch.notes:
        log.info(note)
    try:
        listener = bind(launch.host, launch.port)
    except OSError as error:
        leave(f"Cannot listen on {launch.host}:{launch.port}: {error}")
    if not launch.settings.api_keys and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        log.warning("Anyone who can reach %s can use this server. Consider --api-key.", launch.host)
    return listener


def _log_shutdown(settings: Settings) -> None:
    log.info("Shutting down: open requests have %g seconds to finish", settings.shutdown_timeout)
