"""Samples, times and sizes a video's frames as transformers' Qwen3-VL processor does.

The tower reads a pair of frames as it reads an image, so a video becomes a list of `Image`s, each after a timestamp.
"""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image as Pillow

from jgdn.model.vision_config import MAX_ASPECT_RATIO, MAX_FRAMES, VideoConfig, VisionConfig
from jgdn.schedule.images import Image
from jgdn.text import image_files, video_files
from jgdn.text.image_files import File, refused
from jgdn.text.image_options import FrameTimes

_FRAME_LIST = "data:video/jpeg;base64,"  # vLLM's, with a comma between frames


@dataclass(frozen=True)
class Clip:
    """A video that has been measured and sampled, and not yet decoded."""

    name: str
    source: bytes | Sequence[File | np.ndarray]  # a file, or a list of frames
    header: video_files.Header
    indices: list[int]  # of the frames that the model sees, in order, and in whole pairs
    seconds: list[float]  # the time of each pair
    grid: tuple[int, int]  # each pair's rows and columns of tokens

    @property
    def files(self) -> Sequence[Any]:
        """What its pixels come from."""
        return [self.source] if isinstance(self.source, bytes) else [self.source[index] for index in self.indices]


def measure(
    value: Any, name: str, config: VisionConfig, own: VisionConfig, times: FrameTimes, folder: Path | None
) -> Clip:
    """`config` is the request's and `own` the engine's. A file has its own times, and `times` are those of frames."""
    video, pair = config.video, config.temporal_patch_size
    assert isinstance(video, VideoConfig)
    source: Any
    if isinstance(value, str) and value[: len(_FRAME_LIST)].lower() == _FRAME_LIST:
        value = [f"data:;base64,{frame}" for frame in value[len(_FRAME_LIST) :].split(",", MAX_FRAMES)]
        times = FrameTimes(times.fps or 1, times.frames_indices)
    if isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 4:
        source, size = _measured_frames(value, name, folder)
        header = video_files.Header(size, len(source), times.fps or 24)
        samples = not (isinstance(source[0], bytes) or times.frames_indices)  # then someone has sampled them already
    else:
        otherwise = "a video must be a data URL, a list of frames or, in Python, bytes or a pathlib.Path."
        source = image_files.bytes_of(value, name, folder, otherwise)
        header, times, samples = video_files.header_of(source, name), FrameTimes(), True
    if max(header.size) > MAX_ASPECT_RATIO * min(header.size):
        raise refused(name, f"the video's frames are more than {MAX_ASPECT_RATIO} times as long as they are wide.")

    samples = samples if video.do_sample_frames is None else video.do_sample_frames
    indices = _sampled(header, video) if samples else list(range(header.frames))
    grid = _token_grid(header.size, len(indices), config, video)
    if math.prod(grid) > own.most_tokens:  # a pair must fit in the room that the engine keeps for an image
        most = len(indices) * own.max_pixels
        grid = _token_grid(header.size, len(indices), config, replace(video, min_pixels=1, max_pixels=most))
    indices += indices[-1:] * (-len(indices) % pair)

    numbers = times.frames_indices or range(header.frames)
    if len(numbers) != header.frames:
        raise refused(name, f"frames_indices has {len(numbers)} entries for {header.frames} frames.")
    each = [numbers[index] / header.fps for index in indices]
    seconds = [(first + last) / 2 for first, last in zip(each[::pair], each[pair - 1 :: pair], strict=True)]
    return Clip(name, source, header, indices, seconds, grid)


def decode(clip: Clip, config: VisionConfig, check: Callable[[], None]) -> list[Image]:
    """An `Image` for each pair of frames. `check` is called for every frame, and raises to stop the work."""
    from jgdn.text.video_resize import resized  # it imports scipy

    images, pair, shape = [], [], None
    for pixels in _from_file(clip, check) if isinstance(clip.source, bytes) else _from_frames(clip):
        check()
        if shape is None:  # the header's size is from before any rotation
            turned = pixels.shape[1::-1] != clip.header.size and pixels.shape[:2] == clip.header.size
            shape = [side * config.token_side for side in (clip.grid[::-1] if turned else clip.grid)]
        pair.append(resized(pixels, *shape))
        if len(pair) == config.temporal_patch_size:
            images.append(image_files.cut(np.stack(pair), config))
            pair = []
    return images


def _sampled(header: video_files.Header, video: VideoConfig) -> list[int]:
    """Indices spread evenly from the first frame to the last."""
    by_rate = max(int(header.frames / header.fps * video.fps), video.min_frames)
    count = video.num_frames or min(by_rate, video.max_frames, header.frames)
    return np.linspace(0, header.frames - 1, count).round().astype(int).tolist()


def _token_grid(size: tuple[int, int], frames: int, config: VisionConfig, video: VideoConfig) -> tuple[int, int]:
    """A pair's rows and columns of tokens. The bounds are on the pixels of all the frames together."""
    side, least, most = config.token_side, video.min_pixels, video.max_pixels
    if video.cap_pixels_per_frame:
        most = frames * max(min(video.max_video_tokens * side**2, most // frames), int(least * 1.05))
    frames += -frames % config.temporal_patch_size
    width, height = (int(each * max(side / min(size), 1)) for each in size)
    rows, columns = round(height / side), round(width / side)
    if frames * rows * columns * side**2 > most:
        shrink = math.sqrt(frames * height * width / most)
        return max(1, math.floor(height / shrink / side)), max(1, math.floor(width / shrink / side))
    if frames * rows * columns * side**2 < least:
        grow = math.sqrt(least / (frames * height * width))
        return math.ceil(height * grow / side), math.ceil(width * grow / side)
    return rows, columns


def _measured_frames(values: Any, name: str, folder: Path | None) -> tuple[list[Any], tuple[int, int]]:
    """Frames that were given one by one, and their one size."""
    if not 0 < len(values) <= MAX_FRAMES:
        raise refused(name, f"a list of frames must have from 1 to {MAX_FRAMES:,}.")
    frames, sizes, size_in_bytes = [], set(), 0
    for index, value in enumerate(values):
        place = f"{name}.video[{index}]"
        if hasattr(value, "ndim"):
            frame: Any = np.asarray(value)
            if frame.dtype != np.uint8 or frame.ndim != 3 or 3 not in frame.shape[::2] or not frame.size:
                raise refused(place, "an array must be uint8, as [height, width, 3] or [3, height, width].")
            frame = frame if frame.shape[2] == 3 else frame.transpose(1, 2, 0)
            sizes.add(frame.shape[1::-1])
        else:
            sizes.add(image_files.size_of(frame := image_files.file_of(value, place, folder), place))
            size_in_bytes += len(frame) if isinstance(frame, bytes) else 0
            image_files.check_bytes(size_in_bytes, name)
        if len(sizes) > 1:
            raise refused(place, "a video's frames must all have one size.")
        frames.append(frame)
    if math.prod(size := sizes.pop()) > video_files.MAX_FRAME_PIXELS:
        raise refused(name, f"the video's frames have more than {video_files.MAX_FRAME_PIXELS:,} pixels.")
    return frames, size


def _from_frames(clip: Clip) -> Iterator[np.ndarray]:
    for index, frame in zip(clip.indices, clip.files, strict=True):
        is_file = isinstance(frame, bytes | Pillow.Image)
        yield np.asarray(image_files.upright_rgb(frame, f"{clip.name}.video[{index}]")) if is_file else frame


def _from_file(clip: Clip, check: Callable[[], None]) -> Iterator[np.ndarray]:
    assert isinstance(clip.source, bytes)
    wanted, count = Counter(clip.indices), 0
    with contextlib.closing(video_files.frames_of(clip.source, clip.name)) as frames:
        for count, frame in enumerate(itertools.islice(frames, clip.indices[-1] + 1), 1):
            check()
            if copies := wanted.pop(count - 1, 0):
                yield from [video_files.pixels_of(frame, clip.name)] * copies
    if wanted:  # a few packets show no frame, as at the start of a file that was cut from another
        if count < 0.8 * clip.header.frames:
            raise refused(clip.name, f"the video is damaged: {count} of its {clip.header.frames} frames can be read.")
        yield from [video_files.pixels_of(frame, clip.name)] * wanted.total()
