"""Incremental detokenisation of a reply, with its stop strings."""

import codecs

from jgdn.schedule.sampling_params import SamplingParams
from jgdn.text.tags import END_THINK, THINK, Markers
from jgdn.text.tokenizer import Tokenizer


class Detokenizer:
    """One request's text. It holds back a character's first bytes, and text that may be the start of a stop string.

    `thinking` says that the prompt left the thinking open.
    """

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams, *, thinking: bool = False) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._hidden = tokenizer.special if params.skip_special_tokens else frozenset()
        self._think, self._end_think = tokenizer.added.get(THINK), tokenizer.added.get(END_THINK)
        self._params = params
        self._stops = Markers(params.stop)
        self._thinking = thinking
        self._answering = params.stop_in_thinking  # from then on, stop strings apply
        self._count = 0
        self._undecoded = b""
        self._held = ""

    def push(self, token: int) -> tuple[str, str | None]:
        """The text that this token releases, and the stop string that it completed, if any."""
        self._count += 1
        if token in self._hidden:
            return "", None
        data = self._undecoded + self._token_bytes(token)
        new, used = codecs.utf_8_decode(data, "replace", False)
        self._undecoded = data[used:]
        if not self._params.stop or not new:
            return new, None
        free = 0 if self._answering else self._before_answer(token, new)

        text = self._held + new[free:]
        if self._count > self._params.min_tokens and (span := self._first_stop(text)):
            self._held, self._undecoded = "", b""
            end, start = span
            return new[:free] + text[: end if self._params.include_stop_str_in_output else start], text[start:end]
        cut = self._stops.safe_length(text)
        self._held = text[cut:]
        return new[:free] + text[:cut], None

    def flush(self) -> str:
        """What is still held when the request ends for another reason. Half a character is dropped."""
        text, self._held, self._undecoded = self._held, "", b""
        return text

    def _before_answer(self, token: int, new: str) -> int:
        """How much of the new text is thinking, or the blank lines that follow it."""
        if self._thinking or (token == self._think and self._count == 1):
            self._thinking = token != self._end_think
            return len(new)
        answer = new.lstrip("\n")
        self._answering = bool(answer)
        return len(new) - len(answer)

    def _first_stop(self, text: str) -> tuple[int, int] | None:
        """(end, start) of the stop string that the new text completes first, however the text was cut into tokens."""
        spans = []
        for stop in self._params.stop:
            start = text.find(stop, max(0, len(self._held) - len(stop) + 1))
            if start >= 0:
                spans.append((start + len(stop), start))
        return min(spans, default=None)
