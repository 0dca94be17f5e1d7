"""`Engine`: the door to a running model, for any number of threads."""

import asyncio
import contextlib
import os
import weakref
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from tqdm.auto import tqdm

from jgdn.checkpoint import Checkpoint, CheckpointError, open_checkpoint, settings
from jgdn.common.table import MAX_END_TOKENS
from jgdn.device.drafter import Drafter
from jgdn.engine.batch import Batch, completion
from jgdn.engine.options import Options
from jgdn.engine.output import Constraint, Output, Sink
from jgdn.engine.prompts import Orders, Prompt, Sampling, order
from jgdn.engine.results import Token, Update
from jgdn.engine.startup import start
from jgdn.engine.vision import chosen_tower
from jgdn.engine.weights import Weights
from jgdn.errors import EngineError, RequestError
from jgdn.schedule.images import NO_IMAGES, PromptImages
from jgdn.schedule.request import Limits, Request
from jgdn.schedule.sampling_params import SamplingParams
from jgdn.schedule.stats import Stats
from jgdn.text.grammar import GrammarCompiler
from jgdn.text.image_options import most_images
from jgdn.text.images import ImageReader
from jgdn.text.tags import END_THINK, THINK
from jgdn.text.tokenizer import Tokenizer

TokenIds = Sequence[int] | np.ndarray


class Engine:
    """Loads `model`, which is "demo", a folder or a hub id. The keywords are the fields of `options.Options`."""

    image_reader = ImageReader()

    def __init__(
        self, model: str | os.PathLike[str] = "demo", *, drafter: Drafter | None = None, **options: Any
    ) -> None:
        chosen = Options(**options)
        checkpoint = open_checkpoint(
            model,
            mtp_model=chosen.mtp_model,
            load_format=chosen.load_format,
            revision=chosen.revision,
            hf_overrides=chosen.hf_overrides,
            quantization=chosen.quantization,
            kv_scales=chosen.kv_cache_dtype.startswith("fp8"),
        )
        self.config = checkpoint.config
        self.sampling_defaults, self.max_new_tokens = _sampling_defaults(checkpoint, chosen)
        self.tokenizer = Tokenizer(checkpoint.folder, chosen.chat_template)
        self.end_tokens = tuple(
            sorted({t for t in (*checkpoint.end_tokens, self.tokenizer.end_token) if t is not None})
        )
        if len(self.end_tokens) > MAX_END_TOKENS:
            raise EngineError(f"The checkpoint has {len(self.end_tokens)} end tokens, over {MAX_END_TOKENS}.")
        found = chosen_tower(checkpoint, chosen)
        tower = None if isinstance(found, str) else found
        self._loop, self._memory = start(checkpoint, tower, chosen, drafter, self.tokenizer.message_start)
        self._close = weakref.finalize(self, self._loop.close)
        self._weights = Weights(checkpoint, chosen, self._loop.runner, self._loop.scheduler)
        vision = self._loop.runner.shapes.config.vision or str(found)
        self.image_reader = ImageReader(vision, most_images(chosen.limit_mm_per_prompt))
        self.max_model_len, self.max_num_seqs = self._memory.max_model_len, self._memory.rows
        self.num_speculative_tokens = self._loop.scheduler.width - 1
        tags = self.tokenizer.added
        think_tags = (tags[THINK], tags[END_THINK]) if THINK in tags and END_THINK in tags else None
        self._limits = Limits(
            self.max_model_len, self.config.vocab_size, self.end_tokens, think_tags, self.tokenizer.message_start
        )

    @property
    def backend(self) -> str:
        return self._loop.runner.backend

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Sampling | Sequence[Sampling] | None = None,
        *,
        use_tqdm: bool | None = None,
        **sampling: Any,
    ) -> Any:
        """A `Completion` for a prompt, or a list of them for many prompts, which run together. With `n`, a prompt gets
        a list of that many.

        The keywords are the fields of `SamplingParams` and those that `prompts.py` reads. `sampling_params` has more
        of them for each prompt. By default, work that takes long shows its progress on a terminal.
        """
        orders = Orders.of(self, prompts, sampling_params, sampling)
        seen: list[list[Update]] = [[] for _ in orders.each]
        with _progress(len(seen), use_tqdm) as bar, contextlib.closing(Batch(self, orders.each).updates()) as updates:
            for index, update in updates:
                seen[index].append(update)
                if bar is not None:
                    bar.update(bool(update.finish_reason))
        return orders.shaped(list(map(completion, orders.each, seen)))

    async def agenerate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Sampling | Sequence[Sampling] | None = None,
        **sampling: Any,
    ) -> Any:
        """As `generate`. Cancelling its task cancels the requests."""
        orders = await asyncio.to_thread(Orders.of, self, prompts, sampling_params, sampling)
        seen: list[list[Update]] = [[] for _ in orders.each]
        async with contextlib.aclosing(Batch(self, orders.each).async_updates()) as updates:
            async for index, update in updates:
                seen[index].append(update)
        return orders.shaped(await asyncio.to_thread(lambda: list(map(completion, orders.each, seen))))

    def stream(self, prompt: Prompt, **sampling: Any) -> Generator[Token, None, None]:
        """The tokens of one reply as they come. Closing the generator cancels the request."""
        batch = self._one_reply(prompt, sampling)

        def tokens() -> Generator[Token, None, None]:
            with contextlib.closing(batch.updates()) as updates:
                for _, update in updates:
                    yield from update.tokens

        return tokens()

    async def astream(self, prompt: Prompt, **sampling: Any) -> AsyncGenerator[Token, None]:
        batch = await asyncio.to_thread(self._one_reply, prompt, sampling)
        async with contextlib.aclosing(batch.async_updates()) as updates:
            async for _, update in updates:
                for token in update.tokens:
                    yield token

    # These four wait for the requests that the engine has. One that comes meanwhile waits for them.

    def update_weights(self, source: str | os.PathLike[str] | Mapping[str, Any]) -> None:
        """From a checkpoint, from `jgdn.load`'s parameters, or from arrays by their Hugging Face names. An MTP head or
        a vision tower that the source lacks stays as it is. If the source is refused, nothing has changed."""
        self._loop.when_idle(self._weights.replacement(source))

    def sleep(self) -> None:
        """Moves the weights to the host and frees the rest. Requests are refused until `wake_up`."""
        self._loop.when_idle(self._weights.sleep)

    def wake_up(self) -> None:
        self._loop.when_idle(self._weights.wake_up)

    def reset_prefix_cache(self) -> None:
        self._loop.when_idle(self._weights.forget)

    def close(self) -> None:
        """Ends every open request with an error, and frees the device's memory."""
        self._close()
        if "grammars" in vars(self):
            self.grammars.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # The rest is what the server builds on.

    @property
    def error(self) -> EngineError | None:
        """Why the engine has stopped, if it has."""
        return self._loop.error

    def stats(self) -> Stats:
        return replace(self._loop.stats, accepted_by_position=list(self._loop.stats.accepted_by_position))

    def params(self, **sampling: Any) -> SamplingParams:
        """A field that is None or left out takes the checkpoint's default."""
        for name in sampling.keys() - {field.name for field in fields(SamplingParams)}:
            raise RequestError(f"{name} is not a sampling option.", name)
        given = {name: value for name, value in sampling.items() if value is not None}
        return SamplingParams(**{**self.sampling_defaults, **given})

    def check(self, prompt_ids: TokenIds, params: SamplingParams) -> None:
        """Refuses what could never run. Whatever passes fits in the KV pages, drafts included."""
        length, wanted = len(prompt_ids), 1 if params.max_tokens is None else params.max_tokens
        if not length:
            raise RequestError("The prompt is empty.", "prompt")
        if length + wanted > self.max_model_len:
            raise RequestError(
                f"This model's maximum context length is {self.max_model_len} tokens, but the request needs "
                f"{length + wanted}: {length} in the prompt and {wanted} for the completion.",
                "prompt",
                "context_length_exceeded",
            )
        if params.thinking_token_budget is not None and not self._limits.think_tags:
            message = f"thinking_token_budget needs a model whose tokenizer has {THINK} and {END_THINK}."
            raise RequestError(message, "thinking_token_budget")
        vocab = self.config.vocab_size
        named = {"prompt": prompt_ids, "logit_bias": list(params.logit_bias), "stop_token_ids": params.stop_token_ids}
        for name, values in named.items():
            if not _are_token_ids(values, vocab):
                raise RequestError(f"The token ids in {name} must be integers from 0 to {vocab - 1}.", name)

    def submit(
        self,
        prompt_ids: TokenIds,
        params: SamplingParams,
        sink: Sink,
        constraint: Constraint | None = None,
        images: PromptImages = NO_IMAGES,
    ) -> Request:
        """`sink` gets each step's update on the engine's thread, and must not block."""
        self.check(prompt_ids, params)
        if self.max_new_tokens is not None:
            most = min(self.max_new_tokens, self.max_model_len - len(prompt_ids))
            if params.max_tokens is None or params.max_tokens > most:
                params = params.changed(max_tokens=most, min_tokens=min(params.min_tokens, most))
        request = Request(prompt_ids, params, self._limits, images)
        self._loop.submit(Output(request, self.tokenizer, sink, constraint))
        return request

    def cancel(self, request: Request) -> None:
        """Frees its slot within a step. Harmless once it has finished."""
        self._loop.cancel(request)

    @cached_property
    def grammars(self) -> GrammarCompiler:
        compiler = GrammarCompiler(self.tokenizer, self.config.vocab_size, self.end_tokens)
        weakref.finalize(self, compiler.close)
        return compiler

    def _one_reply(self, prompt: Prompt, sampling: Sampling) -> Batch:
        if sampling.get("n") not in (None, 1):
            raise RequestError("A stream is one reply. For several, use generate.", "n")
        return Batch(self, [order(self, prompt, sampling)])


def _progress(replies: int, wanted: bool | None) -> Any:
    """A bar, or None: even a hidden one would delay a lone reply's first token."""
    if wanted is None and replies != 1:
        return tqdm(desc="Generating", total=replies, unit="reply", delay=2, disable=None)  # only on a terminal
    return tqdm(desc="Generating", total=replies, unit="reply", disable=False) if wanted else contextlib.nullcontext()


def _sampling_defaults(checkpoint: Checkpoint, options: Options) -> tuple[dict[str, Any], int | None]:
    """The defaults, each checked as a request's field would be, and the cap on a reply's tokens, if there is one."""
    folder, defaults = checkpoint.folder, dict(checkpoint.sampling_defaults)
    if options.generation_config == "vllm":
        defaults = {}
    elif options.generation_config != "auto":
        folder = Path(options.generation_config).expanduser()
        if not (folder / settings.GENERATION).is_file():
            raise CheckpointError(
                f"generation_config must be auto, vllm or a folder with {settings.GENERATION}: {folder}"
            )
        defaults = settings.read_sampling_defaults(folder)
    overrides = dict(options.override_generation_config or {})
    cap = overrides.pop("max_new_tokens", None)
    if cap is not None and (type(cap) is not int or cap < 1):
        raise ValueError(f"override_generation_config: max_new_tokens must be a positive integer, not {cap!r}")
    for name in overrides.keys() - {*settings.SAMPLING, "do_sample"}:
        raise ValueError(
            f"override_generation_config: {name} is not supported. It takes {', '.join(settings.SAMPLING)}."
        )
    chosen = settings.sampling_defaults("override_generation_config", overrides)
    for name, value in (defaults | chosen).items():
        try:
            SamplingParams(**{name: value})  # type: ignore[arg-type]
        except RequestError as error:
            source = "override_generation_config" if name in chosen else Path(folder or "", settings.GENERATION)
            raise CheckpointError(f"{source}: {error} It is {value}.") from None
    return defaults | chosen, cap


def _are_token_ids(values: Any, vocab: int) -> bool:
    try:
        ids = np.asarray(values)
    except ValueError:  # ragged
        return False
    return not len(ids) or (ids.ndim == 1 and ids.dtype.kind in "iu" and 0 <= ids.min() <= ids.max() < vocab)
