"""One request: its tokens, its row of the step's table, and its place in memory."""

import itertools
import secrets
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from jgdn.common.table import ROW, STOP_TOKENS
from jgdn.schedule.adapters import LoadedAdapter
from jgdn.schedule.images import NO_IMAGES, PromptImages
from jgdn.schedule.prefix_cache import Use
from jgdn.schedule.sampling_params import SamplingParams


class Limits(NamedTuple):
    """What the model sets for every request."""

    max_model_len: int
    vocab_size: int
    end_tokens: tuple[int, ...]
    think_tags: tuple[int, int] | None = None  # the tokens that open and close the thinking
    message_start: int | None = None
    own_turns: int = 0  # messages that the chat format writes before the caller's first

    def ends_in_thinking(self, prompt: Sequence[int] | np.ndarray) -> bool:
        """Whether the prompt's last message leaves a thinking block open, so that the reply starts inside it."""
        ids, marks = np.asarray(prompt), [*(self.think_tags or (-1,)), self.message_start]
        return ids[np.isin(ids, [mark for mark in marks if mark is not None], kind="sort")][-1:].tolist() == marks[:1]


class Origin(NamedTuple):
    """One submission: an HTTP request or a Python call, which may ask for many replies. Older ones sort first."""

    number: int
    arrived: float
    caller: str | None  # identifies its API key

    @classmethod
    def new(cls, caller: str | None = None) -> "Origin":
        return cls(next(_submissions), time.monotonic(), caller)


_submissions = itertools.count()


class Request:
    def __init__(
        self,
        prompt: Sequence[int] | np.ndarray,
        params: SamplingParams,
        limits: Limits,
        images: PromptImages = NO_IMAGES,
        origin: Origin | None = None,
        prediction: Sequence[int] = (),
        adapter: LoadedAdapter | None = None,
    ) -> None:
        self.adapter = adapter
        self.cache_key = params.cache_salt, adapter and adapter.number  # it shares prefixes only where this is equal
        self.origin, self.priority = origin or Origin.new(), params.priority
        self.params, self.limits, self.images, self._prediction = params, limits, images, prediction
        self.prompt_length = self.length = len(prompt)
        self.limit = limits.max_model_len if params.max_tokens is None else self.length + params.max_tokens
        self.stop_tokens = {*params.stop_token_ids, *(() if params.ignore_eos else limits.end_tokens)}
        self._tokens = np.array(prompt, np.int32)
        self.row = self._row(limits)
        self.masks: Future[np.ndarray] | None = None  # what its grammar allows in its next step

        # The scheduler's.
        self.slot = -1
        self.pages = np.zeros(0, np.int32)
        self.prefilled = self.prefill_end = 0  # tokens cached or sent to the device, of those known at its admission
        self.marks: list[tuple[int, Use]] = []  # positions worth a snapshot
        self.needs_prefill = True  # its prompt has not all been sent to the device
        self.leader: Request | None = None  # an earlier request with the same prompt
        self.is_followed = False
        self.keeps_replies = False  # its prompt went on from an earlier reply, so the next is likely to
        self.in_flight = 0  # plans launched that will yield tokens and are not read yet
        self.admission = 0  # changes when it gives its memory back, which voids its plans in flight
        self.cached_tokens = 0
        self.queue_seconds: float | None = None
        self.was_preempted = self.has_displaced = False

    @property
    def has_started(self) -> bool:
        return self.queue_seconds is not None

    @property
    def to_prefill(self) -> int:
        """Before it has started, this goes by what the prefix cache held when it arrived."""
        return self.prefill_end - self.prefilled

    @property
    def tokens(self) -> np.ndarray:
        """The prompt and the output so far."""
        return self._tokens[: self.length]

    @property
    def keys(self) -> np.ndarray:
        """Its tokens as the prefix cache knows them."""
        return self.images.keyed(self.tokens)

    @property
    def generated(self) -> int:
        return self.length - self.prompt_length

    @property
    def scores_prompt(self) -> bool:
        return self.params.prompt_logprobs is not None and not self.generated

    @property
    def awaits_masks(self) -> bool:
        return self.masks is not None and not self.masks.done()

    @property
    def can_decode(self) -> bool:
        """A request for at most one token gets it from its prompt's step. Another would only hold up other work."""
        ends_with_prompt = self.in_flight and self.limit <= self.prompt_length + 1
        return self.prefilled == self.prefill_end and not self.awaits_masks and not ends_with_prompt

    @property
    def awaits_leader(self) -> bool:
        return self.leader is not None and self.leader.needs_prefill

    def append(self, token: int) -> None:
        if self.length == len(self._tokens):
            self._tokens = np.resize(self._tokens, 2 * self.length + 64)
        self._tokens[self.length] = token
        self.length += 1
        if self.generated == self.params.min_tokens:
            self.row["min_length"] = 0

    def penalty_tables(self, vocab_size: int) -> tuple[np.ndarray, np.ndarray]:
        """Its rows of the device's `Penalties`."""
        seen = 2 * np.bincount(self.tokens[self.prompt_length :], minlength=vocab_size).astype(np.int32)
        seen[self.tokens[: self.prompt_length]] |= 1
        bias = np.zeros(vocab_size, np.float32)
        bias[list(self.params.logit_bias)] = list(self.params.logit_bias.values())
        return seen, bias

    def history(self, size: int) -> np.ndarray:
        """Its row of the device's history: its tokens, -1s, and what fits of its predicted output."""
        history, prediction = np.full(size, -1, np.int32), self._prediction[: max(size - self.length - 1, 0)]
        history[: self.length], history[size - len(prediction) :] = self.tokens, prediction
        return history

    def _row(self, limits: Limits) -> np.ndarray:
        params, row = self.params, np.zeros((), ROW)
        seed = secrets.randbits(64) if params.seed is None else params.seed % 2**64
        row["seed"], row["limit"] = divmod(seed, 2**32), self.limit
        row["shift"] = self.images.final_shift
        row["min_length"] = params.min_tokens and min(self.length + params.min_tokens, self.limit)
        row["stop"] = [*self.stop_tokens, *[-1] * (STOP_TOKENS - len(self.stop_tokens))]
        row["logprobs"], row["top_p"] = params.logprobs is not None, 1
        if params.temperature >= 1e-5:  # anything colder is greedy, and would overflow the scaled logits
            row["temperature"], row["top_p"], row["min_p"] = params.temperature, params.top_p, params.min_p
            row["top_k"] = params.top_k if 0 < params.top_k < limits.vocab_size else 0
        if params.thinking_token_budget is not None and limits.think_tags:
            row["think_limit"] = min(self.length + params.thinking_token_budget, self.limit)
            row["think_tags"] = limits.think_tags
            row["starts_thinking"] = limits.ends_in_thinking(self.tokens)
        for name in ("presence_penalty", "frequency_penalty", "repetition_penalty"):
            row[name] = getattr(params, name)
        penalties = params.presence_penalty, params.frequency_penalty, params.repetition_penalty != 1, params.logit_bias
        row["penalised"] = any((*penalties, row["think_limit"]))  # a budget counts the tags in the same tables
        return row
