"""The vision tower's shape, and how images are sized for it. No jax here, since the text side needs it too."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

from msgspec import Meta, Struct

from jgdn.errors import RequestError, validate

MAX_ASPECT_RATIO = 200  # that transformers' processor takes

_Area = Annotated[int, Meta(ge=1, lt=2**31)]


class _Size(Struct):
    shortest_edge: _Area | None = None  # these are areas, whatever their names say
    longest_edge: _Area | None = None


class _Bounds(Struct):
    min_pixels: _Area | None = None
    max_pixels: _Area | None = None
    size: _Size | None = None


@dataclass(frozen=True, kw_only=True)
class VisionConfig:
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
    mrope_section: tuple[int, int, int] = (11, 11, 10)
    min_pixels: int = 65_536
    max_pixels: int = 16_777_216
    resample: int = 3  # Pillow's number for bicubic
    rescale_factor: float = 1 / 255
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[float, float, float] = (0.5, 0.5, 0.5)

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

    def with_bounds(self, settings: Mapping[str, Any], name: str) -> Self:
        """With a processor's `min_pixels` and `max_pixels`. If only one is given, the other gives way to it."""
        given: _Bounds = validate(settings, _Bounds, name)
        size = given.size or _Size()
        least, most = given.min_pixels or size.shortest_edge, given.max_pixels or size.longest_edge
        if least and most and least > most:
            raise RequestError(f"{name}: min_pixels is {least}, which is more than max_pixels, {most}.", name)
        least = least or min(self.min_pixels, most or self.min_pixels)
        return replace(self, min_pixels=least, max_pixels=most or max(self.max_pixels, least))
