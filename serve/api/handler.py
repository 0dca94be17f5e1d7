"""`ApiHandler`: one HTTP request in some dialect, as requests for the engine and a writer of the response."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

from jgdn.engine.results import Update, Usage, reply_events
from jgdn.text.builder import GenerationRequest
from jgdn.text.events import Event
from serve.api.errors import HttpError
from serve.api.protocol import DONE, KEEP_ALIVE, Json, frame, openai_error


class ApiHandler(ABC):
    """A stream is `opening`, `events` for each update, and `closing`. A whole response adds up the same events."""

    named_events = False  # each has an `event:` line
    error_body = staticmethod(openai_error)

    def __init__(self, requests: Sequence[GenerationRequest], stream: bool) -> None:
        self.requests, self.stream = requests, stream  # one request for each choice
        self.warnings = requests[0].warnings if requests else ()
        self._parsers = [request.new_parser() for request in requests if request.new_parser]
        # As of each request's last update.
        self.usages = [Usage(len(request.prompt)) for request in requests]
        self.finish_reasons: list[str | None] = [None] * len(requests)

    def opening(self) -> Iterable[Json]:
        return ()

    def keep_alive(self) -> bytes:
        """What keeps a client or a proxy from giving up on a silent stream."""
        return KEEP_ALIVE

    def tokens_in(self, index: int, update: Update) -> int:
        """How many tokens the update's events will describe."""
        return len(update.tokens)

    def framed(self, index: int, update: Update) -> Iterable[bytes]:
        """The update's events as a stream sends them, in one part unless they are long."""
        return [self.frame(self.events(index, update))]

    def frame(self, events: Iterable[Json]) -> bytes:
        return frame(events, named=self.named_events)

    @classmethod
    def error_event(cls, error: HttpError) -> bytes:
        """The end of a stream that failed. It needs no handler, which is lost if its replica is."""
        return frame([cls.error_body(error)], named=cls.named_events) + (b"" if cls.named_events else DONE)

    def failure(self, error: HttpError) -> bytes:
        return self.error_event(error)

    @abstractmethod
    def events(self, index: int, update: Update) -> Iterable[Json]:
        """The events for an update of `requests[index]`."""

    @abstractmethod
    def closing(self) -> bytes: ...

    @abstractmethod
    def whole(self) -> Json: ...


class PartsHandler(ApiHandler):
    """Base of Messages and Responses: one reply as a list of parts, each opened, written and closed by named events."""

    named_events = True

    def __init__(self, requests: Sequence[GenerationRequest], stream: bool) -> None:
        super().__init__(requests, stream)
        self._pieces: list[str] = []  # of the open part

    def events(self, index: int, update: Update) -> Iterator[Json]:
        for token in update.tokens:
            for event in reply_events(self._parsers[index], token, update):
                yield from self._translate(event, update)

    def _take(self) -> str:
        text, self._pieces = "".join(self._pieces), []
        return text

    @abstractmethod
    def _translate(self, event: Event, update: Update) -> Iterator[Json]: ...
