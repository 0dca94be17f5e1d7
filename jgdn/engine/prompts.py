"""From what a Python caller gives, a prompt or many with their options, to the replies that are to be made."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import jax
import msgspec
import numpy as np

from jgdn.errors import RequestError, validate
from jgdn.schedule.images import NO_IMAGES, PromptImages
from jgdn.schedule.sampling_params import SamplingParams
from jgdn.text.formats import ToolFields, asked_format, grammar_format
from jgdn.text.image_options import BOUNDS
from jgdn.text.lark import Format
from jgdn.text.rules import ReplyRules
from jgdn.text.tools import ToolUse

if TYPE_CHECKING:
    from jgdn.engine.engine import Engine

Prompt = str | Sequence[int] | np.ndarray | jax.Array | Sequence[Mapping[str, Any]]  # text, token ids, or messages
Sampling = Mapping[str, Any]

_OF_CHATS = ("tools", "tool_choice", "parallel_tool_calls")
_NOT_SAMPLING = (*_OF_CHATS, "response_format", "structured_outputs", "chat_template_kwargs", BOUNDS, "n")
_Copies = Annotated[int, msgspec.Meta(ge=1, le=2**16)] | None


class Order(NamedTuple):
    """One reply to make."""

    ids: np.ndarray
    params: SamplingParams
    images: PromptImages = NO_IMAGES
    format: Format | None = None
    rules: ReplyRules | None = None  # of a reply to messages


class Orders(NamedTuple):
    """Those of one call, prompt by prompt."""

    each: list[Order]
    counts: list[int | None]  # each prompt's `n`, if it has one
    many: bool

    @classmethod
    def of(
        cls, engine: "Engine", prompts: Any, own: Sampling | Sequence[Sampling] | None, common: Sampling
    ) -> "Orders":
        prompts = np.asarray(prompts) if isinstance(prompts, jax.Array) else prompts
        many = _is_list_of_prompts(prompts)
        listed = list(prompts) if many else [prompts]
        options: Any = [own or {}] * len(listed) if own is None or isinstance(own, Mapping) else own
        if (
            not isinstance(options, Sequence)
            or len(options) != len(listed)
            or not all(isinstance(o, Mapping) for o in options)
        ):
            message = f"sampling_params must be a dict, or a list of one dict for each of the {len(listed)} prompts."
            raise RequestError(message, "sampling_params")
        each, counts = [], []
        for prompt, sampling in zip(listed, ({**common, **own} for own in options), strict=True):
            count = validate(sampling.get("n"), _Copies, "n")
            first = order(engine, prompt, sampling)
            each += [first._replace(params=params) for params in first.params.copies(count or 1)]
            counts.append(count)
        return cls(each, counts, many)

    def shaped(self, replies: list[Any]) -> Any:
        """One for each order -> a list where there were many prompts, of lists where `n` was given."""
        rest = iter(replies)
        by_prompt = [next(rest) if count is None else [next(rest) for _ in range(count)] for count in self.counts]
        return by_prompt if self.many else by_prompt[0]


def _is_list_of_prompts(prompts: Any) -> bool:
    if isinstance(prompts, np.ndarray):
        return prompts.ndim > 1 or prompts.dtype.kind == "U"
    first = prompts[0] if isinstance(prompts, list | tuple) and prompts else 0
    return isinstance(first, str | list | tuple | range) or getattr(first, "ndim", 0) > 0


def order(engine: "Engine", prompt: Any, sampling: Sampling) -> Order:
    """Refuses what could never run."""
    body = {name: value for name, value in sampling.items() if value is not None}
    params = engine.params(**{name: value for name, value in sampling.items() if name not in _NOT_SAMPLING})
    asked = asked_format(body, _schema)
    if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
        tools = {"tools": body["tools"]} if body.get("tools") else {}
        use, variables = validate(body, ToolFields).use, tools | body.get("chat_template_kwargs", {})
        chat = engine.image_reader.chat(engine.tokenizer, prompt, variables, body.get(BOUNDS), paths=True)
        rules = ReplyRules(engine.tokenizer, chat.ids, body, use, asked)
        engine.check(chat.ids, params)
        ids, params = np.array(chat.ids, np.int32), rules.restrained(params, bool(tools))
        return Order(ids, params, chat.decode_images(params.cache_salt), rules.format, rules)

    for name in body.keys() & _OF_CHATS:
        raise RequestError(f"{name} needs a prompt of messages.", name)
    if isinstance(prompt, str):
        prompt = engine.tokenizer.encode(prompt)
    elif not isinstance(prompt, list | tuple | range) and not (
        isinstance(prompt, np.ndarray | jax.Array) and prompt.ndim
    ):
        raise RequestError(f"A prompt is text, token ids or messages, not {type(prompt).__name__}.", "prompt")
    engine.check(prompt, params)
    return Order(np.array(prompt, np.int32), params, format=grammar_format(body, asked, ToolUse()))


def _schema(text: bytes) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError as error:
        raise RequestError(f"The schema is not JSON: {error}", "structured_outputs") from None
