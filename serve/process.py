"""Settings of the whole process, for one whose only job is to serve. `serving` applies none of them."""

import contextlib
import gc
import logging
import resource
import sys

MAX_OPEN_FILES = 2**16


def configure_logging() -> None:
    logger = logging.getLogger("jgdn")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
        logger.addHandler(handler)
        logger.propagate = False
    logger.setLevel(logging.INFO)


def raise_file_limit() -> None:
    """Raises the soft limit on open files, usually 1,024, towards the hard one. Each connection is an open file."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS may allow less than its hard limit says
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, MAX_OPEN_FILES)), hard))


def tune_interpreter() -> None:
    """Keeps the GIL and the garbage collector from stalling streams. Call it once the engine is ready."""
    sys.setswitchinterval(0.0005)  # the engine's thread waits this long for a busy thread's GIL, several times a step
    gc.freeze()  # or a full collection walks every object that compiling left
