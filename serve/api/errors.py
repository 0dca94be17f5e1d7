"""A failure with its HTTP status. Each dialect writes it in its own way."""

import logging

from jgdn.errors import EngineError, RequestError

log = logging.getLogger("jgdn.serve")


class HttpError(Exception):
    """An error with its HTTP status. A RequestError is always a 400."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @classmethod
    def of(cls, error: BaseException) -> "HttpError":
        if isinstance(error, HttpError):
            return error
        if isinstance(error, RequestError):
            return cls(400, str(error), error.param, error.code)
        if isinstance(error, EngineError):
            return cls(503, str(error), code="engine_unavailable")
        log.error("A request failed", exc_info=error)
        return cls(500, f"The server failed with {type(error).__name__}. Its log has the details.")

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"WWW-Authenticate": "Bearer"}
        return {"Retry-After": "1"} if self.status in (429, 503) else {}

    @property
    def summary(self) -> str:
        """For the log, so without the message, which may quote the prompt."""
        return " ".join(filter(None, (self.code or "error", self.param and f"in {self.param}")))


def too_large(message: str, param: str | None = None) -> HttpError:
    return HttpError(413, message, param, "request_too_large")
