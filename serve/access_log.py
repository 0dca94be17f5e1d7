"""The log's line for each request."""

import asyncio
import logging
from collections import Counter

log = logging.getLogger("jgdn.serve.access")

BODILESS_LINES = 10  # for each status, in each window
WINDOW_SECONDS = 60.0


class AccessLog:
    """Logs requests. Those with no body cost a client nothing, so beyond a few they are counted in one line."""

    def __init__(self) -> None:
        self._bodiless: Counter[int] = Counter()  # by status, in its current window

    def write(self, line: str, status: int, had_body: bool) -> None:
        if not had_body:
            if not self._bodiless[status]:
                asyncio.get_running_loop().call_later(WINDOW_SECONDS, self._end_window, status)
            self._bodiless[status] += 1
        if had_body or self._bodiless[status] <= BODILESS_LINES:
            log.log(logging.WARNING if status >= 500 else logging.INFO, line)

    def _end_window(self, status: int) -> None:
        if (more := self._bodiless.pop(status) - BODILESS_LINES) > 0:
            log.info("%d more requests with no body had status %d in the last %g s", more, status, WINDOW_SECONDS)
