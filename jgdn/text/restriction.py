"""`allowed_token_ids` and `bad_words`, as token masks like a grammar's."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Protocol

import numpy as np

from jgdn.errors import RequestError, refusal
from jgdn.schedule.request import Limits
from jgdn.schedule.sampling_params import SamplingParams
from jgdn.text.tags import END_THINK
from jgdn.text.tokenizer import Tokenizer

Paths = Sequence[tuple[int, ...]]  # each draft of a chain or a tree, after those that it follows


class Constraint(Protocol):
    """What a reply may write next, such as a grammar. The engine's thread calls it, so long work is done elsewhere."""

    def masks(self, taken: Sequence[int], drafts: Paths) -> Future[np.ndarray]:
        """Take the tokens generated since the last call, then say what may come next, and after each of the drafts.

        The result is i32[len(drafts) + 1, ceil(vocab / 32)], with token t at bit t % 32 of word t // 32. Rows after a
        draft that is not allowed are never used. Until it is there this request alone waits, and an exception ends it
        alone. There is one call at a time, the first with no tokens and no drafts.
        """


class Restriction:
    """The tokens that a request allows. A bad word bans its last token wherever the reply ends with its others."""

    def __init__(self, params: SamplingParams, tokenizer: Tokenizer, limits: Limits, has_grammar: bool) -> None:
        allowed = np.full(-(-limits.vocab_size // 32) * 32, params.allowed_token_ids is None)
        allowed[list(params.allowed_token_ids or ())] = True
        allowed[list(limits.end_tokens)] |= has_grammar  # which decides where the reply ends
        banned: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in map(str.lstrip, params.bad_words):
            if not word:
                raise refusal("bad_words", "words that are not empty", params.bad_words)
            for *prefix, last in (tokenizer.encode(word), tokenizer.encode(" " + word)):
                banned[tuple(prefix)].append(last)
        allowed[banned.pop((), [])] = False
        self.first = np.packbits(allowed, bitorder="little").view(np.int32)[None]  # the masks of a reply's first step
        self.banned_after = dict(banned)
        self.prefix_lengths = {len(prefix) for prefix in banned}
        if params.thinking_token_budget is not None and limits.think_tags:
            closing = limits.think_tags[1]
            if not allowed[closing] or any(closing in tokens for tokens in banned.values()):
                message = f"A thinking budget needs {END_THINK}, which allowed_token_ids or bad_words bans."
                raise RequestError(message, "thinking_token_budget")


class RestrictedConstraint:
    """One reply's `Constraint`: what both its restriction and its grammar allow."""

    def __init__(self, restriction: Restriction, grammar: Constraint | None) -> None:
        self._restriction, self._grammar = restriction, grammar
        self._recent: tuple[int, ...] = ()  # as much of the reply's end as a bad word can begin with

    def masks(self, taken: Sequence[int], drafts: Paths) -> Future[np.ndarray]:
        own, both = self._own_masks(taken, drafts), Future[np.ndarray]()
        if self._grammar is None:
            both.set_result(own)
            return both

        def combine(grammar: Future[np.ndarray]) -> None:
            try:
                both.set_result(own & grammar.result())
            except Exception as error:
                both.set_exception(error)

        self._grammar.masks(taken, drafts).add_done_callback(combine)
        return both

    def _own_masks(self, taken: Sequence[int], drafts: Paths) -> np.ndarray:
        restriction = self._restriction
        if not taken and not drafts:
            return restriction.first  # shared, since thousands of requests may wait with theirs
        self._recent = (*self._recent, *taken)[-max(restriction.prefix_lengths, default=1) :]
        masks = np.tile(restriction.first, (len(drafts) + 1, 1))
        for path, mask in zip([(), *drafts], masks.view(np.uint32), strict=True):
            before = (*self._recent, *path)
            for length in restriction.prefix_lengths:
                for token in restriction.banned_after.get(before[-length:], ()):
                    mask[token // 32] &= ~np.uint32(1 << token % 32)
        return masks
