"""The options for images and video, under vLLM's names: their number, their size, and the folder that holds them."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from jgdn.errors import RequestError, validate
from jgdn.model.vision_config import BOUND_KEYS, SAMPLING_KEYS, Rate, VisionConfig
from jgdn.schedule.sampling_params import Count

MOST_IMAGES = 999  # and as many videos
BOUNDS, MEDIA_IO = "mm_processor_kwargs", "media_io_kwargs"

_METADATA = "video_metadata"
_KEYS = (*BOUND_KEYS, *SAMPLING_KEYS, _METADATA)


class _Counted(Struct):
    count: Count = MOST_IMAGES  # its other fields only guide vLLM's profiling


class _Limits(Struct):
    image: Count | _Counted = MOST_IMAGES
    video: Count | _Counted | None = None


class FrameTimes(Struct):
    """When a list's frames were taken: the rate of the video that they are from, and their indices in it."""

    fps: Rate | None = None
    frames_indices: list[Annotated[int, Meta(ge=0, lt=2**31)]] | None = None


def most_media(limit_mm_per_prompt: Mapping[str, Any] | None) -> tuple[int, int]:
    """The most images and the most videos in a prompt. With no images, there are no videos unless it allows some."""
    limits = validate(limit_mm_per_prompt or {}, _Limits, "limit_mm_per_prompt")
    images, videos = (limit.count if isinstance(limit, _Counted) else limit for limit in (limits.image, limits.video))
    return images, (MOST_IMAGES if images else 0) if videos is None else videos


def media_folder(allowed_local_media_path: str | None) -> Path | None:
    """The folder, resolved. An empty name, which is vLLM's default, allows none."""
    folder = Path(allowed_local_media_path).expanduser().resolve() if allowed_local_media_path else None
    if folder and not folder.is_dir():
        raise ValueError(f"allowed_local_media_path: {folder} is not a folder")
    return folder


def unsupported_keys(settings: Mapping[str, Any]) -> list[str]:
    """The keys of mm_processor_kwargs that might change an image or a video in vLLM, and would not here."""
    return [name for name in _flat(settings, "images") | _flat(settings, "videos") if name not in _KEYS]


def bounded(config: VisionConfig, settings: Any) -> VisionConfig:
    config = config.with_bounds(_flat(settings, "images"), BOUNDS)
    if isinstance(config.video, str):
        return config
    return replace(config, video=config.video.with_settings(_flat(settings, "videos"), BOUNDS))


def requested(config: VisionConfig, settings: Any) -> VisionConfig:
    for name in unsupported_keys(settings):
        raise RequestError(f"{BOUNDS}: {name[:40]!r} is not supported. It takes {', '.join(_KEYS)}.", BOUNDS)
    return bounded(config, settings)


def frame_times(settings: Any, videos: int) -> list[FrameTimes]:
    """The `video_metadata` of each video. One that is not in a list stands for all."""
    name = f"{BOUNDS}.{_METADATA}"
    given = validate(_flat(settings, "videos").get(_METADATA, {}), FrameTimes | list[FrameTimes], name)
    if isinstance(given, list) and len(given) != videos:
        raise RequestError(f"{name} has {len(given)} entries for {videos} videos.", BOUNDS)
    return given if isinstance(given, list) else [given] * videos


def processor_settings(fields: Mapping[str, Any]) -> Any:
    """A request's mm_processor_kwargs, with what vLLM's media_io_kwargs says of video where they say nothing."""
    settings = {} if fields.get(BOUNDS) is None else fields[BOUNDS]
    if not (given := validate(fields.get(MEDIA_IO) or {}, dict[str, dict[str, Any]], MEDIA_IO).get("video")):
        return settings
    given = {name: value for name, value in given.items() if value != -1}  # vLLM's "unset"
    sampling = {name: given[name] for name in SAMPLING_KEYS if name in given}
    return {**sampling, _METADATA: given, **validate(settings, dict[str, Any], BOUNDS)}


def _flat(settings: Any, kind: str) -> dict[str, Any]:
    """The settings for "images" or for "videos". Those at the top level are for both."""
    flat = dict(validate(settings, dict[str, Any], BOUNDS))
    inner = {each: flat.pop(f"{each}_kwargs", {}) for each in ("images", "videos")}[kind]
    return flat | validate(inner, dict[str, Any], f"{BOUNDS}.{kind}_kwargs")
