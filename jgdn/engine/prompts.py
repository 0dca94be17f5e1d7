"""The Python API's translation: prompts and keywords to requests, and their updates to `Completion`s."""

import asyncio
import contextlib
import logging
import queue
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Mapping, Sequence
from functools import partial
from typing import Annotated, Any

import jax
import msgspec
import numpy as np

from jgdn.engine.client import Client
from jgdn.engine.results import Completion, Update, reply_events
from jgdn.errors import RequestError, validate
from jgdn.text.builder import ADAPTER, FIELDS, Conversation, GenerationRequest, RequestBuilder
from jgdn.text.events import CallCutOff, CallOpened, Deltas, Text, join_deltas
from jgdn.text.formats import ToolFields
from jgdn.text.reply import ReplyParser

log = logging.getLogger("jgdn")

Prompt = str | Sequence[int] | np.ndarray | jax.Array | Sequence[Mapping[str, Any]]  # text, token ids, or messages
Sampling = Mapping[str, Any]
_Copies = Annotated[int, msgspec.Meta(ge=1, le=2**16)] | None


class Call:
    """The requests of one call to `generate` or `stream`, prompt by prompt."""

    def __init__(
        self, builder: RequestBuilder, prompts: Any, per_prompt: Any, common: Sampling, stream: bool = False
    ) -> None:
        prompts = np.asarray(prompts) if isinstance(prompts, jax.Array) else prompts
        self._many = _is_list_of_prompts(prompts)
        prompts = list(prompts) if self._many else [prompts]
        if per_prompt is None or isinstance(per_prompt, Mapping):
            per_prompt = [per_prompt or {}] * len(prompts)
        if not isinstance(per_prompt, Sequence) or [isinstance(o, Mapping) for o in per_prompt] != [True] * len(
            prompts
        ):
            message = f"sampling_params must be a dict, or a list of one dict for each of the {len(prompts)} prompts."
            raise RequestError(message, "sampling_params")
        self.requests: list[GenerationRequest] = []
        self._counts: list[int | None] = []  # each prompt's `n`, if it has one
        self._prompt_of: list[int] = []  # each request's index among the prompts
        for index, (prompt, own) in enumerate(zip(prompts, per_prompt, strict=True)):
            fields = {**common, **own}
            with self._naming(index):
                self._counts.append(count := validate(fields.pop("n", None), _Copies, "n"))
                self.requests += build(builder, prompt, fields).copies(count or 1)
            self._prompt_of += [index] * (count or 1)
        if stream and (self._many or len(self.requests) > 1):
            raise RequestError("A stream is one reply. For several, use generate.", "prompt" if self._many else "n")
        self._updates: list[list[Update]] = [] if stream else [[] for _ in self.requests]  # kept for `result`
        for warning in {warning for request in self.requests for warning in request.warnings}:
            log.warning(warning)

    def updates(self, client: Client) -> Generator[Update, None, None]:
        """Runs the requests, and yields their updates as they come. Closing this cancels the rest."""
        inbox: queue.SimpleQueue[tuple[int, Update]] = queue.SimpleQueue()
        with self._submitted(client, lambda *item: inbox.put(item)):
            while self._unfinished:
                yield self._take(*inbox.get())

    async def async_updates(self, client: Client) -> AsyncGenerator[Update, None]:
        inbox: asyncio.Queue[tuple[int, Update]] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        with self._submitted(client, lambda *item: loop.call_soon_threadsafe(inbox.put_nowait, item)):
            while self._unfinished:
                yield self._take(*await inbox.get())

    def result(self) -> Any:
        """A `Completion` for each request: in a list if there were many prompts, and in lists where `n` was given."""
        rest = map(_completion, self.requests, self._updates)
        by_prompt = [next(rest) if count is None else [next(rest) for _ in range(count)] for count in self._counts]
        return by_prompt if self._many else by_prompt[0]

    @contextlib.contextmanager
    def _naming(self, index: int) -> Iterator[None]:
        """Names this prompt in a refusal, if it is one of a list."""
        try:
            yield
        except RequestError as error:
            if self._many and error.index is None:
                error.index, error.args = index, (f"prompts[{index}]: {error}",)
            raise

    @contextlib.contextmanager
    def _submitted(self, client: Client, sink: Callable[[int, Update], Any]) -> Iterator[None]:
        self._unfinished, by_format = len(self.requests), defaultdict(list)
        for index, request in enumerate(self.requests):
            by_format[repr(request.format)].append(index)

        def deliver(indices: list[int], number: int, update: Update) -> None:
            sink(indices[number], update)  # a format's refusal has the number 0

        with contextlib.ExitStack() as stack:
            for indices in by_format.values():
                requests = enumerate(self.requests[index] for index in indices)
                stack.callback(client.cancel, client.submit(requests, partial(deliver, indices)))
            yield

    def _take(self, index: int, update: Update) -> Update:
        if update.error:
            with self._naming(self._prompt_of[index]):
                raise update.error
        self._unfinished -= bool(update.finish_reason)
        if self._updates:
            self._updates[index].append(update)
        return update


def build(builder: RequestBuilder, prompt: Any, keywords: Sampling) -> GenerationRequest:
    """The request for one prompt. Unlike the server, this refuses a field that it does not know."""
    for name in keywords.keys() - FIELDS - {ADAPTER}:
        raise RequestError(f"{name} is not a sampling option.", name)
    fields = {name: v.tolist() if hasattr(v, "tolist") else v for name, v in keywords.items() if v is not None}
    if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
        return builder.chat(Conversation.of(prompt, fields), fields)
    for name in fields.keys() & ToolFields.__struct_fields__:
        raise RequestError(f"{name} needs a prompt of messages.", name)
    is_array = isinstance(prompt, np.ndarray | jax.Array) and prompt.ndim
    if not is_array and not isinstance(prompt, str | list | tuple | range):
        raise RequestError(f"A prompt is text, token ids or messages, not {type(prompt).__name__}.", "prompt")
    return next(builder.completions([prompt], fields))


def _is_list_of_prompts(prompts: Any) -> bool:
    if isinstance(prompts, np.ndarray):
        return prompts.ndim > 1 or prompts.dtype.kind == "U"
    first = prompts[0] if isinstance(prompts, list | tuple) and prompts else 0
    return isinstance(first, str | list | tuple | range) or getattr(first, "ndim", 0) > 0


def _completion(request: GenerationRequest, updates: list[Update]) -> Completion:
    tokens, last = [token for update in updates for token in update.tokens], updates[-1]
    text, scores = "".join(token.text for token in tokens), updates[0].prompt_logprobs
    parts = _parts(request.new_parser(), updates, request.shows_thinking) if request.new_parser else {"content": text}
    return Completion(
        text=text,
        token_ids=[token.id for token in tokens],
        # The first token comes from prefill, which verifies no drafts.
        tokens_per_step=(len(tokens) - 1) / (len(updates) - 1) if len(updates) > 1 else float(len(tokens)),
        usage=last.usage,
        logprobs=[token.logprobs for token in tokens if token.logprobs] or None,
        prompt_logprobs=None if scores is None else list(scores),
        **{"finish_reason": last.finish_reason, **parts},
    )


def _parts(parser: ReplyParser, updates: list[Update], shows_thinking: bool) -> dict[str, Any]:
    """A reply's thinking, answer and tool calls. A call that was cut off must not be run, so it stays as text."""
    events = [event for update in updates for token in update.tokens for event in reply_events(parser, token, update)]
    if len(events) > 1 and isinstance(cut := events[-2], CallCutOff):
        events[max(i for i, event in enumerate(events) if isinstance(event, CallOpened)) : -1] = [Text(cut.source)]
    deltas = Deltas(shows_thinking)
    message = join_deltas([deltas.of([event]) for event in events])
    parts = {"content": message["content"] or "", "finish_reason": deltas.finish_reason or updates[-1].finish_reason}
    return parts | {"reasoning": message["reasoning"], "tool_calls": message.get("tool_calls", [])}
