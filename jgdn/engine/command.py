"""Helpers for the commands: the version, and exiting at once, since the compiler's threads cannot be interrupted.

These change the whole process, so they are for a command's `main` alone.
"""

import contextlib
import importlib.metadata
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from typing import NoReturn

SIGNALS = (signal.SIGINT, signal.SIGTERM)


def version() -> str:
    try:
        return importlib.metadata.version("jgdn")
    except importlib.metadata.PackageNotFoundError:  # run from a clone that has not been installed
        return "unknown"


def leave(message: str | None = None, status: int = 1) -> NoReturn:
    """Exits without waiting for any thread: with this message and status, or with status 0 if there is no message."""
    with contextlib.suppress(OSError):  # nobody reads the output any more
        sys.stdout.flush()
    with contextlib.suppress(OSError):
        os.write(2, f"{message}\n".encode(errors="backslashreplace") if message else b"")
    os._exit(status if message else 0)


@contextlib.contextmanager
def interruptible(message: str) -> Iterator[contextlib.ExitStack]:
    """During the block, Ctrl-C or SIGTERM ends the process with this line, whatever the main thread is waiting for.

    The block gets an `ExitStack`, whose callbacks run before that exit.
    """
    on_interrupt = contextlib.ExitStack()
    ours, signalled = socket.socketpair()
    signalled.setblocking(False)

    def watch() -> None:
        while received := ours.recv(1):
            if received[0] in SIGNALS:
                try:
                    on_interrupt.close()
                finally:
                    leave(message, 128 + received[0])

    watcher = threading.Thread(target=watch, name="jgdn-signals", daemon=True)
    watcher.start()
    descriptor = signal.set_wakeup_fd(signalled.fileno())  # Python's own handlers wait for the main thread
    handlers = {number: signal.signal(number, lambda *_: None) for number in SIGNALS}
    try:
        yield on_interrupt
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(descriptor)
        signalled.shutdown(socket.SHUT_WR)
        watcher.join()
        signalled.close()
        ours.close()
