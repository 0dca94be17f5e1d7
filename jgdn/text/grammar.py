"""Grammars that hold a reply to a format, through llguidance. It is imported when the first one is compiled."""

import json
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import numpy as np

from jgdn.errors import RequestError
from jgdn.text.template import END_THINK
from jgdn.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import llguidance

# Room for indented JSON. With no bound, a model that is denied its next word can write spaces for ever.
_JSON_OPTIONS = {"whitespace_pattern": r"[ ]|\n[ \t]{0,40}"}
_MISSING = "Structured output needs the llguidance package, which this server lacks."


def json_rule(schema: Mapping[str, Any]) -> str:
    """The body of a Lark rule for JSON that is valid under `schema`."""
    return "%json " + json.dumps({**schema, "x-guidance": _JSON_OPTIONS})


def regex_terminal(pattern: str) -> str:
    """A Lark terminal for text that matches `pattern` from end to end."""
    try:
        from llguidance import regex_to_lark
    except ImportError:
        raise RequestError(_MISSING) from None

    # Half a surrogate pair becomes an escape, which the compiler then refuses.
    return f"/{regex_to_lark(pattern.encode(errors='backslashreplace').decode(), 'dw')}/"


class Grammar:
    """One reply's `Constraint`. If the reply starts inside the thinking, the format holds from the end of it."""

    def __init__(
        self, matcher: "llguidance.LLMatcher", end_tokens: Sequence[int], end_think: int | None, words: int
    ) -> None:
        self._words = words
        self._matcher = matcher
        self._end_tokens = end_tokens
        self._end_think = end_think  # None once the thinking is over

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._end_tokens, self._end_think, self._words)

    def masks(self, taken: Sequence[int], drafts: Sequence[int]) -> Future[np.ndarray]:
        for token in taken:
            self.advance(token)
        masks = np.full((len(drafts) + 1, self._words), -1, np.int32)
        self.fill(drafts, masks)
        done: Future[np.ndarray] = Future()
        done.set_result(masks)
        return done

    def fill(self, drafts: Sequence[int], masks: np.ndarray) -> None:
        bits = masks.view(np.uint32)
        thinking, taken = self._end_think is not None, 0
        for row, draft in zip(bits, [*map(int, drafts), None], strict=True):
            if thinking:  # anything but ending the reply, which would leave it with no answer
                for token in self._end_tokens:
                    row[token // 32] &= ~np.uint32(1 << token % 32)
                thinking = draft != self._end_think
                continue
            row[:] = np.frombuffer(self._matcher.compute_bitmask(), np.uint32, len(row))  # it may have a spare word
            if draft is None or draft in self._end_tokens or not int(row[draft // 32]) >> draft % 32 & 1:
                break
            self._matcher.consume_token(draft)
            taken += 1
        if taken:
            self._matcher.rollback(taken)
        self._raise_if_failed()

    def advance(self, token: int) -> None:
        if self._end_think is not None:
            if token == self._end_think:
                self._end_think = None
        elif token not in self._end_tokens:
            self._matcher.consume_token(token)
            self._raise_if_failed()

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            raise RequestError(f"The grammar could not be followed: {self._matcher.get_error()[:500]}")


class GrammarCompiler:
    """Compiles grammars for one vocabulary. Safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_tokens = tuple(end_tokens)
        self._lock = threading.Lock()
        self._built: llguidance.LLTokenizer | None = None

    def compile(self, lark: str, *, thinking: bool = False, param: str = "response_format") -> Grammar:
        """`lark` is in llguidance's dialect. A grammar that cannot be enforced in full is refused, naming `param`."""
        vocabulary = self._vocabulary(param)
        from llguidance import LLMatcher, LLParserLimits

        if thinking and END_THINK not in self._tokenizer.added:
            raise RequestError(f"{param} needs thinking turned off: this model has no {END_THINK} token.", param)
        matcher = LLMatcher(vocabulary, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # some faults show only now
        if matcher.is_error():
            raise RequestError(f"{param} cannot be enforced: {matcher.get_error()[:500]}", param)
        return Grammar(
            matcher,
            self._end_tokens,
            self._tokenizer.added[END_THINK] if thinking else None,
            -(-self._vocab_size // 32),
        )

    def tag(self, text: str, param: str) -> str:
        """How a grammar spells a tag such as <tool_call>, which llguidance may treat as a token apart from text."""
        token = self._tokenizer.added.get(text)
        apart = token is not None and self._vocabulary(param).is_special_token(token)
        return f"<[{token}]>" if apart else json.dumps(text)

    def _vocabulary(self, param: str) -> "llguidance.LLTokenizer":
        with self._lock:
            if self._built is None:
                try:
                    from llguidance import LLTokenizer
                except ImportError:
                    raise RequestError(_MISSING, param) from None
                source = self._tokenizer.to_json()
                if source is None or not self._end_tokens:
                    raise RequestError(f"{param} needs a model with a tokenizer and an end token.", param)
                self._built = LLTokenizer(source, n_vocab=self._vocab_size, eos_token=list(self._end_tokens))
            return self._built
