"""Writing a folder whole or not at all."""

import contextlib
import os
import secrets
import shutil
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

from jgdn.checkpoint.errors import CheckpointError

_FATAL_SIGNALS = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")


def new_folder(destination: str | os.PathLike[str]) -> Path:
    """The path of a folder that is to be written. Refuses one that exists."""
    target = Path(os.path.expanduser(destination))
    if os.path.lexists(target):
        raise CheckpointError(f"{target} exists already, and is not overwritten. Remove it or choose another name.")
    return target


def require_space(target: Path, needed: int) -> None:
    """Makes the folders above `target`, and refuses a disk with fewer bytes free than it needs."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if needed > (free := shutil.disk_usage(target.parent).free):
        raise CheckpointError(f"{target} needs {needed / 1e9:.1f} GB, and its disk has {free / 1e9:.1f} GB free")


@contextlib.contextmanager
def staging_folder(target: Path) -> Iterator[tuple[Path, list[int]]]:
    """A hidden folder beside `target`, which becomes `target` if the block finishes and is otherwise removed.

    A signal that would end the process is held back until then, so that no thread is writing while the folder is
    removed. The block is given the list of those received, and should stop soon once it has any.
    """
    staging = target.absolute().with_name(f".{target.name}.partial-{secrets.token_hex(4)}")
    received: list[int] = []
    previous = {}
    for number in (signal.Signals[name] for name in _FATAL_SIGNALS):
        is_fatal = signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler)  # not so under nohup
        if is_fatal and threading.current_thread() is threading.main_thread():
            previous[number] = signal.signal(number, lambda number, _: received.append(number))
    try:
        staging.mkdir()
        yield staging, received
        if not received:
            staging.rename(target)  # fails if something has been put there since
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        for number, handler in previous.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])
