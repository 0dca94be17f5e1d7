"""Read a request's JSON: its limits, and the fields that both generating routes take."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from jgdn.errors import RequestError
from jgdn.schedule.sampling_params import integer, refusal

MAX_BODY_BYTES = 16 * 2**20
MAX_NESTING = 64
MAX_N = 128
MAX_CHOICES = 1024  # prompts × n

T = TypeVar("T")
Json = dict[str, Any]

_KINDS: dict[type, str] = {bool: "true or false", str: "a string", dict: "an object", list: "a list"}
_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("stop", "stop_token_ids", "min_tokens", "ignore_eos", "include_stop_str_in_output", "skip_special_tokens"),
)
# Fields of other servers that would change the answer, each with the values at which it does nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("suffix", "functions", "audio", "web_search_options", "documents", "chat_template"), ()),
    **dict.fromkeys(("prompt_embeds", "allowed_token_ids", "bad_words", "logits_processors", "lora_path"), ()),
    **dict.fromkeys(("truncate_prompt_tokens", "thinking_token_budget", "prompt_logprobs", "structural_tag"), ()),
    **dict.fromkeys(("guided_grammar", "grammar", "ebnf", "regex", "json_schema", "stop_regex", "cache_salt"), ()),
    **dict.fromkeys(("best_of", "length_penalty", "typical_p", "tfs_z", "repeat_penalty"), (1,)),
    **dict.fromkeys(("use_beam_search", "top_a", "mirostat", "dry_multiplier", "xtc_probability"), (0,)),
    "function_call": ("none",),
    "modalities": (["text"],),
}

to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def parse_body(data: bytes) -> Json:
    """The body's fields. One that is null is left out, as if it had not been sent."""
    too_deep = RequestError(f"The body nests more than {MAX_NESTING} levels deep.")
    try:
        body = json.loads(data, parse_constant=refuse_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise RequestError("The body must be a JSON object.")
    if data.count(b"[") + data.count(b"{") > MAX_NESTING and _depth(body) > MAX_NESTING:
        raise too_deep
    return {name: value for name, value in body.items() if value is not None}


def refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")


def _depth(body: Json) -> int:
    depth = 0
    level: list[Any] = [body]
    while level:
        depth += 1
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    return depth


def optional(fields: Mapping[str, Any], name: str, default: T, within: str = "") -> T:
    """A field of the same type as its default. `within` is the path to `fields`, for the error."""
    value = fields.get(name)
    if value is None:
        return default
    if not isinstance(value, type(default)):
        raise refusal(f"{within}.{name}" if within else name, _KINDS[type(default)], value)
    return value


def token_ids(name: str, value: Any) -> list[int]:
    if not isinstance(value, list) or not all(type(token) is int and 0 <= token < 2**31 for token in value):
        raise refusal(name, "a list of token ids", value)
    return value


def refuse_unsupported(body: Json) -> None:
    for name in body:
        if name in _UNSUPPORTED and body[name] not in ("", [], {}, *_UNSUPPORTED[name]):
            raise RequestError(f"{name} is not supported.", name, "unsupported_parameter")


def sampling_fields(body: Json) -> Json:
    """Keywords for `Engine.params`, which checks them."""
    fields = {name: body[name] for name in _SAMPLING if name in body}
    biases: Json = optional(body, "logit_bias", {})
    try:
        fields["logit_bias"] = {int(token): bias for token, bias in biases.items()}
    except ValueError:
        raise refusal("logit_bias", "keyed by token ids", biases) from None
    return fields


@dataclass(frozen=True)
class Delivery:
    """How many replies a prompt gets, and what is sent with them."""

    n: int = 1
    stream: bool = False
    include_usage: bool = False
    continuous_usage: bool = False
    token_ids: bool = False
    tokens_as_ids: bool = False  # logprobs name a token "token_id:N"

    @classmethod
    def parse(cls, body: Json) -> "Delivery":
        options: Json = optional(body, "stream_options", {})
        return cls(
            n=integer("n", body.get("n", 1), 1, MAX_N),
            stream=optional(body, "stream", False),
            include_usage=optional(options, "include_usage", False, "stream_options"),
            continuous_usage=optional(options, "continuous_usage_stats", False, "stream_options"),
            token_ids=optional(body, "return_token_ids", False),
            tokens_as_ids=optional(body, "return_tokens_as_token_ids", False),
        )
