"""A reply's tokens to its text, as they arrive."""

import codecs
from collections.abc import Iterable

from jgdn.schedule.sampling_params import SamplingParams
from jgdn.text.tokenizer import Tokenizer


class Detokenizer:
    """One request's text. It holds back a character's first bytes, and text that may be the start of a stop string."""

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._hidden = tokenizer.special if params.skip_special_tokens else frozenset()
        self._params = params
        self._count = 0
        self._undecoded = b""
        self._held = ""

    def push(self, token: int) -> tuple[str, bool]:
        """The text that this token releases, and whether it completed a stop string."""
        self._count += 1
        if token in self._hidden:
            return "", False
        data = self._undecoded + self._token_bytes(token)
        new, used = codecs.utf_8_decode(data, "replace", False)
        self._undecoded = data[used:]
        stops = self._params.stop
        if not stops or not new:
            return new, False

        text = self._held + new
        if self._count > self._params.min_tokens and (span := self._first_stop(text)):
            self._held, self._undecoded = "", b""
            end, start = span
            return text[: end if self._params.include_stop_str_in_output else start], True
        cut = partial_match(text, stops)
        self._held = text[cut:]
        return text[:cut], False

    def flush(self) -> str:
        """What is still held when the request ends for another reason. Half a character is dropped."""
        text, self._held, self._undecoded = self._held, "", b""
        return text

    def _first_stop(self, text: str) -> tuple[int, int] | None:
        """(end, start) of the stop string that the new text completes first, however the text was cut into tokens."""
        spans = []
        for stop in self._params.stop:
            start = text.find(stop, max(0, len(self._held) - len(stop) + 1))
            if start >= 0:
                spans.append((start + len(stop), start))
        return min(spans, default=None)


def partial_match(text: str, markers: Iterable[str]) -> int:
    """Where the longest end of `text` starts that more text could turn into a marker, or len(text)."""
    cut = len(text)
    for marker in markers:
        start = text.find(marker[0], max(0, len(text) - len(marker) + 1), cut)
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1, cut)
        if start >= 0:
            cut = start
    return cut
