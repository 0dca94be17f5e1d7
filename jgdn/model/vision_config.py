"""The vision tower's shape, and how images and videos are sized for it. No jax here: the text side needs it too."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Self

from msgspec import Meta, Struct
from msgspec.structs import asdict

from jgdn.errors import RequestError, validate

MAX_ASPECT_RATIO = 200  # that transformers' processor takes
MAX_FRAMES = 2**14  # that the model sees of a prompt's videos

_Area = Annotated[int, Meta(ge=1, lt=2**31)]
_Frames = Annotated[int, Meta(ge=1, le=MAX_FRAMES)]
Rate = Annotated[float, Meta(ge=1e-6, le=1e6)]  # frames a second


class _Size(Struct):
    shortest_edge: _Area | None = None  # these are areas, whatever their names say
    longest_edge: _Area | None = None


class _Bounds(Struct):
    min_pixels: _Area | None = None
    max_pixels: _Area | None = None
    size: _Size | None = None


class _Sampling(Struct):
    fps: Rate | None = None
    num_frames: _Frames | None = None
    min_frames: _Frames | None = None
    max_frames: _Frames | None = None
    do_sample_frames: bool | None = None
    cap_pixels_per_frame: bool | None = None
    max_video_tokens: _Area | None = None


BOUND_KEYS, SAMPLING_KEYS = _Bounds.__struct_fields__, _Sampling.__struct_fields__


@dataclass(frozen=True, kw_only=True)
class _Bounded:
    min_pixels: int
    max_pixels: int

    def with_bounds(self, settings: Mapping[str, Any], name: str) -> Self:
        """With a processor's `min_pixels` and `max_pixels`. If only one is given, the other gives way to it."""
        given: _Bounds = validate(settings, _Bounds, name)
        size = given.size or _Size()
        least, most = given.min_pixels or size.shortest_edge, given.max_pixels or size.longest_edge
        if least and most and least > most:
            raise RequestError(f"{name}: min_pixels is {least}, which is more than max_pixels, {most}.", name)
        least = least or min(self.min_pixels, most or self.min_pixels)
        return replace(self, min_pixels=least, max_pixels=most or max(self.max_pixels, least))


@dataclass(frozen=True, kw_only=True)
class VideoConfig(_Bounded):
    """How a video's frames are sampled and sized. The bounds are on the pixels of all its frames together."""

    min_pixels: int = 4096
    max_pixels: int = 25_165_824
    fps: float = 2
    num_frames: int | None = None  # in place of the number that `fps` gives
    min_frames: int = 4
    max_frames: int = 768
    do_sample_frames: bool | None = None  # by default, frames that come as files are all kept
    cap_pixels_per_frame: bool = False
    max_video_tokens: int = 768  # in a pair of frames, under that cap

    def with_settings(self, settings: Mapping[str, Any], name: str) -> Self:
        given = {key: v for key, v in asdict(validate(settings, _Sampling, name)).items() if v is not None}
        by_rate: dict[str, Any] = {"num_frames": None} if "fps" in given else {}
        return replace(self.with_bounds(settings, name), **by_rate | given)


@dataclass(frozen=True, kw_only=True)
class VisionConfig(_Bounded):
    """Fields are named as in the checkpoint's files. The defaults are those of the 9B and larger models."""

    depth: int = 27
    hidden_size: int = 1152
    intermediate_size: int = 4304
    num_heads: int = 16
    num_position_embeddings: int = 2304
    patch_size: int = 16
    temporal_patch_size: int = 2
    spatial_merge_size: int = 2
    image_token_id: int = 248_056
    video_token_id: int = 248_057
    mrope_section: tuple[int, int, int] = (11, 11, 10)
    min_pixels: int = 65_536
    max_pixels: int = 16_777_216
    resample: int = 3  # Pillow's number for bicubic
    rescale_factor: float = 1 / 255
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[float, float, float] = (0.5, 0.5, 0.5)
    video: VideoConfig | str = field(default_factory=VideoConfig)  # or a sentence that says why it takes none

    @property
    def token_side(self) -> int:
        """The side of a token's square, in pixels."""
        return self.patch_size * self.spatial_merge_size

    @property
    def token_patches(self) -> int:
        return self.spatial_merge_size**2

    @property
    def patch_values(self) -> int:
        return 3 * self.temporal_patch_size * self.patch_size**2

    @property
    def most_tokens(self) -> int:
        """The most tokens of one image. Sides are rounded up, so a thin or small image can exceed `max_pixels`."""
        least, most = (pixels / self.token_side**2 for pixels in (self.min_pixels, self.max_pixels))
        grown = (math.sqrt(least * MAX_ASPECT_RATIO) + 1) * (math.sqrt(least / MAX_ASPECT_RATIO) + 1)
        return math.ceil(max(most, math.sqrt(most * MAX_ASPECT_RATIO), grown))
