"""How one request samples and where it stops."""

import math
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from jgdn.device.table import MAX_LOGPROBS, MAX_STOP_TOKENS
from jgdn.errors import RequestError

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024  # characters
MAX_BIAS = 100.0
_INT32 = 2**31 - 1


@dataclass(frozen=True)
class SamplingParams:
    """Fields have the names and meanings that OpenAI and vLLM give them. A bad one raises a RequestError naming it."""

    max_tokens: int | None = None  # None runs to the context's end
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off, and -1 becomes 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)  # clamped to ±MAX_BIAS
    seed: int | None = None  # any 64-bit integer, signed or not
    stop: tuple[str, ...] = ()  # one string or a list becomes a tuple
    stop_token_ids: tuple[int, ...] = ()
    min_tokens: int = 0
    ignore_eos: bool = False
    logprobs: int | None = None  # how many alternatives to report beside each token's own
    prompt_logprobs: int | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    thinking_token_budget: int | None = None  # thinking that is still open after this many tokens is closed
    cache_salt: str | None = None  # the prefix cache is shared only among requests with the same salt

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {
            "temperature": number("temperature", self.temperature, 0, 1e4),
            "top_k": max(0, integer("top_k", self.top_k, -1, _INT32)),
            "top_p": number("top_p", self.top_p, 0, 1, above=True),
            "min_p": number("min_p", self.min_p, 0, 1),
            "presence_penalty": number("presence_penalty", self.presence_penalty, -2, 2),
            "frequency_penalty": number("frequency_penalty", self.frequency_penalty, -2, 2),
            "repetition_penalty": number("repetition_penalty", self.repetition_penalty, 1e-3, 1e3),
            "logit_bias": _biases(self.logit_bias),
            "stop": _stop_strings(self.stop),
            "stop_token_ids": _stop_tokens(self.stop_token_ids),
            "min_tokens": integer("min_tokens", self.min_tokens, 0, _INT32),
        }
        optional = {
            "max_tokens": (0, _INT32),
            "seed": (-(2**63), 2**64 - 1),
            "logprobs": (0, MAX_LOGPROBS),
            "prompt_logprobs": (0, MAX_LOGPROBS),
            "thinking_token_budget": (0, _INT32),
        }
        for name, (low, high) in optional.items():
            if getattr(self, name) is not None:
                checked[name] = integer(name, getattr(self, name), low, high)
        for name in ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens"):
            if not isinstance(getattr(self, name), bool):
                raise refusal(name, "true or false", getattr(self, name))
        if not isinstance(self.cache_salt, str | None):
            raise refusal("cache_salt", "text", self.cache_salt)
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise refusal("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)


def refusal(name: str, expected: str, value: object) -> RequestError:
    return RequestError(f"{name} must be {expected}, not {reprlib.repr(value)}.", name)


def integer(name: str, value: Any, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise refusal(name, f"an integer from {low} to {high}", value)
    return int(value)


def number(name: str, value: Any, low: float, high: float, *, above: bool = False) -> float:
    """`above` leaves `low` itself out. NaN is in no range."""
    real: Any = value if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not low <= real <= high or (above and real == low):
        span = f"above {low:g} and at most {high:g}" if above else f"from {low:g} to {high:g}"
        raise refusal(name, f"a number {span}", value)
    return float(real)


def _biases(biases: Any) -> dict[int, float]:
    if biases is None:
        return {}
    if not isinstance(biases, Mapping):
        raise refusal("logit_bias", "a mapping from token ids to numbers", biases)
    clamped = {}
    for token, bias in biases.items():
        if isinstance(bias, Real) and not isinstance(bias, bool):
            bias = min(max(bias, -MAX_BIAS), MAX_BIAS)  # type: ignore[type-var]  # NaN stays, and is refused below
        clamped[integer("logit_bias", token, 0, _INT32)] = number("logit_bias", bias, -MAX_BIAS, MAX_BIAS)
    return clamped


def _stop_strings(stop: Any) -> tuple[str, ...]:
    strings = () if stop is None else (stop,) if isinstance(stop, str) else stop
    if not isinstance(strings, list | tuple) or not all(isinstance(string, str) for string in strings):
        raise refusal("stop", "a string or a list of strings", stop)
    if len(strings) > MAX_STOP_STRINGS or any(len(string) > MAX_STOP_LENGTH for string in strings):
        raise refusal("stop", f"at most {MAX_STOP_STRINGS} strings of at most {MAX_STOP_LENGTH} characters", stop)
    return tuple(dict.fromkeys(filter(None, strings)))  # an empty string stops nothing


def _stop_tokens(tokens: Any) -> tuple[int, ...]:
    if tokens is None:
        return ()
    if not isinstance(tokens, Iterable) or isinstance(tokens, str | Mapping):
        raise refusal("stop_token_ids", "a list of token ids", tokens)
    unique = tuple(dict.fromkeys(integer("stop_token_ids", token, 0, _INT32) for token in tokens))
    if len(unique) > MAX_STOP_TOKENS:
        raise refusal("stop_token_ids", f"at most {MAX_STOP_TOKENS} token ids", tokens)
    return unique
