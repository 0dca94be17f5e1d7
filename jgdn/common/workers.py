"""Python processes that take work which would hold the GIL.

`multiprocessing` would run the user's main module again in each, and cannot be used from a daemon. These import only
what a task needs, see no GPU and no Ctrl-C, and end with their pipe, however this process ends.
"""

import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

_SERVE = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as workers; workers.serve()"


class Workers:
    def __init__(self, most: int) -> None:
        self.most = most
        self._room = threading.Semaphore(most)
        self._idle: list[subprocess.Popen[bytes]] = []

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """For any thread. The function, its arguments and its result are pickled."""
        task = pickle.dumps((function, arguments))
        with self._room:
            worker = self._take_idle() or _start()
            assert worker.stdin and worker.stdout
            try:
                worker.stdin.write(task)
                worker.stdin.flush()
                result, error = pickle.load(worker.stdout)
            except (OSError, EOFError):
                raise RuntimeError(f"a worker process ended with status {worker.wait()}") from None
            self._idle.append(worker)
        if error:
            raise RuntimeError(error)
        return result

    def dismiss(self) -> None:
        """Ends those that are idle. A later call starts new ones."""
        while worker := self._take_idle():
            worker.kill()
            worker.communicate()

    def _take_idle(self) -> subprocess.Popen[bytes] | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None


def _start() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-c", _SERVE, *sys.path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        start_new_session=True,
    )


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a task prints must not land among them
    try:
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            try:
                answer = pickle.dumps((function(*arguments), None))
            except Exception:
                answer = pickle.dumps((None, traceback.format_exc()))
            answers.write(answer)
            answers.flush()
    except (EOFError, BrokenPipeError):
        os._exit(0)
