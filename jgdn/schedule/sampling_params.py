"""How one request samples and where it stops."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from jgdn.common.table import MAX_NAMED_TOKENS, MAX_STOP_TOKENS
from jgdn.errors import refusal, validate

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024  # characters
MAX_BAD_WORDS, MAX_BAD_WORD_LENGTH = 128, 256
MAX_BIAS = 100.0

Count = Annotated[int, Meta(ge=0, lt=2**31)]
Alternatives = Annotated[int, Meta(ge=-1, lt=2**31)]  # -1 is all. The builder applies max_logprobs
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Stop = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]
_BadWord = Annotated[str, Meta(max_length=MAX_BAD_WORD_LENGTH)]


class RepetitionDetection(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Ends a reply once a pattern of tokens, of a size in this range, has come `min_count` times in a row."""

    max_pattern_size: Count = 0  # 0 is off
    min_pattern_size: Count = 0
    min_count: Count = 0

    def __post_init__(self) -> None:
        if self.min_pattern_size > self.max_pattern_size:
            raise ValueError("Its min_pattern_size must be at most its max_pattern_size")
        if self.max_pattern_size and self.min_count < 2:
            raise ValueError("Its min_count must be at least 2")


@dataclass(frozen=True)
class SamplingParams:
    """Fields have the names and meanings that OpenAI and vLLM give them. A bad one raises a RequestError naming it."""

    max_tokens: Count | None = None  # None runs to the context's end
    temperature: Annotated[float, Meta(ge=0, le=1e4)] = 1.0  # 0 is greedy
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] = 0  # 0 is off, and -1 becomes 0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=1e-3, le=1e3)] = 1.0
    logit_bias: dict[Count, float] = field(default_factory=dict)  # clamped to ±MAX_BIAS
    allowed_token_ids: Annotated[tuple[Count, ...], Meta(min_length=1)] | None = None
    bad_words: Annotated[tuple[_BadWord, ...], Meta(max_length=MAX_BAD_WORDS)] = ()
    seed: int | None = None  # any 64-bit integer, signed or not
    stop: Annotated[tuple[_Stop, ...], Meta(max_length=MAX_STOP_STRINGS)] = ()  # or one string
    stop_token_ids: Annotated[tuple[Count, ...], Meta(max_length=MAX_STOP_TOKENS)] = ()
    stop_in_thinking: bool = True  # False: stop strings apply to the answer alone
    repetition_detection: RepetitionDetection | None = None
    min_tokens: Count = 0
    ignore_eos: bool = False
    logprobs: Alternatives | None = None  # how many to report beside each token's own
    logprob_token_ids: Annotated[tuple[Count, ...], Meta(max_length=MAX_NAMED_TOKENS)] = ()  # report these instead
    prompt_logprobs: Alternatives | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None  # how many to keep; -1 is as many as fit
    truncation_side: Literal["left", "right"] = "left"  # where the others are dropped
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    thinking_token_budget: Count | None = None  # thinking that is still open after this many tokens is closed
    cache_salt: str | None = None  # the prefix cache is shared only among requests with the same salt
    priority: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] = 0  # lower runs sooner

    def __post_init__(self) -> None:
        values = vars(self)  # written to directly, since the class is frozen
        if isinstance(self.stop, str):
            values["stop"] = (self.stop,)
        for each in fields(self):
            if values[each.name] is not each.default:
                plain = msgspec.to_builtins(values[each.name], enc_hook=_builtin)
                values[each.name] = validate(plain, each.type, each.name)
        if self.seed is not None and not -(2**63) <= self.seed < 2**64:
            raise refusal("seed", "a 64-bit integer", self.seed)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise refusal("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)
        if any(map(math.isnan, self.logit_bias.values())):
            raise refusal("logit_bias", "numbers", math.nan)
        if self.logprob_token_ids:
            values["logprobs"], values["logprob_token_ids"] = 0, tuple(dict.fromkeys(self.logprob_token_ids))
        values["top_k"] = max(0, self.top_k)
        values["stop"] = tuple(filter(None, self.stop))  # an empty string stops nothing
        values["logit_bias"] = {token: min(max(bias, -MAX_BIAS), MAX_BIAS) for token, bias in self.logit_bias.items()}

    def copies(self, n: int) -> list["SamplingParams"]:
        """For `n` replies to one prompt. The i-th is the reply that seed + i gives alone."""
        return [self if self.seed is None else self.changed(seed=(self.seed + i) % 2**64) for i in range(n)]

    def changed(self, **values: Any) -> "SamplingParams":
        """A copy that shares the other fields. Nothing is checked, so it costs the same with any `logit_bias`."""
        params = copy.copy(self)
        vars(params).update(values)
        return params


def _builtin(value: Any) -> Any:
    """Numbers and arrays of numpy's or JAX's, mappings and ranges, as Python's own. Others fail the declared type."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else list(value) if isinstance(value, range) else repr(value)
