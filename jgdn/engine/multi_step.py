"""How many steps to take in one call to the device.

Each call costs the host a few milliseconds, which is more than a small model's step takes. But two calls are in flight
at a time, and a new request or a cancellation waits for both.
"""

from jgdn.common.table import Bucket

ADDED_WAIT = 0.020  # seconds, at most, for both together


class StepCounter:
    def __init__(self, most: int, *, fixed: bool = False) -> None:
        self._most, self._fixed = most, fixed
        self._seconds: dict[Bucket, float] = {}  # a step's, as last seen
        self._last: tuple[Bucket | None, float] = None, 0.0

    def steps(self, bucket: Bucket) -> int:
        if self._fixed:
            return self._most
        return min(self._most, 1 + int(ADDED_WAIT / 2 / self._seconds.get(bucket, ADDED_WAIT)))

    def read(self, bucket: Bucket, steps: int, now: float) -> None:
        """A call's results have arrived. Only one that followed its like shows how long it took."""
        if self._last[0] == bucket:
            seconds = max(now - self._last[1], 1e-6) / steps
            # Slower is believed at once. Faster is believed by halves, since a late read makes the next look short.
            self._seconds[bucket] = max(seconds, (seconds + self._seconds.get(bucket, seconds)) / 2)
        self._last = bucket, now
