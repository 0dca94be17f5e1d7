"""Settings of the whole process, for one whose only job is to serve. `serving` applies none of them."""

import contextlib
import gc
import logging
import os
import resource
import sys
from collections.abc import Mapping, Sequence

MAX_OPEN_FILES = 2**16


def set_up(log_level: str, environment: Mapping[str, str], notes: Sequence[str]) -> None:
    """What a command does first."""
    configure_logging(log_level)
    raise_file_limit()
    os.environ.update(environment)
    for note in notes:
        logging.getLogger("jgdn.serve").info(note)


def configure_logging(level: str) -> None:
    """Gives each line a date and a level, those of other libraries' warnings too."""
    logger = logging.getLogger("jgdn")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        logger.addHandler(handler)
        logger.propagate = False
        logging.basicConfig(handlers=[handler])  # unless the root logger is in use, as in Ray's actors
        logging.captureWarnings(True)
    logger.setLevel(level.upper())


def raise_file_limit() -> None:
    """Raises the soft limit on open files, usually 1,024, towards the hard one. Each connection is an open file."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS may allow less than its hard limit says
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, MAX_OPEN_FILES)), hard))


def tune_interpreter() -> None:
    """Keeps the GIL and the garbage collector from stalling streams. Call it once the engine is ready."""
    sys.setswitchinterval(0.0005)  # the engine's thread waits this long for a busy thread's GIL, several times a step
    gc.freeze()  # or a full collection walks every object that compiling left
