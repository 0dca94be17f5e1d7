"""Progress of long work: a bar on a terminal or in a notebook, and an occasional line in the log elsewhere."""

import logging
import sys
from types import SimpleNamespace
from typing import Any

from tqdm.auto import tqdm

log = logging.getLogger("jgdn")

LOG_SECONDS = 10.0
_LINE = "{desc}: {percentage:.0f}%, {n_fmt} of {total_fmt}, {rate_fmt}, {remaining} to go"


def progress_bar(label: str, total: int, unit: str, **options: Any) -> tqdm:
    """A `tqdm` with these options. It appears only if the work is slow."""
    options |= {"desc": label, "total": total, "unit": unit}
    if (sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules:
        return tqdm(delay=1, **options)
    lines = SimpleNamespace(write=_log_line)
    return tqdm(file=lines, bar_format=_LINE, delay=LOG_SECONDS, mininterval=LOG_SECONDS, miniters=1, **options)


def _log_line(text: str) -> None:
    if line := text.strip():
        log.info(line)
