"""What a dialect makes of an HTTP request: work for the engine, and the way to turn its updates into the answer."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from jgdn.engine.results import Update, Usage
from jgdn.schedule.images import NO_IMAGES, PromptImages
from jgdn.schedule.sampling_params import SamplingParams
from jgdn.text.lark import Format
from serve.api.errors import HttpError
from serve.api.protocol import Json


@dataclass(eq=False)
class Choice:
    """One reply to one prompt, which becomes one request to the engine."""

    prompt: np.ndarray
    params: SamplingParams
    images: PromptImages = NO_IMAGES
    usage: Usage = field(init=False)  # as of its last update
    finish_reason: str | None = None

    def __post_init__(self) -> None:
        self.usage = Usage(len(self.prompt), 0, 0, 0, 0, 0, 0.0)


class ApiHandler(ABC):
    """A stream is `opening`, `events` for each update, and `closing`. A whole response adds up the same events."""

    def __init__(
        self, choices: Sequence[Choice], stream: bool, format: Format | None = None, warnings: Sequence[str] = ()
    ) -> None:
        self.choices, self.stream = choices, stream
        self.format = format  # what a grammar must hold each reply to
        self.warnings = warnings  # of what was asked for and cannot be had

    def opening(self) -> Iterable[Json]:
        return ()

    def waiting(self) -> Iterable[Json]:
        """What keeps a client from giving up on a stream that has long been silent."""
        return ()

    def tokens_in(self, index: int, update: Update) -> int:
        """How many tokens the update's events will tell of."""
        return len(update.tokens)

    def framed(self, index: int, update: Update) -> Iterable[bytes]:
        """The update's events as a stream sends them, in one part unless they are long."""
        return [self.frame(self.events(index, update))]

    @abstractmethod
    def events(self, index: int, update: Update) -> Iterable[Json]:
        """`index` says which of `choices` the update is for."""

    @abstractmethod
    def frame(self, events: Iterable[Json]) -> bytes: ...

    @abstractmethod
    def closing(self) -> bytes: ...

    @abstractmethod
    def failure(self, error: HttpError) -> bytes:
        """The end of a stream that failed."""

    @abstractmethod
    def whole(self) -> Json: ...
