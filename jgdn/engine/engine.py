"""`Engine`: the Python API of a running model, safe to call from any number of threads."""

import asyncio
import contextlib
import os
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

from tqdm.auto import tqdm

from jgdn.checkpoint import Checkpoint, CheckpointError, open_checkpoint, settings
from jgdn.common.table import MAX_END_TOKENS
from jgdn.device.drafter import Drafter
from jgdn.engine.adapters import Adapters
from jgdn.engine.client import Client
from jgdn.engine.options import Options
from jgdn.engine.prompts import Call, Prompt, Sampling
from jgdn.engine.results import Token
from jgdn.engine.startup import start
from jgdn.engine.vision import chosen_tower
from jgdn.engine.weights import ASLEEP, Weights
from jgdn.errors import EngineError, RequestError, refusal
from jgdn.schedule.sampling_params import SamplingParams
from jgdn.schedule.stats import Stats
from jgdn.text.builder import RequestBuilder
from jgdn.text.image_options import media_folder, most_media
from jgdn.text.images import ImageReader
from jgdn.text.tokenizer import Tokenizer


class Engine:
    """Loads `model`, which is "demo", a folder or a hub id. The keywords are the fields of `options.Options`."""

    _refusing: str | None = None  # why requests are refused for now, as while it is asleep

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
        defaults, max_new_tokens = _sampling_defaults(checkpoint, chosen)
        self._adapters = Adapters(checkpoint, os.fspath(model), chosen)
        checkpoint = replace(checkpoint, adapter_slots=self._adapters.slots)
        with ThreadPoolExecutor(1, "jgdn-tokenizer") as beside:  # it takes seconds, as does starting the device
            loading = beside.submit(_load_tokenizer, checkpoint, chosen)
            found = chosen_tower(checkpoint, chosen)
            tower = None if isinstance(found, str) else found
            self._loop, self._memory = start(checkpoint, tower, chosen, drafter, loading)
        self.tokenizer = loading.result()
        self.end_tokens = _end_tokens(checkpoint, self.tokenizer)
        self._close = weakref.finalize(self, self._loop.close)
        self._weights = Weights(checkpoint, chosen, self._loop.runner, self._loop.scheduler)
        self._adapters.start(self._loop.runner.shapes)
        vision = self._loop.runner.shapes.config.vision or str(found)
        folder = media_folder(chosen.allowed_local_media_path)
        most_images, most_videos = most_media(chosen.limit_mm_per_prompt)
        images = ImageReader(vision, most_images, folder, most_videos)
        self.max_model_len, self.max_num_seqs = self._memory.max_model_len, self._memory.rows
        self.num_speculative_tokens = self._loop.scheduler.width - 1
        sizes = self.max_model_len, self.config.vocab_size
        builder = RequestBuilder(self.tokenizer, *sizes, self.end_tokens, images, defaults, max_new_tokens)
        by_priority, most = chosen.scheduling_policy == "priority", chosen.most_logprobs(self.config.vocab_size)
        self._connect(replace(builder, takes_priority=by_priority, max_logprobs=most, adapters=self._adapters.loaded))

    def _connect(self, builder: RequestBuilder) -> None:
        self.builder, self.tokenizer = builder, builder.tokenizer
        self.client = Client(self._loop, builder.tokenizer, builder.limits, self.max_num_seqs)
        self._close_client = weakref.finalize(self, self.client.close)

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

        The keywords are `n`, `lora_request` and the request builder's `FIELDS`. `sampling_params` has more for each.
        By default, long work shows its progress on a terminal.
        """
        call = Call(self.builder, prompts, sampling_params, sampling)
        with _progress(len(call.requests), use_tqdm) as bar, contextlib.closing(call.updates(self.client)) as updates:
            for update in updates:
                if bar is not None:
                    bar.update(bool(update.finish_reason))
        return call.result()

    async def agenerate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Sampling | Sequence[Sampling] | None = None,
        **sampling: Any,
    ) -> Any:
        """As `generate`. Cancelling its task cancels the requests."""
        call = await asyncio.to_thread(Call, self.builder, prompts, sampling_params, sampling)
        async with contextlib.aclosing(call.async_updates(self.client)) as updates:
            async for _ in updates:
                pass
        return await asyncio.to_thread(call.result)

    def stream(self, prompt: Prompt, **sampling: Any) -> Generator[Token, None, None]:
        """The tokens of one reply as they come. Closing the generator cancels the request."""
        call = Call(self.builder, prompt, None, sampling, stream=True)

        def tokens() -> Generator[Token, None, None]:
            with contextlib.closing(call.updates(self.client)) as updates:
                for update in updates:
                    yield from update.tokens

        return tokens()

    async def astream(self, prompt: Prompt, **sampling: Any) -> AsyncGenerator[Token, None]:
        call = await asyncio.to_thread(Call, self.builder, prompt, None, sampling, stream=True)
        async with contextlib.aclosing(call.async_updates(self.client)) as updates:
            async for update in updates:
                for token in update.tokens:
                    yield token

    def load_lora_adapter(self, name: str, path: str | os.PathLike[str], *, load_inplace: bool = False) -> None:
        """Reads one of PEFT's folders, for requests whose `lora_request` is this name. With `load_inplace` it may
        replace an adapter of that name. Open requests go on with the one that they began with."""
        self._adapters.load(name, os.fspath(path), load_inplace)

    def unload_lora_adapter(self, name: str) -> None:
        self._adapters.unload(name)

    def pause_generation(self, mode: Literal["abort", "wait", "keep"] = "abort") -> None:
        """Returns once nothing runs, and holds new requests until `resume_generation`. The open ones are ended, are
        finished first, or are kept: those go on afterwards, with the weights that the engine has by then."""
        if mode not in ("abort", "wait", "keep"):
            raise refusal("mode", "abort, wait or keep", mode)
        self._loop.pause(mode)

    def resume_generation(self) -> None:
        self._loop.resume()

    @property
    def is_paused(self) -> bool:
        return self._loop.scheduler.is_paused

    @property
    def is_sleeping(self) -> bool:
        return self._refusing == ASLEEP

    # Unless it is paused, these four wait for the open requests. A request that comes meanwhile waits for them.

    def update_weights(
        self, source: str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]], *, partial: bool = False
    ) -> None:
        """Replaces the weights with a checkpoint's, `jgdn.load`'s parameters, or arrays under Hugging Face names, which
        may come one by one as pairs. An MTP head or a vision tower that the source lacks is kept, and with `partial` so
        is any other weight. If the source is refused, nothing changes."""
        self._when_idle(self._weights.replacement(source, partial))

    def sleep(self) -> None:
        """Moves the weights to the host and frees the rest. Requests are refused until `wake_up`."""
        self._when_idle(self._weights.sleep)

    def wake_up(self) -> None:
        self._when_idle(self._weights.wake_up)

    def reset_prefix_cache(self) -> None:
        self._when_idle(self._weights.forget)

    def close(self) -> None:
        """Ends every open request with an error, and frees the device's memory."""
        self._close()
        self._close_client()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # The rest is internal. The server uses `builder`, `client` and the next three.

    @property
    def error(self) -> EngineError | None:
        """Why the engine has stopped, if it has."""
        return self._loop.error

    @property
    def unavailable_reason(self) -> str | None:
        """Why a new request would be refused, if it would."""
        return str(self.error) if self.error else self._refusing

    def stats(self) -> Stats:
        stats, held_back = self._loop.stats, self.client.held_back
        return replace(stats, waiting=stats.waiting + held_back, accepted_by_position=list(stats.accepted_by_position))

    def _when_idle(self, action: Callable[[], None]) -> None:
        def run() -> None:
            try:
                action()
            finally:  # only now, since a request that comes during an update waits and is served
                self._refusing = self._loop.runner.unavailable_reason

        self._loop.when_idle(run)


def _end_tokens(checkpoint: Checkpoint, tokenizer: Tokenizer) -> tuple[int, ...]:
    return tuple(sorted(token for token in {*checkpoint.end_tokens, tokenizer.end_token} if token is not None))


def _load_tokenizer(checkpoint: Checkpoint, options: Options) -> Tokenizer:
    tokenizer = Tokenizer(checkpoint.folder, options.chat_template)
    if (count := len(_end_tokens(checkpoint, tokenizer))) > MAX_END_TOKENS:
        raise EngineError(f"The checkpoint has {count} end tokens, over {MAX_END_TOKENS}.")
    return tokenizer


def _progress(replies: int, wanted: bool | None) -> Any:
    """A progress bar, or None: even a hidden one would delay a lone reply's first token."""
    if wanted is None and replies != 1:
        return tqdm(desc="Generating", total=replies, unit="reply", delay=2, disable=None)  # only on a terminal
    return tqdm(desc="Generating", total=replies, unit="reply", disable=False) if wanted else contextlib.nullcontext()


def _sampling_defaults(checkpoint: Checkpoint, options: Options) -> tuple[dict[str, Any], int | None]:
    """The sampling defaults, each checked as a request's field would be, and `max_new_tokens`."""
    folder, defaults = checkpoint.folder, dict(checkpoint.sampling_defaults)
    if options.generation_config == "vllm":
        defaults = {}
    elif options.generation_config != "auto":
        folder = Path(options.generation_config).expanduser()
        if not (folder / settings.GENERATION).is_file():
            raise CheckpointError(f"generation_config: {folder} has no {settings.GENERATION}, and is not auto or vllm.")
        defaults = settings.read_sampling_defaults(folder)
    overrides = dict(options.override_generation_config or {})
    cap = overrides.pop("max_new_tokens", None)
    if cap is not None and (type(cap) is not int or cap < 1):
        raise ValueError(f"override_generation_config: max_new_tokens must be a positive integer, not {cap!r}")
    for name in overrides.keys() - {*settings.SAMPLING, "do_sample"}:
        raise ValueError(f"override_generation_config: {name} is not supported. Use {', '.join(settings.SAMPLING)}.")
    chosen = settings.sampling_defaults("override_generation_config", overrides)
    for name, value in (defaults | chosen).items():
        try:
            SamplingParams(**{name: value})  # type: ignore[arg-type]
        except RequestError as error:
            source = "override_generation_config" if name in chosen else Path(folder or "", settings.GENERATION)
            raise CheckpointError(f"{source}: {error} It is {value}.") from None
    return defaults | chosen, cap
