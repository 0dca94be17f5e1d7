"""Encodes a chat with its images and videos. They are measured and checked before their pixels are decoded."""

import hashlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from jgdn.errors import RequestError
from jgdn.model.vision_config import MAX_FRAMES, VisionConfig
from jgdn.schedule.images import NO_IMAGES, Image, PromptImages
from jgdn.text import image_files, videos
from jgdn.text.image_files import File, refused
from jgdn.text.image_options import BOUNDS, MOST_IMAGES, frame_times, requested
from jgdn.text.messages import TEXT_ONLY, Source, take_images, unsupported
from jgdn.text.tags import VIDEO_PAD, VIDEO_TAGS
from jgdn.text.tokenizer import Tokenizer
from jgdn.text.videos import Clip

MAX_PROMPT_PIXELS = 2**30  # in all of a prompt's images, before resizing
MAX_VIDEO_PIXELS = 2**35  # in every frame of a prompt's videos, since a decoder goes through them all
VIDEO_SECONDS = 120.0  # to measure a prompt's videos, and again to decode them: a header may understate the work
CACHE_BYTES = 512 * 2**20  # of decoded images, since a conversation sends all of its own again with every turn


class EncodedChat(NamedTuple):
    ids: np.ndarray  # with a placeholder for each token of each image or video
    decode_images: Callable[[str | None, threading.Event], PromptImages] = lambda cache_salt, abandoned: NO_IMAGES


class _Still(NamedTuple):
    """An image that has been measured, and not yet decoded."""

    name: str
    file: File
    grid: tuple[int, int]  # its rows and columns of tokens


class ImageReader:
    """Reads the images and videos of chats, and caches the decoded ones. Safe to share between threads.

    `config` is the vision tower's, or a sentence that says why there is none. Text may name a file under `folder`.
    """

    def __init__(
        self,
        config: VisionConfig | str = TEXT_ONLY,
        most_images: int = MOST_IMAGES,
        folder: Path | None = None,
        most_videos: int = MOST_IMAGES,
    ) -> None:
        self._config, self.most, self.folder = config, {"image": most_images, "video": most_videos}, folder
        self._cache: LRUCache[tuple[Any, ...], list[Image]] = LRUCache(CACHE_BYTES, _bytes_in)
        self._lock = threading.Lock()
        if isinstance(config, VisionConfig):
            image_files.token_grid((1, 1), config)  # spares the first image some seconds of importing

    @property
    def tower(self) -> VisionConfig | None:
        return None if isinstance(self._config, str) else self._config

    def admit(self, sources: Sequence[Source]) -> VisionConfig:
        """Refuses these images and videos if the model takes none, or not so many."""
        if isinstance(self._config, str):
            raise unsupported(sources[0].kind, sources[0].name, self._config)
        for kind, most in self.most.items():
            names = [source.name for source in sources if source.kind == kind]
            if names and kind == "video" and isinstance(self._config.video, str):
                raise unsupported(kind, names[0], self._config.video)
            if len(names) > most:
                raise refused(names[most], f"a prompt may have {most} {kind}s at most (limit_mm_per_prompt).")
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
        turns = tokenizer.chat_format.turns(messages)
        if not (sources := take_images(turns)):
            return EncodedChat(tokenizer.encode_apart(tokenizer.render_turns(turns, **variables), most))
        own, settings = self.admit(sources), {} if bounds is None else bounds
        config = requested(own, settings)
        media = list(_measure(sources, config, own, settings, self.folder))
        short = tokenizer.encode_apart(_with_timestamps(tokenizer.render_turns(turns, **variables), media), most)
        if len(short) > most:
            return EncodedChat(short)
        runs = [run for each in media for run in _placeholders(each, config)]
        pads, counts = np.array(runs).T
        places = np.flatnonzero(np.isin(short, pads))
        if not np.array_equal(short[places], pads):
            message = f"The chat template wrote {len(places)} image placeholders for {len(runs)} images."
            raise RequestError(message, "messages")

        repeats = np.ones(len(short), int)
        repeats[places] = counts
        ends = repeats.cumsum()
        if ends[-1] > most:
            kept = np.searchsorted(ends, most, "right") + 1
            return EncodedChat(short[:kept].repeat(repeats[:kept]))
        ids, starts = short.repeat(repeats), (ends[places] - counts).tolist()

        def decode_images(cache_salt: str | None, abandoned: threading.Event) -> PromptImages:
            images, deadline = [], time.monotonic() + VIDEO_SECONDS
            for each in media:
                images += self._decode(each, config, cache_salt, partial(_check, each, deadline, abandoned))
            return PromptImages(list(zip(starts, images, strict=True)))

        return EncodedChat(ids, decode_images)

    def _decode(
        self, media: _Still | Clip, config: VisionConfig, cache_salt: str | None, check: Callable[[], None]
    ) -> list[Image]:
        check()
        files, indices = (media.files, media.indices) if isinstance(media, Clip) else ([media.file], [])
        key = None
        if all(isinstance(file, bytes) for file in files):
            key = (*(hashlib.sha256(file).digest() for file in files), *indices, media.grid, config, cache_salt)
        with self._lock:
            if key and key in self._cache:
                return self._cache[key]
        if isinstance(media, Clip):
            images = videos.decode(media, config, check)
        else:
            images = [image_files.decode(media.file, media.name, config)]
        if images[0].tokens != math.prod(media.grid):
            raise refused(media.name, "the image is damaged: its size is not the one in its header.")
        with self._lock:
            if key and _bytes_in(images) <= CACHE_BYTES:
                self._cache[key] = images
        return images


def _bytes_in(images: Sequence[Image]) -> int:
    return sum(image.patches.nbytes for image in images)


def _check(media: _Still | Clip, deadline: float, abandoned: threading.Event | None = None) -> None:
    """Stops the work for a client that has left, and on videos that take too long."""
    if abandoned and abandoned.is_set():
        raise refused(media.name, "the request was cancelled.")
    if isinstance(media, Clip) and time.monotonic() > deadline:
        raise refused(media.name, f"a prompt's videos must be read within {VIDEO_SECONDS:g} seconds.")


def _measure(
    sources: Sequence[Source], config: VisionConfig, own: VisionConfig, settings: Any, folder: Path | None
) -> Iterator[_Still | Clip]:
    """Sizes each for the request's `config`, within the limits of a prompt and of the engine's `own`."""
    times = iter(frame_times(settings, sum(source.kind == "video" for source in sources)))
    pixels, video_pixels, frames, deadline = 0, 0, 0, time.monotonic() + VIDEO_SECONDS
    for source in sources:
        media: _Still | Clip
        if source.kind == "video":
            media = clip = videos.measure(source.value, source.name, config, own, next(times), folder)
            _check(clip, deadline)
            if (video_pixels := video_pixels + math.prod(clip.header.size) * clip.header.frames) > MAX_VIDEO_PIXELS:
                raise refused(source.name, f"a prompt's videos may have {MAX_VIDEO_PIXELS:,} pixels in all frames.")
            if (frames := frames + len(clip.indices)) > MAX_FRAMES:
                raise refused(source.name, f"a prompt's videos may be sampled to {MAX_FRAMES:,} frames in all.")
        else:
            file = image_files.file_of(source.value, source.name, folder)
            size = image_files.size_of(file, source.name)
            if (pixels := pixels + math.prod(size)) > MAX_PROMPT_PIXELS:
                raise refused(source.name, f"a prompt's images may have {MAX_PROMPT_PIXELS:,} pixels in all.")
            media = _Still(source.name, file, image_files.token_grid(size, config))
        if (tokens := math.prod(media.grid)) > own.most_tokens:
            why = f"{BOUNDS} makes the image {tokens} tokens, and the engine's own allow {own.most_tokens}."
            raise refused(source.name, why)
        yield media


def _placeholders(media: _Still | Clip, config: VisionConfig) -> list[tuple[int, int]]:
    """The token id and the length of each run of placeholders: one for an image, and one for each pair of frames."""
    pad, runs = (config.video_token_id, len(media.seconds)) if isinstance(media, Clip) else (config.image_token_id, 1)
    return [(pad, math.prod(media.grid))] * runs


def _with_timestamps(pieces: list[str], media: Sequence[_Still | Clip]) -> list[str]:
    """Repeats each video's tags for each pair of its frames, after that pair's time. This comes before tokenising,
    since the first timestamp may share a token with the text before it."""
    if not (clips := [each for each in media if isinstance(each, Clip)]):
        return pieces
    tags = "".join(VIDEO_TAGS)
    cut = [piece.replace(tags, VIDEO_PAD).split(VIDEO_PAD) for piece in pieces]
    if (count := sum(len(texts) - 1 for texts in cut)) != len(clips):
        raise RequestError(f"The chat template wrote {count} video placeholders for {len(clips)} videos.", "messages")
    timed = ("".join(f"<{seconds:.1f} seconds>{tags}" for seconds in clip.seconds) for clip in clips)
    return [first + "".join(next(timed) + after for after in rest) for first, *rest in cut]
