"""The two ways in which a request fails: it was wrong, or the engine was."""

FORKED = (
    "This process was forked after JAX had started, and JAX's threads do not survive a fork. "
    "Make the engine after forking, or start processes with multiprocessing's 'spawn' method."
)


class RequestError(ValueError):
    """A request that cannot be served. `param` names the field at fault and `code` is OpenAI's code, if it has one."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class EngineError(RuntimeError):
    """The engine failed or was closed, and serves nothing more."""
