"""The options for images, under vLLM's names: their number, their size, and the folder that they may be read from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from jgdn.errors import RequestError, validate
from jgdn.model.vision_config import VisionConfig
from jgdn.schedule.sampling_params import Count

MOST_IMAGES = 999
BOUNDS = "mm_processor_kwargs"

_OF_IMAGES = ("min_pixels", "max_pixels", "size")
_OF_VIDEO = ("videos_kwargs", "fps", "do_sample_frames", "num_frames", "min_frames", "max_frames")


class _Counted(Struct):
    count: Count = MOST_IMAGES  # its width and height only guide vLLM's profiling


class _Limits(Struct):
    image: Count | _Counted = MOST_IMAGES


def most_images(limit_mm_per_prompt: Mapping[str, Any] | None) -> int:
    limit = validate(limit_mm_per_prompt or {}, _Limits, "limit_mm_per_prompt").image
    return limit if isinstance(limit, int) else limit.count


def media_folder(allowed_local_media_path: str | None) -> Path | None:
    """The folder, resolved. An empty name, which is vLLM's default, allows none."""
    folder = Path(allowed_local_media_path).expanduser().resolve() if allowed_local_media_path else None
    if folder and not folder.is_dir():
        raise ValueError(f"allowed_local_media_path: {folder} is not a folder")
    return folder


def unsupported_keys(settings: Mapping[str, Any]) -> list[str]:
    """The keys of mm_processor_kwargs that might change an image in vLLM, and would not here."""
    return [name for name in _flat(settings) if name not in _OF_IMAGES + _OF_VIDEO]


def bounded(config: VisionConfig, settings: Any) -> VisionConfig:
    return config.with_bounds(_flat(settings), BOUNDS)


def requested(config: VisionConfig, settings: Any) -> VisionConfig:
    for name in unsupported_keys(settings):
        raise RequestError(f"{BOUNDS}: {name[:40]!r} is not supported. It takes {', '.join(_OF_IMAGES)}.", BOUNDS)
    return bounded(config, settings)


def _flat(settings: Any) -> dict[str, Any]:
    flat = dict(validate(settings, dict[str, Any], BOUNDS))
    inner = validate(flat.pop("images_kwargs", {}), dict[str, Any], f"{BOUNDS}.images_kwargs")
    return flat | inner
