"""Parsing primitives for streamed text, with lookahead and backtracking.

Each method is a generator, and `yield` means "wait for more". So a parser does not depend on how the text is chunked.
"""

from collections.abc import Callable, Generator
from typing import Any, TypeVar

from jgdn.text.tags import Markers

T = TypeVar("T")
Parsing = Generator[None, None, T]
Emit = Callable[[str], Any]
Mark = tuple[int, int, str]

SPACE = " \t\r\n"
ENDED = ""  # stands where a tag would, if the text ended before one was complete


class Reader:
    def __init__(self) -> None:
        self.ended = False
        self.length = 0  # of all that has arrived
        self._pieces: list[str] = []
        self._next = 0  # the first piece that has not been looked at
        self._seen = 0  # the length of those before it
        self._text = ""  # what is unread of them. It stays short, so that no token costs more than another

    def add(self, piece: str) -> None:
        self._pieces.append(piece)
        self.length += len(piece)

    @property
    def position(self) -> int:
        return self._seen - len(self._text)

    def since(self, position: int) -> str:
        return "".join(self._pieces)[position:]

    def mark(self) -> Mark:
        return self._next, self._seen, self._text

    def rewind(self, mark: Mark) -> None:
        self._next, self._seen, self._text = mark

    def drop(self, tag: str) -> str:
        """Consume the tag that `until` has found."""
        self._text = self._text.removeprefix(tag)
        return tag

    def until(self, markers: Markers | None, emit: Emit) -> Parsing[str]:
        """Emit the text before the first marker, and return that marker unread, or ENDED."""
        while True:
            found = markers.pattern.search(self._text) if markers else None
            cut = found.start() if found else markers.safe_length(self._text) if markers else len(self._text)
            if cut:
                emit(self._text[:cut])
                self._text = self._text[cut:]
            if found:
                return found[0]
            if not (yield from self._more()):
                emit(self.drop(self._text))
                return ENDED

    def skip(self, characters: str) -> Parsing[None]:
        self._text = self._text.lstrip(characters)
        while not self._text and (yield from self._more()):
            self._text = self._text.lstrip(characters)

    def take(self, *tags: str, after: str = "") -> Parsing[str | None]:
        """Consume whichever tag comes next, after any characters of `after`. If none does, return None."""
        start = self.mark()
        yield from self.skip(after)
        while not self._text.startswith(tags):
            if not any(tag.startswith(self._text) for tag in tags):
                self.rewind(start)
                return None
            if not (yield from self._more()):
                self._text = ""
                return ENDED
        return self.drop(next(tag for tag in tags if self._text.startswith(tag)))

    def look(self, parsing: Parsing[T]) -> Parsing[T]:
        """Lookahead: runs a parser and returns its result, with nothing consumed."""
        start = self.mark()
        result = yield from parsing
        self.rewind(start)
        return result

    def _more(self) -> Parsing[bool]:
        while self._next == len(self._pieces):
            if self.ended:
                return False
            yield
        piece = self._pieces[self._next]
        self._next, self._seen, self._text = self._next + 1, self._seen + len(piece), self._text + piece
        return True
