"""Encodes a chat with its images. They are measured and checked from their headers before any pixel is decoded."""

import hashlib
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jgdn.errors import RequestError
from jgdn.model.vision_config import VisionConfig
from jgdn.schedule.images import NO_IMAGES, Image, PromptImages
from jgdn.text import image_files
from jgdn.text.image_files import File, refused
from jgdn.text.image_options import BOUNDS, MOST_IMAGES, requested
from jgdn.text.messages import TEXT_ONLY, Source, normalise, take_images, unsupported
from jgdn.text.tokenizer import Tokenizer

MAX_PROMPT_PIXELS = 2**30  # in all of a prompt's images, before resizing
CACHE_BYTES = 512 * 2**20  # of decoded images, since a conversation sends all of its own again with every turn


class EncodedChat(NamedTuple):
    ids: list[int]  # with a placeholder for each token of each image
    decode_images: Callable[[str | None, threading.Event], PromptImages] = lambda cache_salt, abandoned: NO_IMAGES


class _Measured(NamedTuple):
    name: str
    file: File
    tokens: int


class ImageReader:
    """Reads the images of chats, and caches the decoded ones. Safe to share between threads.

    `config` is the vision tower's, or a sentence that says why there is none. Text may name a file under `folder`.
    """

    def __init__(
        self, config: VisionConfig | str = TEXT_ONLY, most_images: int = MOST_IMAGES, folder: Path | None = None
    ) -> None:
        self._config, self._most_images, self.folder = config, most_images, folder
        self._cache: OrderedDict[tuple[bytes, VisionConfig, str | None], Image] = OrderedDict()
        self._cache_bytes, self._lock = 0, threading.Lock()
        if isinstance(config, VisionConfig):
            image_files.token_grid((1, 1), config)  # spares the first image some seconds of importing

    def admit(self, names: Sequence[str]) -> VisionConfig:
        """Refuses these images if the model takes none, or not so many."""
        if isinstance(self._config, str):
            raise unsupported("image", names[0], self._config)
        if len(names) > (most := self._most_images):
            raise refused(names[most], f"a prompt may have {most} images at most (limit_mm_per_prompt).")
        return self._config

    def chat(
        self,
        tokenizer: Tokenizer,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        bounds: Any = None,
        *,
        most: float = math.inf,
    ) -> EncodedChat:
        """`bounds` is a request's mm_processor_kwargs. Once there are more than `most` ids, the rest are left out."""
        turns = normalise(messages)
        if not (sources := take_images(turns)):
            return EncodedChat(tokenizer.encode(tokenizer.render_turns(turns, **variables), most))
        own = self.admit([source.name for source in sources])
        config = own if bounds is None else requested(own, bounds)
        images = _measure(sources, config, own.most_tokens, self.folder)
        short = tokenizer.encode(tokenizer.render_turns(turns, **variables), most)
        if len(short) > most:
            return EncodedChat(short)
        places = [index for index, token in enumerate(short) if token == config.image_token_id]
        if len(places) != len(images):
            message = f"The chat template wrote {len(places)} image placeholders for {len(images)} images."
            raise RequestError(message, "messages")

        ids, starts = short[: places[0]], []
        for image, place, end in zip(images, places, [*places[1:], len(short)], strict=True):
            starts.append(len(ids))
            ids += [config.image_token_id] * image.tokens + short[place + 1 : end]
            if len(ids) > most:
                return EncodedChat(ids)

        def decode_images(cache_salt: str | None, abandoned: threading.Event) -> PromptImages:
            placed = []
            for start, image in zip(starts, images, strict=True):
                if abandoned.is_set():
                    raise refused(image.name, "the request was cancelled.")
                placed.append((start, self._decode(image, config, cache_salt)))
            return PromptImages(placed)

        return EncodedChat(ids, decode_images)

    def _decode(self, measured: _Measured, config: VisionConfig, cache_salt: str | None) -> Image:
        name, file, tokens = measured
        key = (hashlib.sha256(file).digest(), config, cache_salt) if isinstance(file, bytes) else None
        with self._lock:
            if key and key in self._cache:
                self._cache.move_to_end(key)
                return self._cache[key]
        image = image_files.decode(file, name, config)
        if image.tokens != tokens:
            raise refused(name, "the image is damaged: its size is not the one in its header.")
        with self._lock:
            if key and key not in self._cache:
                self._cache[key] = image
                self._cache_bytes += image.patches.nbytes
            while self._cache_bytes > CACHE_BYTES:
                self._cache_bytes -= self._cache.popitem(last=False)[1].patches.nbytes
        return image


def _measure(sources: Sequence[Source], config: VisionConfig, most_tokens: int, folder: Path | None) -> list[_Measured]:
    measured, pixels = [], 0
    for source in sources:
        file = image_files.file_of(source.value, source.name, folder)
        size = image_files.size_of(file, source.name)
        if (pixels := pixels + math.prod(size)) > MAX_PROMPT_PIXELS:
            raise refused(source.name, f"a prompt's images may have {MAX_PROMPT_PIXELS:,} pixels in all.")
        if (tokens := math.prod(image_files.token_grid(size, config))) > most_tokens:
            why = f"{BOUNDS} makes the image {tokens} tokens, and the engine's own allow {most_tokens}."
            raise refused(source.name, why)
        measured.append(_Measured(source.name, file, tokens))
    return measured
