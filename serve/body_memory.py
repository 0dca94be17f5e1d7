"""Bounds the memory that all requests' bodies take together, from their first byte until they have been read."""

from serve.api.errors import HttpError

MAX_BYTES = 2**30
FREE_BYTES = 2**20  # of each body, so that large ones never keep an ordinary request out


class BodyMemory:
    """Only the event loop touches it."""

    def __init__(self) -> None:
        self._held: dict[int, int] = {}  # by the holder's identity
        self._total = 0

    def hold(self, holder: object, size: int) -> None:
        """Says how large the holder's body now is, which is 0 once it has been let go. Too much is a 429."""
        growth = (size := max(0, size - FREE_BYTES)) - self._held.get(id(holder), 0)
        if growth > 0 and self._total + growth > MAX_BYTES:
            raise HttpError(429, "The server holds as many large bodies as it can.", code="rate_limit_exceeded")
        self._total += growth
        self._held[id(holder)] = size
        if not size:
            del self._held[id(holder)]
